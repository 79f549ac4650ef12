"""A small file system in memory that one jailed VMM can write to, for a VMM that takes paths and not descriptors.

The VMM may put anything into it: no link in it is ever followed from here, and nothing is opened for what it is not.
"""

import errno
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import trio

from agentenv.errors import AgentEnvError
from agentenv.storage.detached_mount import mount_detached

FILES_MAX = 64

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")


@contextmanager
def new_file_system(uid: int, size_bytes: int) -> Iterator[int]:
    """A descriptor of its root, for the VMM to inherit. A page of a file that was never written stays a hole."""
    if _HUGE_PAGES.exists() and "[force]" in _HUGE_PAGES.read_text():  # That overrides the mount's own choice.
        raise AgentEnvError(f"{_HUGE_PAGES} is `force`, which would damage this VMM's snapshots; write `never` to it")
    options = {"size": size_bytes, "nr_inodes": FILES_MAX, "uid": uid, "mode": "700", "huge": "never"}
    root = mount_detached("tmpfs", options)
    try:
        yield root
    finally:
        os.close(root)


class PrivateFiles:
    """The host's view. Every method may raise OSError."""

    def __init__(self, root: Path) -> None:
        self._root = os.open(root, os.O_PATH | os.O_DIRECTORY)

    def create(self, name: str, content: bytes) -> None:
        """A new file that belongs to the VMM."""
        with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self._root), "wb") as file:
            os.fchown(file.fileno(), os.fstat(self._root).st_uid, -1)
            file.write(content)

    def open(self, name: str) -> int:
        """A regular file, for reading. The caller closes it."""
        with self._found(name, stat.S_IFREG) as path:
            return os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def remove(self, name: str) -> None:
        fd = self.open(name)
        try:
            os.unlink(name, dir_fd=self._root)
        finally:  # The last close frees its pages, which takes a while.
            trio.lowlevel.start_thread_soon(lambda: os.close(fd), lambda _: None)

    def connect(self, name: str) -> trio.socket.SocketType:
        with self._found(name, stat.S_IFSOCK) as path, socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            connection.connect(path)
            return trio.socket.from_stdlib_socket(connection.dup())

    def close(self) -> None:
        os.close(self._root)
        self._root = -1

    @contextmanager
    def _found(self, name: str, kind: int) -> Iterator[str]:
        fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self._root)
        try:
            if stat.S_IFMT(os.fstat(fd).st_mode) != kind:
                raise OSError(errno.EINVAL, f"the VMM's {name} is the wrong kind of file")
            yield f"/proc/self/fd/{fd}"
        finally:
            os.close(fd)
