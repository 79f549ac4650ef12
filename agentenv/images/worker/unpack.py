"""Applying an image layer to a file system, by the OCI's rules. Every name is resolved inside that file system."""

import posixpath
import re
import stat
import tarfile
from decimal import Decimal

from agentenv.errors import Invalid
from agentenv.images.members import Members
from agentenv.images.worker.ext4 import ROOT, Attributes, Ext4

NAME_BYTES_MAX = 255
PATH_BYTES_MAX = 4096
SYMLINKS_MAX = 255
FILE_BYTES_MAX = 2**44 - 4096  # Ext4's, as are the times.
TIME_MIN, TIME_MAX = Decimal(-(2**31)), Decimal(2**34 - 2**31 - 1)

_WHITEOUT, _OPAQUE = b".wh.", b".wh..wh..opq"
_LINUX_XATTR = re.compile(r"(?s)SCHILY\.xattr\.((?:user|trusted|security)\..+|system\.posix_acl_(?:access|default))")
_SPECIALS = {tarfile.CHRTYPE: stat.S_IFCHR, tarfile.BLKTYPE: stat.S_IFBLK, tarfile.FIFOTYPE: stat.S_IFIFO}


class Unpacker:
    def __init__(self, fs: Ext4, members: Members) -> None:
        self._fs, self._members = fs, members
        self._own: set[tuple[int, bytes]] = set()  # Names of this layer, which its whiteouts leave alone.

    def run(self) -> None:
        for member in self._members:
            try:
                self._apply(member)
            except Invalid as error:
                raise Invalid(f"{member.name[:300]!a}: {error}") from None

    def _apply(self, member: tarfile.TarInfo) -> None:
        fs = self._fs
        directory, name = _split(member.name)
        if not name:
            if member.isdir():
                fs.set_attributes(ROOT, _attributes(member, stat.S_IFDIR))
            return
        if name.startswith(_WHITEOUT):
            if parent := self._walk(directory, create=False):
                self._hide(parent, list(fs.entries(parent)) if name == _OPAQUE else [name.removeprefix(_WHITEOUT)])
            return

        parent = self._walk(directory, create=True)
        self._own.add((parent, _checked(name)))
        old = fs.entries(parent).get(name)
        if member.islnk():
            self._link(parent, name, member.linkname)
            return
        if old and old.kind == stat.S_IFDIR and member.isdir():
            fs.set_attributes(old.inode, _attributes(member, stat.S_IFDIR))
            return
        if old:
            fs.remove(parent, name)
        if member.isdir():
            fs.add_directory(parent, name, _attributes(member, stat.S_IFDIR))
        elif member.issym():
            fs.add_symlink(parent, name, _attributes(member, stat.S_IFLNK | 0o777), _encoded(member.linkname))
        elif kind := _SPECIALS.get(member.type):
            device = (0, 0) if member.isfifo() else (member.devmajor, member.devminor)
            fs.add_special(parent, name, _attributes(member, kind), *device)
        elif not member.isreg():
            raise Invalid(f"its tar type {member.type!r} is unknown")
        elif not 0 <= member.size <= FILE_BYTES_MAX:
            raise Invalid(f"no file can have {member.size} bytes")
        else:
            fs.add_file(parent, name, _attributes(member, stat.S_IFREG), member.size, self._members.pieces(member))

    def _link(self, parent: int, name: bytes, target: str) -> None:
        directory, target_name = _split(target)
        holder = self._walk(directory, create=False)
        entry = self._fs.entries(holder).get(target_name) if holder else None
        if not entry or entry.kind == stat.S_IFDIR:
            raise Invalid(f"it is a hard link to {target[:300]!a}, which is no file of the image")
        self._fs.count_link(entry)  # First, since what it replaces may be the target's only name.
        if name in self._fs.entries(parent):
            self._fs.remove(parent, name)
        self._fs.name(parent, name, entry)

    def _hide(self, directory: int, names: list[bytes]) -> None:
        """Remove what lower layers have at and under these names."""
        pending = [(directory, name) for name in names]
        while pending:
            parent, name = pending.pop()
            if name in (b".", b"..") or not (entry := self._fs.entries(parent).get(name)):
                continue
            if (parent, name) not in self._own:
                self._fs.remove(parent, name)
            elif entry.kind == stat.S_IFDIR:
                pending += ((entry.inode, each) for each in self._fs.entries(entry.inode))

    def _walk(self, path: bytes, *, create: bool) -> int:
        """The directory at `path`, or 0. The root is its own parent, so no link leads out."""
        directory, ahead, links = ROOT, path.split(b"/")[::-1], 0
        while ahead:
            if not (name := ahead.pop()):
                continue
            if not (entry := self._fs.entries(directory).get(name)):
                if not create:
                    return 0
                entry = self._fs.add_directory(directory, _checked(name), Attributes(stat.S_IFDIR | 0o755))
            if entry.kind == stat.S_IFDIR:
                if create:
                    self._own.add((directory, name))
                directory = entry.inode
            elif entry.kind == stat.S_IFLNK:
                if (links := links + 1) > SYMLINKS_MAX:
                    raise Invalid("its path has a loop of symbolic links")
                target = self._fs.link_target(entry.inode)
                directory = ROOT if target.startswith(b"/") else directory
                ahead += target.split(b"/")[::-1]
            elif create:
                raise Invalid("its path leads through a file that is no directory")
            else:
                return 0
        return directory


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _split(path: str) -> tuple[bytes, bytes]:
    if len(encoded := _encoded(path)) > PATH_BYTES_MAX:
        raise Invalid(f"a path may have at most {PATH_BYTES_MAX} bytes")
    directory, _, name = posixpath.normpath(b"/" + encoded).rpartition(b"/")
    return directory, name


def _checked(name: bytes) -> bytes:
    if len(name) > NAME_BYTES_MAX or b"\0" in name:
        raise Invalid(f"a name may have at most {NAME_BYTES_MAX} bytes, and no NUL")
    return name


def _attributes(member: tarfile.TarInfo, kind: int) -> Attributes:
    if not (0 <= member.uid < 2**32 and 0 <= member.gid < 2**32):
        raise Invalid(f"Linux has no owner {member.uid}:{member.gid}")
    extended = member.pax_headers
    # Docker too drops what Linux has no namespace for, such as the attributes of macOS.
    xattrs = [
        (_checked(_encoded(match[1])), _encoded(value))
        for key, value in extended.items()
        if (match := _LINUX_XATTR.fullmatch(key))
    ]
    mtime_ns = int(max(TIME_MIN, min(Decimal(extended.get("mtime") or member.mtime), TIME_MAX)) * 10**9)
    return Attributes(kind | member.mode & 0o7777, member.uid, member.gid, mtime_ns, tuple(xattrs))
