"""One cgroup for each command, so that its whole tree can be killed, under one that freezes and limits them all.

The user's processes see that one as the root of all cgroups, so those that a container runtime makes are inside it too.
"""

import itertools
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from select import EPOLLPRI

from agentenv import linux
from agentenv.guest.loop import Loop

USER = "user"
SPARES_MAX = 8
AGENT_MEMORY_BYTES = 32 * 1024 * 1024  # What the user's processes cannot take.
MEMORY_BYTES_PER_TASK = 256 * 1024  # Sets the limit on processes and threads.

_MOUNT_POINT = "/sys/fs/cgroup"
_CLONE_NEWCGROUP = 0x02000000
_CONTROLLERS = "+cpu +memory +pids"


def mount_cgroups() -> int:
    """Return the true root, open. No path leads to it, and every command inherits a namespace that hides it."""
    flags = linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOEXEC
    linux.mount("cgroup2", _MOUNT_POINT, "cgroup2", flags)
    root = os.open(_MOUNT_POINT, os.O_RDONLY | os.O_DIRECTORY)
    linux.detach_mount(_MOUNT_POINT)
    _write_setting(root, "cgroup.subtree_control", _CONTROLLERS)
    os.mkdir(USER, dir_fd=root)
    # A namespace is rooted where its maker is at that moment.
    _write_setting(root, f"{USER}/cgroup.procs", 0)
    linux.unshare(_CLONE_NEWCGROUP)
    _write_setting(root, "cgroup.procs", 0)
    linux.mount("cgroup2", _MOUNT_POINT, "cgroup2", flags)
    return root


def _write_setting(directory: int, name: str, value: object) -> None:
    fd = os.open(name, os.O_WRONLY, dir_fd=directory)
    try:
        os.write(fd, str(value).encode())
    finally:
        os.close(fd)


def _open_cgroup(parent: int, name: str) -> int:
    with suppress(FileExistsError):
        os.mkdir(name, dir_fd=parent)
    return os.open(name, os.O_RDONLY | os.O_DIRECTORY, dir_fd=parent)


class Cgroup:
    """Holds one command at a time."""

    def __init__(self, parent: int, name: str, tasks_max: int) -> None:
        self._parent, self._name = parent, name
        self.fd = _open_cgroup(parent, name)
        _write_setting(self.fd, "pids.max", tasks_max)
        self.events = os.open("cgroup.events", os.O_RDONLY, dir_fd=self.fd)
        self._memory_events = os.open("memory.events", os.O_RDONLY, dir_fd=self.fd)
        self.killed = False

    def kill(self) -> None:
        self.killed = True
        _write_setting(self.fd, "cgroup.kill", 1)

    def ran_out_of_memory(self) -> bool:
        return b"oom_kill 0\n" not in os.pread(self._memory_events, 256, 0)

    def is_empty(self) -> bool:
        return b"populated 0" in os.pread(self.events, 256, 0)

    def is_like_new(self) -> bool:
        """Some kernels kill whatever is spawned into a cgroup once killed, and one with children may refuse it."""
        return not (self.killed or self.ran_out_of_memory() or os.fstat(self.fd).st_nlink > 2)

    def remove(self) -> None:
        for fd in (self.fd, self.events, self._memory_events):
            os.close(fd)
        with suppress(OSError):  # The command may have made cgroups of its own inside.
            os.rmdir(self._name, dir_fd=self._parent)


class Cgroups:
    """A family of commands. Its clock stands still while it is frozen."""

    def __init__(self, loop: Loop, root: int, name: str, available_bytes: int) -> None:
        self._loop = loop
        self._fd = _open_cgroup(root, name)
        self._numbers = itertools.count(1)
        self._frozen_at: float | None = None
        self._frozen_seconds = 0.0
        self._after_thaw: list[Callable[[], None]] = []
        memory_bytes = max(available_bytes - AGENT_MEMORY_BYTES, available_bytes // 2)
        tasks_max = memory_bytes // MEMORY_BYTES_PER_TASK
        self._command_tasks_max = tasks_max * 3 // 4  # One fork bomb leaves room for the command that ends it.
        _write_setting(self._fd, "cgroup.subtree_control", _CONTROLLERS)
        _write_setting(self._fd, "memory.max", memory_bytes)
        _write_setting(self._fd, "pids.max", tasks_max)
        self._freezer = os.open("cgroup.freeze", os.O_WRONLY, dir_fd=self._fd)
        self._spares: list[Cgroup] = []
        self.keep_a_spare()

    @property
    def frozen(self) -> bool:
        return self._frozen_at is not None

    def freeze(self) -> None:
        if self._frozen_at is None:
            os.write(self._freezer, b"1")
            self._frozen_at = time.monotonic()

    def thaw(self) -> None:
        if self._frozen_at is not None:
            os.write(self._freezer, b"0")
            self._frozen_seconds += time.monotonic() - self._frozen_at
            self._frozen_at = None
            while self._after_thaw:
                self._after_thaw.pop()()

    def after_thaw(self, callback: Callable[[], None]) -> None:
        self._after_thaw.append(callback)

    def clock(self) -> float:
        return (self._frozen_at or time.monotonic()) - self._frozen_seconds

    def keep_a_spare(self) -> None:
        if not self._spares:
            self._spares.append(Cgroup(self._fd, f"command-{next(self._numbers)}", self._command_tasks_max))

    def take(self) -> Cgroup:
        self.keep_a_spare()
        return self._spares.pop()

    def give_back(self, cgroup: Cgroup, _events: int = 0) -> None:
        """Takes effect once whatever the command left running has ended."""
        if not cgroup.is_empty():
            self._loop.watch(cgroup.events, EPOLLPRI, partial(self.give_back, cgroup))
            return
        self._loop.unwatch(cgroup.events)
        if len(self._spares) < SPARES_MAX and cgroup.is_like_new():
            self._spares.append(cgroup)
        else:
            cgroup.remove()
