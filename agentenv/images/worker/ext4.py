"""An ext4 file system, by inode numbers. It knows no paths."""

import ctypes
import stat
import struct
from collections.abc import Iterable, Iterator
from ctypes import byref, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

from agentenv.errors import Invalid, TooLarge
from agentenv.images.worker import directories
from agentenv.images.worker import libext2fs as lib
from agentenv.images.worker.directories import Entry
from agentenv.images.worker.disk import USABLE_BLOCKS, Disk
from agentenv.images.worker.libext2fs import INODE_BYTES, Inode
from agentenv.storage.lsmt import BLOCK_BYTES, BLOCK_SECTORS

ROOT = 2
LINKS_MAX = 65000

_HAS_INDEX, _HAS_EXTENTS = 0x1000, 0x80000
_INLINE_BYTES = 60
_INLINE_EXTENTS = 4
_EXTENT_BLOCKS_MAX = 32768
_EXTENT_HEADER = struct.Struct("<HHHHI")
_EXTENT = struct.Struct("<IHHI")
_DESCRIPTORS_PER_BLOCK = BLOCK_BYTES // 32
_ZEROS = bytes(BLOCK_BYTES)

Extents = list[tuple[int, int, int]]  # Logical block, physical block and length.


class Attributes(NamedTuple):
    mode: int
    uid: int = 0
    gid: int = 0
    mtime_ns: int = 0
    xattrs: tuple[tuple[bytes, bytes], ...] = ()


class Ext4:
    """Directories are kept as dictionaries and written at the end: the library would scan one for each new name."""

    def __init__(self, disk: Disk) -> None:
        self._disk, self._io = disk, lib.Io(disk)
        self._fs = c_void_p()
        lib.open2(b"layer", None, lib.FLAG_RW | lib.FLAG_64BITS, 0, 0, byref(self._io.manager), byref(self._fs))
        lib.read_bitmaps(self._fs)
        self._handle = ctypes.cast(self._fs, ctypes.POINTER(lib.Handle)).contents
        self._directories: dict[int, dict[bytes, Entry]] = {}
        self._changed: set[int] = set()
        self._next_block = 1
        self._last_inode = ROOT

    def entries(self, directory: int) -> dict[bytes, Entry]:
        """Only for reading. It includes `.` and `..`."""
        if directory not in self._directories:
            self._directories[directory] = dict(directories.decode(self._content(directory)))
        return self._directories[directory]

    def link_target(self, number: int) -> bytes:
        inode = self._read(number)
        return self._content(number) if inode.flags & _HAS_EXTENTS else bytes(inode.block)[: inode.size]

    def add_directory(self, parent: int, name: bytes, attributes: Attributes) -> Entry:
        entry = self._add(parent, name, attributes, Inode(), [])
        self._directories[entry.inode] = {b".": entry, b"..": Entry(parent, stat.S_IFDIR)}
        self._changed.add(entry.inode)
        return entry

    def add_file(
        self, parent: int, name: bytes, attributes: Attributes, size: int, pieces: Iterable[tuple[int, bytes]]
    ) -> None:
        """Pieces start at ascending, whole blocks. What they leave out, and each block of zeros, becomes a hole."""
        extents: Extents = []
        for offset, piece in pieces:
            for skipped, run in _runs_of_data(piece + _ZEROS[: -len(piece) % BLOCK_BYTES]):
                logical = offset // BLOCK_BYTES + skipped
                for done, physical, length in self._allocate(len(run) // BLOCK_BYTES):
                    self._disk.append(physical, run[done * BLOCK_BYTES : (done + length) * BLOCK_BYTES])
                    _extend(extents, logical + done, physical, length)
        self._add(parent, name, attributes, Inode(size=size, size_high=size >> 32), extents)

    def add_symlink(self, parent: int, name: bytes, attributes: Attributes, target: bytes) -> None:
        if not 0 < len(target) < BLOCK_BYTES or b"\0" in target:
            raise Invalid(f"a symbolic link's target must have 1 to {BLOCK_BYTES - 1} bytes, and no NUL")
        inode = Inode(size=len(target))
        if len(target) < _INLINE_BYTES:
            ctypes.memmove(inode.block, target, len(target))
            self._add(parent, name, attributes, inode, None)
        else:
            self._add(parent, name, attributes, inode, self._store(target.ljust(BLOCK_BYTES, b"\0")))

    def add_special(self, parent: int, name: bytes, attributes: Attributes, major: int, minor: int) -> None:
        if not (0 <= major < 1 << 12 and 0 <= minor < 1 << 20):
            raise Invalid(f"Linux has no device {major}:{minor}")
        inode = Inode()
        if major < 256 and minor < 256:
            struct.pack_into("<I", inode.block, 0, major << 8 | minor)
        else:
            struct.pack_into("<I", inode.block, 4, minor & 0xFF | major << 8 | (minor & ~0xFF) << 12)
        self._add(parent, name, attributes, inode, None)

    def count_link(self, entry: Entry) -> None:
        """Count a further name of a file, which `name` then gives it."""
        inode = self._read(entry.inode)
        if inode.links >= LINKS_MAX:
            raise Invalid(f"a file may have at most {LINKS_MAX} hard links")
        inode.links += 1
        self._write(entry.inode, inode)

    def name(self, parent: int, name: bytes, entry: Entry) -> None:
        self.entries(parent)[name] = entry
        self._changed.add(parent)

    def set_attributes(self, number: int, attributes: Attributes) -> None:
        lib.free_xattr_block(self._fs, number, None)
        inode = self._read(number)
        ctypes.memset(inode.xattrs, 0, len(inode.xattrs))
        _describe(inode, attributes)
        self._write(number, inode)
        self._set_xattrs(number, attributes)

    def remove(self, parent: int, name: bytes) -> None:
        """With all that is under it."""
        doomed = [self.entries(parent).pop(name)]
        self._changed.add(parent)
        while doomed:
            number, kind = doomed.pop()
            inode = self._read(number)
            if kind == stat.S_IFDIR:
                doomed += (entry for each, entry in self.entries(number).items() if each not in (b".", b".."))
                del self._directories[number]
                self._changed.discard(number)
            elif inode.links > 1:
                inode.links -= 1
                self._write(number, inode)
                continue
            if inode.flags & _HAS_EXTENTS:
                self._free_blocks(number)
            lib.free_xattr_block(self._fs, number, None)
            self._write(number, Inode())
            lib.count_inode(self._fs, number, -1, kind == stat.S_IFDIR)

    def keep_groups(self, groups: int) -> None:
        """Shrink the file system. The groups that go must be unused."""
        handle = self._handle
        descriptor_blocks = -(-groups // _DESCRIPTORS_PER_BLOCK)
        if spare := handle.descriptor_blocks - descriptor_blocks:
            lib.count_range(self._fs, 1 + descriptor_blocks, spare, -1)
        lib.group_clear_flags(self._fs, groups - 1, lib.GROUP_BLOCKS_UNUSED)  # The last always has its bitmap.
        lib.group_set_checksum(self._fs, groups - 1)
        handle.groups, handle.descriptor_blocks = groups, descriptor_blocks
        handle.flags |= lib.FLAG_DIRTY | lib.FLAG_BLOCK_BITMAP_DIRTY
        totals = handle.super.contents
        totals.blocks, totals.inodes = groups * totals.blocks_per_group, groups * totals.inodes_per_group
        totals.free_blocks = sum(lib.group_free_blocks(self._fs, group) for group in range(groups))
        totals.free_inodes = sum(lib.group_free_inodes(self._fs, group) for group in range(groups))
        totals.overhead_blocks = 0  # The kernel then works it out.

    def flush(self) -> None:
        for number in sorted(self._changed):
            entries = self._directories[number]
            content = directories.encode(entries, self._hash)
            self._free_blocks(number)
            inode = self._read(number)
            links = sum(entry.kind == stat.S_IFDIR for entry in entries.values())
            inode.size, inode.links = len(content), links if links <= LINKS_MAX else 1
            inode.flags = inode.flags & ~_HAS_INDEX | (_HAS_INDEX if len(content) > BLOCK_BYTES else 0)
            self._write_mapped(number, inode, self._store(content))
        lib.flush(self._fs)

    def _hash(self, name: bytes) -> int:
        superblock, found = self._handle.super.contents, c_uint32()
        kind = directories.HALF_MD4_UNSIGNED if superblock.flags & lib.SUPER_UNSIGNED_HASH else directories.HALF_MD4
        lib.hash_name(kind, name, len(name), superblock.hash_seed, byref(found), None)
        return found.value

    def _add(self, parent: int, name: bytes, attributes: Attributes, inode: Inode, extents: Extents | None) -> Entry:
        found = c_uint32()
        lib.new_inode(self._fs, self._last_inode, 0, None, byref(found))
        self._last_inode = number = found.value
        entry = Entry(number, stat.S_IFMT(attributes.mode))
        lib.count_inode(self._fs, number, 1, entry.kind == stat.S_IFDIR)
        inode.links, inode.extra_size = 1, 32
        _describe(inode, attributes)
        if extents is None:
            self._write(number, inode)
        else:
            self._write_mapped(number, inode, extents)
        self._set_xattrs(number, attributes)
        self.name(parent, name, entry)
        return entry

    def _write_mapped(self, number: int, inode: Inode, extents: Extents) -> None:
        """Write an inode that has no blocks yet, and give it these."""
        inline = extents if len(extents) <= _INLINE_EXTENTS else []
        tree = _EXTENT_HEADER.pack(0xF30A, len(inline), _INLINE_EXTENTS, 0, 0)
        tree += b"".join([_EXTENT.pack(logical, length, 0, physical) for logical, physical, length in inline])
        ctypes.memmove(inode.block, tree.ljust(_INLINE_BYTES, b"\0"), _INLINE_BYTES)
        inode.flags |= _HAS_EXTENTS
        inode.sectors += sum([length for _, _, length in extents]) * BLOCK_SECTORS
        self._write(number, inode)
        if len(inline) < len(extents):
            handle = c_void_p()
            lib.extent_open(self._fs, number, byref(handle))
            for logical, physical, length in extents:
                lib.extent_insert(handle, lib.INSERT_AFTER, byref(lib.Extent(physical, logical, length)))
                lib.extent_fix_parents(handle)
            lib.extent_free(handle)

    def _set_xattrs(self, number: int, attributes: Attributes) -> None:
        if attributes.xattrs:
            handle = c_void_p()
            lib.xattrs_open(self._fs, number, byref(handle))
            lib.xattrs_read(handle)
            for name, value in attributes.xattrs:
                lib.xattr_set(handle, name, value, len(value))
            lib.xattrs_close(byref(handle))

    def _allocate(self, blocks: int) -> Extents:
        """Always beyond the last that it gave."""
        extents: Extents = []
        done, start, length = 0, c_uint64(), c_uint64()
        while done < blocks:
            lib.new_range(self._fs, 0, self._next_block, blocks - done, None, byref(start), byref(length))
            if not self._next_block <= start.value <= USABLE_BLOCKS - length.value:
                raise TooLarge("the image is larger than any disk")
            lib.count_range(self._fs, start, length.value, 1)
            extents.append((done, start.value, length.value))
            done, self._next_block = done + length.value, start.value + length.value
        return extents

    def _store(self, content: bytes) -> Extents:
        """Whole blocks that can be read back."""
        extents = self._allocate(len(content) // BLOCK_BYTES)
        for logical, physical, length in extents:
            for step in range(length):
                offset = (logical + step) * BLOCK_BYTES
                self._disk.write_block(physical + step, content[offset : offset + BLOCK_BYTES])
        return extents

    def _content(self, number: int) -> bytes:
        size, physical, blocks = self._read(number).size, c_uint64(), []
        for logical in range(-(-size // BLOCK_BYTES)):
            lib.bmap(self._fs, number, None, None, 0, logical, None, byref(physical))
            blocks.append(self._disk.read_block(physical.value))
        return b"".join(blocks)[:size]

    def _free_blocks(self, number: int) -> None:
        lib.punch(self._fs, number, None, None, 0, 2**64 - 1)

    def _read(self, number: int) -> Inode:
        inode = Inode()
        lib.read_inode(self._fs, number, byref(inode), INODE_BYTES)
        return inode

    def _write(self, number: int, inode: Inode) -> None:
        lib.write_inode(self._fs, number, byref(inode), INODE_BYTES)


def _describe(inode: Inode, attributes: Attributes) -> None:
    mode, uid, gid, mtime_ns, _ = attributes
    inode.mode, inode.uid, inode.uid_high, inode.gid, inode.gid_high = mode, uid, uid >> 16, gid, gid >> 16
    seconds, nanoseconds = divmod(mtime_ns, 10**9)
    inode.atime = inode.ctime = inode.mtime = inode.crtime = seconds
    extra = nanoseconds << 2 | (seconds + 2**31) >> 32
    inode.atime_extra = inode.ctime_extra = inode.mtime_extra = inode.crtime_extra = extra


def _runs_of_data(content: bytes) -> Iterator[tuple[int, memoryview]]:
    """Each run of blocks that are not all zeros, after the number of its first."""
    view, first, blocks = memoryview(content), 0, len(content) // BLOCK_BYTES
    for block in range(blocks + 1):
        if block == blocks or content.startswith(_ZEROS, block * BLOCK_BYTES):
            if first < block:
                yield first, view[first * BLOCK_BYTES : block * BLOCK_BYTES]
            first = block + 1


def _extend(extents: Extents, logical: int, physical: int, length: int) -> None:
    if extents:
        last_logical, last_physical, before = extents[-1]
        if (last_logical + before, last_physical + before) == (logical, physical):
            assert before + length < _EXTENT_BLOCKS_MAX, "each group's tables interrupt its neighbour's blocks"
            extents[-1] = (last_logical, last_physical, before + length)
            return
    extents.append((logical, physical, length))
