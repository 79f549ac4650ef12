"""File operations that the storage modules share."""

import ctypes
import os
from collections.abc import Callable

from agentenv import errors, linux

# Runs slow file work outside the serving loop, in the order given. So a descriptor is closed only after its other work.
Later = Callable[[Callable[[], object]], object]

_FALLOC_KEEP_SIZE_AND_PUNCH = 3


def write_all(fd: int, data: bytes | memoryview, offset: int) -> None:
    """Write bytes, going on after a short write so that its cause is raised."""
    written = os.pwrite(fd, data, offset)
    while written < len(data):
        written += os.pwrite(fd, data[written:], offset + written)


def read_all(fd: int, buffer: memoryview, offset: int) -> None:
    if os.preadv(fd, (buffer,), offset) != len(buffer):
        raise errors.Damaged(f"a file ends before byte {offset + len(buffer)}, where data should be")


def punch_hole(fd: int, offset: int, size: int) -> None:
    result = linux.libc.fallocate(fd, _FALLOC_KEEP_SIZE_AND_PUNCH, ctypes.c_int64(offset), ctypes.c_int64(size))
    linux.checked(result, "punch a hole")
