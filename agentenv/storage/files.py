"""File operations that the storage modules share."""

import ctypes
import os
from collections.abc import Callable

from agentenv import errors, linux

# Runs slow file work outside the serving loop, in the order given. So a descriptor is closed only after its other work.
Later = Callable[[Callable[[], object]], object]

_FALLOC_KEEP_SIZE_AND_PUNCH = 3
_SYNC_FILE_RANGE_WRITE = 2


def write_all(fd: int, data: bytes | memoryview, offset: int) -> None:
    """Write bytes, going on after a short write so that its cause is raised."""
    written = os.pwrite(fd, data, offset)
    while written < len(data):
        written += os.pwrite(fd, data[written:], offset + written)


def start_writeback(fd: int) -> None:
    """Send what has been written on its way to the disk. The sync that follows reports any failure."""
    linux.libc.sync_file_range(fd, ctypes.c_int64(0), ctypes.c_int64(0), _SYNC_FILE_RANGE_WRITE)


def read_all(fd: int, buffer: memoryview, offset: int) -> None:
    if os.preadv(fd, (buffer,), offset) != len(buffer):
        raise errors.Damaged(f"a file ends before byte {offset + len(buffer)}, where data should be")


def punch_hole(fd: int, offset: int, size: int) -> None:
    result = linux.libc.fallocate(fd, _FALLOC_KEEP_SIZE_AND_PUNCH, ctypes.c_int64(offset), ctypes.c_int64(size))
    linux.checked(result, "punch a hole")
