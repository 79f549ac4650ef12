"""The walls around a VMM. All privileged set-up is here and in `cgroups`. A jailed program:

1. is in a mount namespace whose root is its kit, read-only, with a few harmless devices and a /proc that shows only
   its own process;
2. is in its slot's network namespace, and in an IPC namespace of its own;
3. runs under a user and group id that nothing else on the host has, with no capabilities, other groups or keys;
4. reaches its memory, disk and sockets only as inherited descriptors.

The VMM then adds its seccomp filter. No mount or namespace has a name on the host, so none can be left behind.
"""

import os
import resource
import stat
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from agentenv import linux
from agentenv.errors import AgentEnvError

FIRST_UID = 0x7000_0000  # Above the ranges that distributions give to users and containers.
_SYS_KEYCTL, _JOIN_SESSION_KEYRING = 250, 1


class Jail:
    """One kit's mount namespace. Nothing in it is writable, so all the kit's VMMs share it."""

    def __init__(self, kit: Path, devices: Sequence[str] = ("null", "urandom", "kvm")) -> None:
        if not kit.is_dir():
            raise AgentEnvError(f"the kit {kit.name} is missing from the repository")
        # The thread that enters the namespace never leaves it, so it must not be one that is used again.
        with ThreadPoolExecutor(1) as thread:
            self._mounts_fd = thread.submit(_build_mount_namespace, str(kit), devices).result()

    def spawn(
        self,
        command: Sequence[str],
        *,
        net_fd: int,
        output_fd: int,
        fds: Sequence[int],
        directory_fd: int | None = None,
        spare_fds: int | None = None,
    ) -> int:
        """Start a program of the kit, which keeps `fds` under the same numbers. Returns its pid. Blocks briefly.

        It works in `directory_fd`, one of `fds`, which must be the root of a file system that is mounted nowhere.
        With `spare_fds`, its limit on descriptors is that many above the highest of `fds`, and not the server's.
        """
        uid = uid_of_slot(net_fd)
        own_fds = f"/proc/{os.getpid()}/fd"
        launcher = [
            *([] if spare_fds is None else ["prlimit", f"--nofile={_limit_above(fds, spare_fds)}", "--"]),
            "unshare", "--ipc",
            "nsenter", f"--mount={own_fds}/{self._mounts_fd}", f"--net={own_fds}/{net_fd}",
            *([] if directory_fd is None else [f"--wd=/proc/self/fd/{directory_fd}"]),
            f"--setuid={uid}", f"--setgid={uid}", "--",
        ]  # fmt: skip
        # Whoever inherits a session keyring may read its keys, under any uid. So this thread takes a new, empty one.
        # That fails only where keyrings are switched off, for the child too.
        linux.libc.syscall(_SYS_KEYCTL, _JOIN_SESSION_KEYRING, None)
        child = subprocess.Popen(
            [*launcher, *command],
            env={},
            stdin=subprocess.DEVNULL,
            stdout=output_fd,
            stderr=output_fd,
            pass_fds=fds,
            start_new_session=True,
        )
        child.returncode = 0  # It is reaped through its pidfd, so keep Popen from doing that behind our back.
        return child.pid

    def close(self) -> None:
        os.close(self._mounts_fd)


def _limit_above(fds: Sequence[int], spare: int) -> int:
    return min(max(fds, default=0) + 1 + spare, resource.getrlimit(resource.RLIMIT_NOFILE)[1])


def uid_of_slot(net_fd: int) -> int:
    """A live namespace's inode number is unique on the host, so two servers need not agree on ranges."""
    return FIRST_UID + (os.fstat(net_fd).st_ino & 0x0FFF_FFFF)


def _build_mount_namespace(kit: str, devices: Sequence[str]) -> int:
    sealed = linux.MS_REMOUNT | linux.MS_BIND | linux.MS_RDONLY | linux.MS_NOSUID
    linux.unshare(linux.CLONE_NEWNS)
    os.umask(0)  # This thread now has a umask, root and working directory of its own.
    linux.mount("none", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
    linux.mount(kit, kit, flags=linux.MS_BIND)
    os.chdir(kit)
    linux.mount("proc", "proc", "proc", linux.MS_RDONLY | linux.MS_NOSUID | linux.MS_NODEV, "hidepid=2,subset=pid")
    linux.mount("dev", "dev", "tmpfs", options="mode=755,size=4k")
    for name in devices:
        if os.path.exists(f"/dev/{name}"):
            os.makedirs(os.path.dirname(f"dev/{name}"), 0o755, exist_ok=True)
            os.mknod(f"dev/{name}", stat.S_IFCHR | 0o666, os.stat(f"/dev/{name}").st_rdev)
    linux.mount("none", "dev", flags=sealed)
    linux.mount("none", ".", flags=sealed | linux.MS_NODEV)
    linux.pivot_root(".", ".")
    linux.detach_mount(".")
    return os.open("/proc/thread-self/ns/mnt", os.O_RDONLY)
