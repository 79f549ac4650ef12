"""The procedures of NFS version 3 (RFC 1813) on one volume. They block, and keep nothing between calls.

A file handle is the volume's id and the kernel's handle of an inode, so it holds through forks and restarts.
"""

import errno
import os
import stat
import struct
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

from agentenv.files import closing_fd
from agentenv.volumes import rpc, syscalls
from agentenv.volumes.disk import SIGNED_HANDLE_BYTES, Disk, open_regular
from agentenv.volumes.rpc import opaque, u32, u64
from agentenv.volumes.syscalls import acting_as, path_of

PROGRAM = (100003, 3)
DATA_BYTES_MAX = 512 * 1024
LISTING_BYTES_MAX = 64 * 1024
PATH_BYTES_MAX = 4096

OK, NO, YES = u32(0), u32(0), u32(1)
_IO_ERROR, _NOT_SUPPORTED = 5, 10004
_STATUSES: dict[int | None, int] = {
    errno.EPERM: 1, errno.ENOENT: 2, errno.EACCES: 13, errno.EEXIST: 17, errno.EXDEV: 18, errno.ENOTDIR: 20,
    errno.EISDIR: 21, errno.EINVAL: 22, errno.EFBIG: 27, errno.ENOSPC: 28, errno.EROFS: 30, errno.EMLINK: 31,
    errno.ENAMETOOLONG: 63, errno.ENOTEMPTY: 66, errno.EDQUOT: 69, errno.ESTALE: 70, errno.ENOTSUP: _NOT_SUPPORTED,
}  # fmt: skip
_KINDS = {stat.S_IFREG: 1, stat.S_IFDIR: 2, stat.S_IFLNK: 5, stat.S_IFSOCK: 6, stat.S_IFIFO: 7}
_SPECIAL_KINDS = {6: stat.S_IFSOCK, 7: stat.S_IFIFO}  # No devices.
_ACCESS_BITS = {os.R_OK: 0x01, os.W_OK: 0x1C, os.X_OK: 0x22}
_UNCHECKED, _EXCLUSIVE = 0, 2
_SERVER_TIME, _CLIENT_TIME = 1, 2
_FILE_SYNC = 2
_NOW = -1


class _Changes(NamedTuple):
    mode: int | None = None
    uid: int | None = None
    gid: int | None = None
    size: int | None = None
    atime_ns: int | None = None
    mtime_ns: int | None = None


def read_handle(arguments: rpc.Reader) -> tuple[str, bytes]:
    """The volume's id, and the inode's handle. Every procedure's arguments begin with one."""
    handle = arguments.opaque(64)
    return handle[:-SIGNED_HANDLE_BYTES].decode("latin-1"), handle[-SIGNED_HANDLE_BYTES:]


def file_handle(disk: Disk, volume_id: str, fd: int) -> bytes:
    return opaque(volume_id.encode() + disk.handle_of(fd))


def failure(procedure: int, number: int | None) -> bytes:
    return u32(_STATUSES.get(number, _IO_ERROR)) + NO * PROCEDURES[procedure].absent_on_failure


def perform(disk: Disk, volume_id: str, handle: bytes, call: rpc.Call) -> bytes:
    try:
        with ExitStack() as opened:
            return OK + PROCEDURES[call.procedure].run(_Request(disk, volume_id, handle, call, opened))
    except OSError as error:
        return failure(call.procedure, error.errno)
    except OverflowError:  # An offset of 2**63 or more.
        return failure(call.procedure, errno.EINVAL)


class _Request:
    """Data moves as root: the guest checks a file's permissions when it is opened, and they may have changed since."""

    def __init__(self, disk: Disk, volume_id: str, handle: bytes, call: rpc.Call, opened: ExitStack) -> None:
        self._disk, self._volume_id, self._opened = disk, volume_id, opened
        self._caller, self._arguments = call.caller, call.arguments
        self._fd = self._keep(disk.open_handle(handle))

    def getattr(self) -> bytes:
        return self._attributes(self._fd)

    def setattr(self) -> bytes:
        self._apply(self._fd, self._changes())
        return self._changed(self._fd)

    def lookup(self) -> bytes:
        with acting_as(self._caller):
            found = self._child(self._name())
        return file_handle(self._disk, self._volume_id, found) + self._after(found) + self._after(self._fd)

    def access(self) -> bytes:
        with acting_as(self._caller):
            allowed = sum(bits for mode, bits in _ACCESS_BITS.items() if syscalls.may(self._fd, mode))
        return self._after(self._fd) + u32(allowed & self._arguments.u32())

    def readlink(self) -> bytes:
        return self._after(self._fd) + opaque(os.readlink(b"", dir_fd=self._fd))

    def read(self) -> bytes:
        offset, count = self._arguments.u64(), min(self._arguments.u32(), DATA_BYTES_MAX)
        file = self._keep(open_regular(self._fd, os.O_RDONLY))
        data = os.pread(file, count, offset)
        return self._after(file) + u32(len(data), offset + len(data) >= os.fstat(file).st_size) + opaque(data)

    def write(self) -> bytes:
        offset, _, stable = self._arguments.u64(), self._arguments.u32(), self._arguments.u32()
        self._disk.check_room()
        file = self._keep(open_regular(self._fd, os.O_WRONLY))
        written = os.pwrite(file, self._arguments.opaque(DATA_BYTES_MAX), offset)
        if stable:
            os.fsync(file)
        return self._changed(file) + u32(written, _FILE_SYNC if stable else 0) + self._disk.session

    def commit(self) -> bytes:
        os.fsync(self._keep(open_regular(self._fd, os.O_WRONLY)))
        return self._changed(self._fd) + self._disk.session

    def create(self) -> bytes:
        name, how = self._name(), self._arguments.u32()
        if how == _EXCLUSIVE:  # The times hold a token, by which a repeat knows its own file. The guest then sets them.
            changes = _Changes(atime_ns=self._arguments.u32() * 10**9, mtime_ns=self._arguments.u32() * 10**9)
        else:
            changes = self._changes()
        try:
            return self._make(name, changes, lambda: os.mknod(name, stat.S_IFREG | 0o600, dir_fd=self._fd))
        except FileExistsError:
            about = os.fstat(existing := self._child(name))
            is_repeat = how == _EXCLUSIVE and (about.st_atime_ns, about.st_mtime_ns) == changes[-2:]
            if not (stat.S_ISREG(about.st_mode) and (is_repeat or how == _UNCHECKED)):
                raise
            with acting_as(self._caller):  # Linux takes the file for one that it has made, and checks nothing.
                if not (is_repeat or syscalls.may(existing, os.W_OK)):
                    raise OSError(errno.EACCES, "another's file") from None
            self._apply(existing, _Changes(size=changes.size))
            return self._made(existing)

    def mkdir(self) -> bytes:
        name, changes = self._name(), self._changes()
        if changes.mode is not None:
            changes = changes._replace(mode=changes.mode | os.fstat(self._fd).st_mode & stat.S_ISGID)
        return self._make(name, changes, lambda: os.mkdir(name, 0o700, dir_fd=self._fd))

    def symlink(self) -> bytes:
        name, _, target = self._name(), self._changes(), self._path()
        return self._make(name, _Changes(), lambda: os.symlink(target, name, dir_fd=self._fd))

    def mknod(self) -> bytes:
        name, kind = self._name(), _SPECIAL_KINDS.get(self._arguments.u32())
        if kind is None:
            raise OSError(errno.EPERM, "a volume holds no devices")
        return self._make(name, self._changes(), lambda: os.mknod(name, kind | 0o600, dir_fd=self._fd))

    def remove(self) -> bytes:
        with acting_as(self._caller):
            os.unlink(self._name(), dir_fd=self._fd)
        return self._changed(self._fd)

    def rmdir(self) -> bytes:
        with acting_as(self._caller):
            os.rmdir(self._name(), dir_fd=self._fd)
        return self._changed(self._fd)

    def rename(self) -> bytes:
        name, directory, new_name = self._name(), self._second_file(), self._name()
        with acting_as(self._caller):
            os.rename(name, new_name, src_dir_fd=self._fd, dst_dir_fd=directory)
        return self._changed(self._fd) + self._changed(directory)

    def link(self) -> bytes:
        directory, name = self._second_file(), self._name()
        self._disk.check_room()
        with acting_as(self._caller):
            os.link(path_of(self._fd), name, dst_dir_fd=directory)
        return self._after(self._fd) + self._changed(directory)

    def readdir(self) -> bytes:
        return self._listing(lambda _: b"")

    def readdirplus(self) -> bytes:
        def details(name: bytes) -> bytes:
            with suppress(FileNotFoundError), closing_fd(self._open_child(name)) as fd:
                return self._after(fd) + YES + file_handle(self._disk, self._volume_id, fd)
            return NO + NO

        return self._listing(details, has_two_sizes=True)

    def fsstat(self) -> bytes:
        about = os.fstatvfs(self._disk.root)
        sizes = (blocks * about.f_frsize for blocks in (about.f_blocks, about.f_bavail, about.f_bavail))
        return self._after(self._fd) + u64(*sizes, about.f_files, about.f_ffree, about.f_ffree) + u32(0)

    def fsinfo(self) -> bytes:
        transfers = u32(DATA_BYTES_MAX, DATA_BYTES_MAX, 4096) * 2 + u32(LISTING_BYTES_MAX)
        links_and_times = 0x1B
        return self._after(self._fd) + transfers + u64((1 << 44) - 4096) + u32(0, 1, links_and_times)

    def pathconf(self) -> bytes:
        return self._after(self._fd) + u32(65000, 255) + YES + YES + NO + YES

    # Arguments

    def _path(self) -> bytes:
        if b"\0" in (path := self._arguments.opaque(PATH_BYTES_MAX)):
            raise OSError(errno.EINVAL, "a zero byte in a name")
        return path

    def _name(self) -> bytes:
        """One step only: the kernel would follow a longer path from the host's root, or through a link."""
        if b"/" in (name := self._path()):
            raise OSError(errno.EINVAL, "a slash in a name")
        return name

    def _second_file(self) -> int:
        volume_id, handle = read_handle(self._arguments)
        if volume_id != self._volume_id:
            raise OSError(errno.EXDEV, "another volume")
        return self._keep(self._disk.open_handle(handle))

    def _changes(self) -> _Changes:
        read = self._arguments

        def moment() -> int | None:
            how = read.u32()
            return read.u32() * 10**9 + read.u32() if how == _CLIENT_TIME else _NOW if how == _SERVER_TIME else None

        mode, uid, gid, size = (field() if read.u32() else None for field in (read.u32, read.u32, read.u32, read.u64))
        return _Changes(mode, uid, gid, size, moment(), moment())

    # Work

    def _keep(self, fd: int) -> int:
        return self._opened.enter_context(closing_fd(fd))

    def _open_child(self, name: bytes) -> int:
        return os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self._fd)  # The root's `..` is the root.

    def _child(self, name: bytes) -> int:
        return self._keep(self._open_child(name))

    def _make(self, name: bytes, changes: _Changes, make: Callable[[], None]) -> bytes:
        self._disk.check_room()
        with acting_as(self._caller):
            make()
        self._apply(made := self._child(name), changes)
        return self._made(made)

    def _apply(self, fd: int, changes: _Changes) -> None:
        path, times = path_of(fd), (changes.atime_ns, changes.mtime_ns)
        if changes.size is not None:
            os.ftruncate(self._keep(open_regular(fd, os.O_WRONLY)), changes.size)
            if set(times) <= {None, _NOW}:  # Truncating has done that, and needs no ownership.
                times = None, None
        with acting_as(self._caller):
            if (changes.uid, changes.gid) != (None, None):
                os.chown(path, -1 if changes.uid is None else changes.uid, -1 if changes.gid is None else changes.gid)
            if changes.mode is not None and not stat.S_ISLNK(os.fstat(fd).st_mode):
                os.chmod(path, stat.S_IMODE(changes.mode & 0xFFFF))
            if times == (_NOW, _NOW):
                os.utime(path)
            elif times != (None, None):
                about = os.fstat(fd)
                os.utime(path, ns=(_time(times[0], about.st_atime_ns), _time(times[1], about.st_mtime_ns)))

    def _listing(self, details: Callable[[bytes], bytes], *, has_two_sizes: bool = False) -> bytes:
        position, _, size = self._arguments.u64(), self._arguments.u64(), self._arguments.u32()
        size = min(self._arguments.u32() if has_two_sizes else size, LISTING_BYTES_MAX)
        directory = self._keep(os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._fd))
        listing = bytearray(self._after(self._fd) + u64(0))
        while entries := list(syscalls.read_directory(directory, position, 4096)):
            for inode, name, position in entries:
                entry = YES + u64(inode) + opaque(name) + u64(position) + details(name)
                if len(listing) + len(entry) + len(OK + NO + NO) > size:
                    return bytes(listing + NO + NO)
                listing += entry
        return bytes(listing + NO + YES)

    # Results

    def _attributes(self, fd: int) -> bytes:
        about = os.fstat(fd)
        kind, mode = _KINDS[stat.S_IFMT(about.st_mode)], stat.S_IMODE(about.st_mode)
        times = (divmod(ns, 10**9) for ns in (about.st_atime_ns, about.st_mtime_ns, about.st_ctime_ns))
        return (
            u32(kind, mode, about.st_nlink, about.st_uid, about.st_gid)
            + u64(about.st_size, about.st_blocks * 512, 0)
            + struct.pack("8s", self._volume_id.encode())
            + u64(about.st_ino)
            + b"".join(u32(seconds & 0xFFFFFFFF, rest) for seconds, rest in times)
        )

    def _after(self, fd: int) -> bytes:
        return YES + self._attributes(fd)

    def _changed(self, fd: int) -> bytes:
        """With nothing of how it was before, the guest assumes that others may have changed it too."""
        return NO + self._after(fd)

    def _made(self, fd: int) -> bytes:
        return YES + file_handle(self._disk, self._volume_id, fd) + self._after(fd) + self._changed(self._fd)


def _time(wanted_ns: int | None, old_ns: int) -> int:
    return old_ns if wanted_ns is None else time.time_ns() if wanted_ns == _NOW else wanted_ns


class Procedure(NamedTuple):
    run: Callable[[_Request], bytes]
    absent_on_failure: int  # How many optional attributes its failure has.
    once: bool = False  # Doing it again would fail, or undo later work.


PROCEDURES = {
    1: Procedure(_Request.getattr, 0),
    2: Procedure(_Request.setattr, 2, once=True),
    3: Procedure(_Request.lookup, 1),
    4: Procedure(_Request.access, 1),
    5: Procedure(_Request.readlink, 1),
    6: Procedure(_Request.read, 1),
    7: Procedure(_Request.write, 2),
    8: Procedure(_Request.create, 2, once=True),
    9: Procedure(_Request.mkdir, 2, once=True),
    10: Procedure(_Request.symlink, 2, once=True),
    11: Procedure(_Request.mknod, 2, once=True),
    12: Procedure(_Request.remove, 2, once=True),
    13: Procedure(_Request.rmdir, 2, once=True),
    14: Procedure(_Request.rename, 4, once=True),
    15: Procedure(_Request.link, 3, once=True),
    16: Procedure(_Request.readdir, 1),
    17: Procedure(_Request.readdirplus, 1),
    18: Procedure(_Request.fsstat, 1),
    19: Procedure(_Request.fsinfo, 1),
    20: Procedure(_Request.pathconf, 1),
    21: Procedure(_Request.commit, 2),
}
