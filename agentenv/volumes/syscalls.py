"""The system calls that volumes need and Python lacks. All of them block."""

import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from agentenv import files
from agentenv.linux import checked, libc
from agentenv.storage.detached_mount import NOATIME, NODEV, NOSUID, mount_detached

HANDLE_BYTES = 8  # ext4's: an inode's number and its generation.
RACES_MAX = 64

_SETGROUPS, _SETFSUID, _SETFSGID, _GETDENTS64 = 116, 122, 123, 217
_OPENAT2, _FACCESSAT2 = 437, 439
_NO_XDEV, _NO_MAGICLINKS, _IN_ROOT = 0x1, 0x2, 0x10
_AT_EACCESS, _AT_EMPTY_PATH = 0x200, 0x1000
_LOOP_CONFIGURE, _LOOP_CTL_GET_FREE = 0x4C0A, 0x4C82
_LOOP_AUTOCLEAR, _LOOP_DIRECT_IO = 4, 16
_HANDLE_HEADER = struct.pack("Ii", HANDLE_BYTES, 1)
_DIRENT = struct.Struct("=QQHB")


class Caller(NamedTuple):
    uid: int
    gid: int
    groups: Sequence[int]


def _call(what: str, number: int, *arguments: object) -> int:
    return checked(libc.syscall(number, *(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)), what)


def path_of(fd: int) -> str:
    """For calls that take no `O_PATH` descriptor. It leads to the inode itself, even if that is a link."""
    return f"/proc/self/fd/{fd}"


def mount_nowhere(image_fd: int) -> int:
    """Mount an ext4 image at no path. The mount and its loop device go when the descriptors on it do."""
    with _loop_device(image_fd) as device:
        options = {"source": device, "errors": "remount-ro", "discard": None}
        return mount_detached("ext4", options, NOSUID | NODEV | NOATIME)  # With noexec, guests could run nothing in it.


@contextmanager
def _loop_device(image_fd: int) -> Iterator[str]:
    config = struct.pack("=II52xI240x", image_fd, 4096, _LOOP_AUTOCLEAR | _LOOP_DIRECT_IO)
    for _ in range(RACES_MAX):
        with files.opened("/dev/loop-control", os.O_RDWR) as control:
            device = f"/dev/loop{fcntl.ioctl(control, _LOOP_CTL_GET_FREE)}"
        with files.opened(device, os.O_RDWR) as loop:
            try:
                fcntl.ioctl(loop, _LOOP_CONFIGURE, config)
            except OSError as error:
                if error.errno == errno.EBUSY:  # Another process took it first.
                    continue
                raise
            yield device
            return
    raise OSError(errno.EBUSY, "no loop device is free")


def open_in_root(root: int, path: str, flags: int) -> int:
    """Links and `..` resolve as if `root` were `/`."""
    how = struct.pack("QQQ", flags | os.O_CLOEXEC, 0, _IN_ROOT | _NO_XDEV | _NO_MAGICLINKS)
    for _ in range(RACES_MAX):
        try:
            return _call("open", _OPENAT2, root, os.fsencode(path), how, len(how))
        except BlockingIOError:  # Something was renamed while it followed a `..`.
            continue
    raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))


def handle_of(fd: int) -> bytes:
    """A name for an inode that outlasts renames and mounts."""
    handle = ctypes.create_string_buffer(_HANDLE_HEADER, len(_HANDLE_HEADER) + HANDLE_BYTES)
    checked(libc.name_to_handle_at(fd, b"", handle, ctypes.byref(ctypes.c_int()), _AT_EMPTY_PATH), "name a file")
    return handle.raw[len(_HANDLE_HEADER) :]


def open_handle(root: int, handle: bytes) -> int:
    """An `O_PATH` descriptor. Whatever the handle says, it is of an inode in the file system of `root`."""
    assert len(handle) == HANDLE_BYTES
    return checked(libc.open_by_handle_at(root, _HANDLE_HEADER + handle, os.O_PATH | os.O_CLOEXEC), "find a file")


def read_directory(fd: int, position: int, size: int) -> Iterator[tuple[int, bytes, int]]:
    """Some entries from a position on, and none only at the end: inode, name, and the position after it."""
    os.lseek(fd, position, os.SEEK_SET)
    buffer = ctypes.create_string_buffer(size)
    filled = _call("read a directory", _GETDENTS64, fd, buffer, size)
    entries, at = buffer.raw, 0
    while at < filled:
        inode, after, length, _ = _DIRENT.unpack_from(entries, at)
        yield inode, entries[at + _DIRENT.size : at + length].partition(b"\0")[0], after
        at += length


def may(fd: int, mode: int) -> bool:
    return bool(libc.syscall(_FACCESSAT2, fd, b"", mode, _AT_EMPTY_PATH | _AT_EACCESS) == 0)


@contextmanager
def acting_as(caller: Caller) -> Iterator[None]:
    """Have the kernel judge this thread's file calls as the caller's. libc's wrappers would change every thread."""
    own = Caller(os.geteuid(), os.getegid(), os.getgroups())
    try:
        _become(caller)
        yield
    finally:
        _become(own)


def _become(caller: Caller) -> None:
    _call("setgroups", _SETGROUPS, len(caller.groups), struct.pack(f"{len(caller.groups)}I", *caller.groups))
    libc.syscall(_SETFSGID, ctypes.c_long(caller.gid))
    libc.syscall(_SETFSUID, ctypes.c_long(caller.uid))
