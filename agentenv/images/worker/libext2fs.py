"""The part of libext2fs that we use, and an I/O manager that gives it a `Disk`."""

import ctypes
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_int, c_long, c_size_t, c_ubyte, c_ulong, c_void_p
from ctypes import c_uint16 as u16
from ctypes import c_uint32 as u32
from ctypes import c_uint64 as u64
from typing import Any

from agentenv.errors import Invalid
from agentenv.images.worker.disk import Disk
from agentenv.storage.lsmt import BLOCK_BYTES

INODE_BYTES = 256
FLAG_RW, FLAG_DIRTY, FLAG_BLOCK_BITMAP_DIRTY, FLAG_64BITS = 0x1, 0x4, 0x20, 0x20000
GROUP_BLOCKS_UNUSED = 0x2
INSERT_AFTER = 0x1
SUPER_UNSIGNED_HASH = 0x2

_CHANNEL_MAGIC, _MANAGER_MAGIC = 2133571333, 2133571335

_library = ctypes.CDLL("libext2fs.so.2")
_messages = ctypes.CDLL("libcom_err.so.2")
_messages.error_message.argtypes, _messages.error_message.restype = [c_long], c_char_p
_library.initialize_ext2_error_table()


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Inode(Structure):
    _fields_ = (
        *_fields(u16, "mode uid"),
        *_fields(u32, "size atime ctime mtime dtime"),
        *_fields(u16, "gid links"),
        *_fields(u32, "sectors flags version"),
        ("block", c_ubyte * 60),
        *_fields(u32, "generation xattr_block size_high fragment"),
        *_fields(u16, "sectors_high xattr_block_high uid_high gid_high checksum reserved extra_size checksum_high"),
        *_fields(u32, "ctime_extra mtime_extra atime_extra crtime crtime_extra version_high project"),
        ("xattrs", c_ubyte * 96),
    )


class Extent(Structure):
    _fields_ = (*_fields(u64, "physical logical"), *_fields(u32, "length flags"))


class Superblock(Structure):
    _fields_ = (
        *_fields(u32, "inodes blocks reserved_blocks free_blocks free_inodes first_block log_block_size log_cluster"),
        *_fields(u32, "blocks_per_group clusters_per_group inodes_per_group"),
        ("unused", c_ubyte * (0xEC - 44)),
        ("hash_seed", u32 * 4),
        ("unused_2", c_ubyte * (0x160 - 0xFC)),
        ("flags", u32),
        ("unused_3", c_ubyte * (0x248 - 0x164)),
        ("overhead_blocks", u32),
    )


class Handle(Structure):
    """The start of `struct_ext2_filsys`."""

    _fields_ = (
        *_fields(c_long, "magic io"),
        ("flags", c_int),
        ("device_name", c_char_p),
        ("super", POINTER(Superblock)),
        *_fields(u32, "block_size fragment_size groups"),
        ("descriptor_blocks", c_ulong),
    )


def _function(name: str, *arguments: Any, returns: Any = c_long) -> Callable[..., Any]:
    """One that returns an `errcode_t` raises it."""

    def check(code: Any, *_: Any) -> Any:
        if code:
            raise Invalid(f"ext4 refuses it ({name}): {_messages.error_message(code).decode()}")

    function = _library[f"ext2fs_{name}"]
    function.argtypes, function.restype = arguments, returns
    if returns is c_long:
        function.errcheck = check
    return function


_P = c_void_p
open2 = _function("open2", c_char_p, c_char_p, c_int, c_int, u32, _P, _P)
read_bitmaps = _function("read_bitmaps", _P)
flush = _function("flush", _P)
new_inode = _function("new_inode", _P, u32, c_int, _P, _P)
count_inode = _function("inode_alloc_stats2", _P, u32, c_int, c_int, returns=None)
read_inode = _function("read_inode_full", _P, u32, _P, c_int)
write_inode = _function("write_inode_full", _P, u32, _P, c_int)
new_range = _function("new_range", _P, c_int, u64, u64, _P, _P, _P)
count_range = _function("block_alloc_stats_range", _P, u64, u32, c_int, returns=None)
bmap = _function("bmap2", _P, u32, _P, _P, c_int, u64, _P, _P)
punch = _function("punch", _P, u32, _P, _P, u64, u64)
hash_name = _function("dirhash", c_int, c_char_p, c_int, _P, _P, _P)
extent_open = _function("extent_open", _P, u32, _P)
extent_insert = _function("extent_insert", _P, c_int, _P)
extent_fix_parents = _function("extent_fix_parents", _P)
extent_free = _function("extent_free", _P, returns=None)
xattrs_open = _function("xattrs_open", _P, u32, _P)
xattrs_read = _function("xattrs_read", _P)
xattr_set = _function("xattr_set", _P, c_char_p, c_char_p, c_size_t)
xattrs_close = _function("xattrs_close", _P)
free_xattr_block = _function("free_ext_attr", _P, u32, _P)
group_free_blocks = _function("bg_free_blocks_count", _P, u32, returns=u32)
group_free_inodes = _function("bg_free_inodes_count", _P, u32, returns=u32)
group_clear_flags = _function("bg_flags_clear", _P, u32, u16, returns=None)
group_set_checksum = _function("group_desc_csum_set", _P, u32, returns=None)

_Open = CFUNCTYPE(c_long, c_char_p, c_int, POINTER(c_void_p))
_Plain = CFUNCTYPE(c_long, c_void_p)
_SetBlockSize = CFUNCTYPE(c_long, c_void_p, c_int)
_Transfer = CFUNCTYPE(c_long, c_void_p, c_ulong, c_int, c_void_p)


class _Manager(Structure):
    _fields_ = (
        ("magic", c_long),
        ("name", c_char_p),
        ("open", _Open),
        ("close", _Plain),
        ("set_block_size", _SetBlockSize),
        *_fields(_Transfer, "read write"),
        ("flush", _Plain),
        ("optional", c_void_p * 22),
    )


class _Channel(Structure):
    _fields_ = (
        ("magic", c_long),
        ("manager", POINTER(_Manager)),
        ("name", c_char_p),
        ("block_size", c_int),
        *_fields(c_void_p, "on_read_error on_write_error"),
        *_fields(c_int, "references flags"),
        ("rest", c_long * 17),
    )


class Io:
    """It must outlive the handle. An exception cannot cross the library, so `sys.unraisablehook` gets it."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        nothing = _Plain(lambda _: 0)
        self.manager = _Manager(
            _MANAGER_MAGIC, b"layer", _Open(self._open), nothing, _SetBlockSize(self._set_block_size),
            _Transfer(self._read), _Transfer(self._write), nothing,
        )  # fmt: skip
        self._channel = _Channel(_CHANNEL_MAGIC, ctypes.pointer(self.manager), b"layer", 1024, references=1)

    def _open(self, _name: bytes, _flags: int, channel: Any) -> int:
        channel[0] = ctypes.addressof(self._channel)
        return 0

    def _set_block_size(self, _channel: int, size: int) -> int:
        self._channel.block_size = size
        return 0

    def _read(self, _channel: int, unit: int, count: int, address: int) -> int:
        blocks, skip, size = self._span(unit, count)
        ctypes.memmove(address, b"".join(map(self._disk.read_block, blocks))[skip:], size)
        return 0

    def _write(self, _channel: int, unit: int, count: int, address: int) -> int:
        blocks, skip, size = self._span(unit, count)
        content = ctypes.string_at(address, size)
        if skip or size % BLOCK_BYTES:
            old = b"".join(map(self._disk.read_block, blocks))
            content = old[:skip] + content + old[skip + size :]
        for number, block in enumerate(blocks):
            self._disk.write_block(block, content[number * BLOCK_BYTES : (number + 1) * BLOCK_BYTES])
        return 0

    def _span(self, unit: int, count: int) -> tuple[range, int, int]:
        """A negative count is in bytes."""
        unit_bytes = self._channel.block_size
        offset, size = unit * unit_bytes, -count if count < 0 else count * unit_bytes
        return range(offset // BLOCK_BYTES, -(-(offset + size) // BLOCK_BYTES)), offset % BLOCK_BYTES, size
