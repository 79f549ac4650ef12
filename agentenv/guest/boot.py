"""From a bare kernel on the tools drive to a usable machine on the user's root."""

import gc
import glob
import os
import resource
import signal
import socket
import sys
import time
from pathlib import Path

from agentenv import linux
from agentenv.guest import login, modules, network, wire
from agentenv.guest.failures import report
from agentenv.guest.link import VSOCK_PORT
from agentenv.guest.tools import TOOLS, busybox

USER_DRIVE = "/dev/vdb"
DESCRIPTORS_MAX = (65536, 1024 * 1024)  # Soft and hard. Some programs loop over the soft one.
SYSCTLS = {
    "vm/overcommit_memory": "1",
    "vm/max_map_count": "1048576",
    "fs/protected_symlinks": "0",  # File requests run as root, and must follow a user's links in /tmp too.
    "fs/file-max": "2097152",
    "fs/inotify/max_user_instances": "1024",
    "fs/inotify/max_user_watches": "524288",
    "fs/inotify/max_queued_events": "65536",
    "net/ipv4/ping_group_range": "0 2147483647",
}

_NEW_ROOT = "/mnt"
_PLAIN = linux.MS_NOSUID | linux.MS_NODEV
_MOUNTS = (
    ("proc", "/proc", _PLAIN | linux.MS_NOEXEC, ""),
    ("sysfs", "/sys", _PLAIN | linux.MS_NOEXEC, ""),
    ("devtmpfs", "/dev", linux.MS_NOSUID, "mode=755"),
    ("devpts", "/dev/pts", linux.MS_NOSUID | linux.MS_NOEXEC, "gid=5,mode=620,ptmxmode=666"),
    ("tmpfs", "/dev/shm", _PLAIN, "mode=1777"),
    ("mqueue", "/dev/mqueue", _PLAIN | linux.MS_NOEXEC, ""),
)
_DEVICE_LINKS = {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}


def prepare_guest() -> None:
    os.umask(0o022)
    while (fd := os.open("/dev/null", os.O_RDWR)) <= 2:  # Without a console, a pipe could become descriptor 0 to 2.
        pass
    os.close(fd)
    _mount_user_root()
    network.bring_up(proc=f"{_NEW_ROOT}/proc")
    # From here on every path is the user's, and none of their code may be loaded into this process.
    sys.meta_path.clear()
    os.makedirs(_NEW_ROOT + TOOLS, exist_ok=True)
    linux.pivot_root(_NEW_ROOT, _NEW_ROOT + TOOLS)
    os.chdir("/")
    for name, value in SYSCTLS.items():
        Path("/proc/sys", name).write_bytes(value.encode())
    resource.setrlimit(resource.RLIMIT_NOFILE, DESCRIPTORS_MAX)
    for step in (modules.offer_modules, login.guard_path):
        try:
            step()
        except OSError as error:  # A guest with a full disk must still boot.
            report(error)


def open_port() -> int:
    """A serial port, or on a VMM that has none, a socket that listens."""
    if os.environ.pop("agent_port", "") == "vsock":  # From the kernel's command line.
        listener = socket.socket(socket.AF_VSOCK)
        listener.bind((socket.VMADDR_CID_ANY, VSOCK_PORT))
        listener.listen()
        return listener.detach()
    while True:  # The VMM names its ports some time after the driver has loaded.
        for name in map(Path, glob.glob("/sys/class/virtio-ports/*/name")):
            if name.read_bytes().strip() == wire.PORT_NAME.encode():
                return os.open(f"/dev/{name.parent.name}", os.O_RDWR | os.O_NONBLOCK)
        time.sleep(0.005)


def settle_interpreter() -> None:
    # The kernel gives PID 1 no signal whose action is the default, and commands inherit what is ignored.
    for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # The agent outweighs any command, but as a batch task it waits for the next tick to interrupt one. Otherwise
    # each small write of output would cost two context switches and a frame.
    os.sched_setscheduler(0, os.SCHED_BATCH | os.SCHED_RESET_ON_FORK, os.sched_param(0))
    os.setpriority(os.PRIO_PROCESS, 0, -20)
    linux.keep_freed_memory()
    # A collection writes to every object, which would unshare those pages in each clone. So: make no cycles.
    gc.disable()
    gc.freeze()


def _mount_user_root() -> None:
    linux.mount(USER_DRIVE, _NEW_ROOT, "ext4", linux.MS_NOATIME, "discard")
    for kind, target, flags, options in _MOUNTS:
        os.makedirs(_NEW_ROOT + target, exist_ok=True)
        linux.mount(kind, _NEW_ROOT + target, kind, flags, options)
    _mount_run()
    for name, suffix in _DEVICE_LINKS.items():
        if not os.path.lexists(link := f"{_NEW_ROOT}/dev/{name}"):
            os.symlink(f"/proc/self/fd{suffix}", link)
    for shared in ("/tmp", "/run/lock"):
        if not os.path.lexists(_NEW_ROOT + shared):
            os.mkdir(_NEW_ROOT + shared)
            os.chmod(_NEW_ROOT + shared, 0o1777)


def _mount_run() -> None:
    """It is in memory, and starts as a copy of the image's, where servers expect their directories."""
    os.makedirs(run := f"{_NEW_ROOT}/run", exist_ok=True)
    os.chdir(run)  # This stays the image's directory when the mount has covered it.
    linux.mount("tmpfs", run, "tmpfs", _PLAIN, "mode=755")
    if os.listdir():
        try:
            busybox(f"cp -a . {run}")
        except OSError as error:
            report(error)
