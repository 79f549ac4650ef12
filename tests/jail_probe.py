"""A program that takes a VMM's place: its namespaces, root, user and descriptors, but not its seccomp filter.

`python -m tests.jail_probe PID PATH...` prints as JSON what it can then do. With the pid 0 it stays root, on the host.
It only opens things: it reads and writes nothing.
"""

import fcntl
import json
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

from agentenv import linux

_SYS_PIDFD_GETFD = 438


def take_place_of(pid):
    """Returns copies of its descriptors."""
    process = Path(f"/proc/{pid}")
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    pidfd, root = os.pidfd_open(pid), os.open(process / "root", os.O_RDONLY)
    fds = [linux.libc.syscall(_SYS_PIDFD_GETFD, pidfd, int(fd), 0) for fd in os.listdir(process / "fd")]
    for namespace in [os.open(process / "ns" / name, os.O_RDONLY) for name in ("net", "ipc", "mnt")]:
        linux.setns(namespace, 0)
    os.fchdir(root)
    os.chroot(".")
    os.setgroups([int(group) for group in status["Groups"].split()])
    os.setresgid(*map(int, status["Gid"].split()[:3]))
    os.setresuid(*map(int, status["Uid"].split()[:3]))
    linux.libc.prctl(4, 1, 0, 0, 0)  # Dumpable, as after an exec, so that /proc/self is its own.
    return [linux.checked(fd, "pidfd_getfd") for fd in fds]


def works(action, *arguments):
    with suppress(OSError):
        action(*arguments)
        return True
    return False


def open_only(path, flags=os.O_RDONLY):
    """A socket counts if it can be found at all."""
    if flags == os.O_WRONLY or not stat.S_ISSOCK(os.stat(path).st_mode):
        os.close(os.open(path, flags | os.O_NONBLOCK))


def describe(fd):
    about, path = os.fstat(fd), f"/proc/self/fd/{fd}"
    opened_to_write = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
    return {
        "target": os.readlink(path),
        "file": f"{about.st_dev}:{about.st_ino}",
        "is_directory": stat.S_ISDIR(about.st_mode),
        "writable": opened_to_write or about.st_uid == os.getuid() or works(open_only, path, os.O_WRONLY),
    }


def writable_paths():
    found = []
    for directory, directories, names in os.walk("/"):
        if directory == "/":
            directories.remove("proc")
        paths = [directory, *(os.path.join(directory, name) for name in names)]
        found += [path for path in paths if not os.path.islink(path) and os.access(path, os.W_OK)]
    return found


def main(pid, paths):
    fds = take_place_of(pid) if pid else []
    report = {"reachable": [path for path in paths if works(open_only, path)]}
    if pid:
        report["descriptors"] = [describe(fd) for fd in fds]
        report["writable"] = writable_paths()
        report["processes"] = [int(name) for name in os.listdir("/proc") if name.isdigit() and int(name) != os.getpid()]
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
