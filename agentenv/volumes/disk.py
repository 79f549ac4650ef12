"""A volume's directory: the root of an ext4 file system of its own, in a sparse file, and mounted at no path.

So the kernel bounds its bytes and inodes, nothing lies outside it for a path, link or handle to reach, and no program
on the host can come upon its files. Guests never see its blocks, so the host's kernel reads only what it wrote itself.
"""

import errno
import fcntl
import hmac
import os
import stat
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar, TypeVarTuple

import trio

from agentenv import files
from agentenv.files import closing_fd
from agentenv.storage.database import free_bytes
from agentenv.volumes import syscalls
from agentenv.volumes.syscalls import HANDLE_BYTES, mount_nowhere, path_of

THREADS_MAX = 8  # For each volume, and apart from the server's own, so that a slow one holds up nothing else.
RELEASE_SECONDS_MAX = 30
SIGNED_HANDLE_BYTES = HANDLE_BYTES + 16

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class Disk:
    """Every method but `run` blocks."""

    def __init__(self, image: Path, key: bytes, host_reserve_bytes: int) -> None:
        self._image, self._key, self._host_reserve_bytes = image, key, host_reserve_bytes
        self._threads = trio.CapacityLimiter(THREADS_MAX)
        self.session = os.urandom(8)  # When it changes, guests send again what they had not yet had synced.
        with ExitStack() as stack, files.opened(image, os.O_RDWR) as image_fd:
            _lock(image_fd)
            mount = stack.enter_context(closing_fd(mount_nowhere(image_fd)))
            self.root = stack.enter_context(closing_fd(os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=mount)))
            self.close = stack.pop_all().close

    async def run(self, function: Callable[[*Ts], T], *arguments: *Ts) -> T:
        return await trio.to_thread.run_sync(function, *arguments, limiter=self._threads)

    def handle_of(self, fd: int) -> bytes:
        return self._signed(syscalls.handle_of(fd))

    def open_handle(self, signed: bytes) -> int:
        """Handles are signed, so that the kernel never reads an inode on a guest's guess."""
        if not hmac.compare_digest(signed, self._signed(signed[:HANDLE_BYTES])):
            raise OSError(errno.ESTALE, "not a handle of this volume")
        return syscalls.open_handle(self.root, signed[:HANDLE_BYTES])

    def _signed(self, handle: bytes) -> bytes:
        return (handle + hmac.digest(self._key, handle, "sha256"))[:SIGNED_HANDLE_BYTES]

    def check_room(self) -> None:
        """Before anything that grows the image. A file system whose device fails under it turns read-only."""
        check_host_room(self._image.parent, self._host_reserve_bytes)


def check_host_room(directory: Path, reserve_bytes: int) -> None:
    if free_bytes(directory) < reserve_bytes:
        raise OSError(errno.EDQUOT, "the server's disk is nearly full")


def make_image(image: Path, size_mib: int) -> None:
    with files.creating(image) as scratch:
        scratch.touch(0o600)
        os.truncate(scratch, size_mib << 20)
        command = ["mke2fs", "-q", "-t", "ext4", "-b", "4096", "-I", "256", "-i", "8192", "-m", "0"]
        command += ["-O", "^resize_inode", "-E", "assume_storage_prezeroed=1", str(scratch)]
        made = subprocess.run(command, capture_output=True, text=True, check=False)
        if made.returncode:
            raise OSError(f"mke2fs failed: {made.stderr.strip()}")
        disk = Disk(scratch, b"", 0)
        try:
            os.rmdir("lost+found", dir_fd=disk.root)
            os.fchmod(disk.root, 0o777)
        finally:
            disk.close()
        files.sync(scratch)
    files.sync(image.parent)


def open_regular(path_fd: int, flags: int) -> int:
    """Open what an `O_PATH` descriptor names, unless it is such as a pipe, which could block for ever."""
    mode = os.fstat(path_fd).st_mode
    if not stat.S_ISREG(mode):
        raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "not a regular file")
    return os.open(path_of(path_fd), flags)


def _lock(image_fd: int) -> None:
    """Two mounts would wreck it. The loop device keeps this lock until the last, maybe a dead server's, is gone."""
    deadline = time.monotonic() + RELEASE_SECONDS_MAX
    while True:
        try:
            return fcntl.flock(image_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise OSError(errno.EBUSY, "the volume's image is in use by another process") from None
            time.sleep(0.02)
