"""The content of ext4's directories."""

import stat
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from agentenv.errors import TooLarge
from agentenv.storage.lsmt import BLOCK_BYTES

HALF_MD4, HALF_MD4_UNSIGNED = 1, 4

_KINDS = (0, stat.S_IFREG, stat.S_IFDIR, stat.S_IFCHR, stat.S_IFBLK, stat.S_IFIFO, stat.S_IFSOCK, stat.S_IFLNK)
_RECORD = struct.Struct("<IHBB")  # Inode, the record's length, the name's, and kind. The name follows.
_ROOT_INFO = struct.Struct("<4xBBBx")  # Hash function, its own length, and the levels of nodes below.
_ROOT_POINTERS_MAX, _NODE_POINTERS_MAX = 508, 511
_CONTINUED = 1  # In a pointer's hash: the leaf before it ends with the same hash.

_Pointer = tuple[int, int]  # The lowest hash under a block, and that block.


class Entry(NamedTuple):
    inode: int
    kind: int  # The file type bits of its mode.


def decode(content: bytes) -> Iterator[tuple[bytes, Entry]]:
    """An index hides in what reads as unused space."""
    offset = 0
    while offset < len(content):
        number, record_bytes, name_bytes, kind = _RECORD.unpack_from(content, offset)
        if number:
            yield content[offset + _RECORD.size : offset + _RECORD.size + name_bytes], Entry(number, _KINDS[kind])
        offset += record_bytes


def encode(entries: dict[bytes, Entry], hash_of: Callable[[bytes], int]) -> bytes:
    """`.` and `..` come first. More than one block has a hash index, which the kernel would never add later."""
    records = [_record(name, entry) for name, entry in entries.items()]
    if sum(map(len, records)) <= BLOCK_BYTES:
        return _block(records)
    blocks, pointers = _leaves(sorted(zip(map(hash_of, list(entries)[2:]), records[2:], strict=True)))
    levels = int(len(pointers) > _ROOT_POINTERS_MAX)
    if levels:
        nodes = [pointers[first : first + _NODE_POINTERS_MAX] for first in range(0, len(pointers), _NODE_POINTERS_MAX)]
        if len(nodes) > _ROOT_POINTERS_MAX:
            raise TooLarge(f"ext4 cannot hold a directory with these {len(entries)} names")
        pointers = [(node[0][0], block) for block, node in enumerate(nodes, 1 + len(blocks))]
        blocks += (_block([bytes(_RECORD.size) + _table(node, _NODE_POINTERS_MAX)]) for node in nodes)
    index = _ROOT_INFO.pack(HALF_MD4, _ROOT_INFO.size, levels) + _table(pointers, _ROOT_POINTERS_MAX)
    return b"".join([_block([records[0], records[1] + index]), *blocks])


def _leaves(hashed: Iterable[tuple[int, bytes]]) -> tuple[list[bytes], list[_Pointer]]:
    leaves: list[list[bytes]] = []
    pointers, room, previous = [], 0, None
    for value, record in hashed:
        if len(record) > room:
            leaves.append([])
            pointers.append((value | _CONTINUED if value == previous else value, len(leaves)))
            room = BLOCK_BYTES
        leaves[-1].append(record)
        room, previous = room - len(record), value
    return list(map(_block, leaves)), pointers


def _record(name: bytes, entry: Entry) -> bytes:
    size = _RECORD.size + len(name) + -len(name) % 4
    return (_RECORD.pack(entry.inode, size, len(name), _KINDS.index(entry.kind)) + name).ljust(size, b"\0")


def _block(records: list[bytes]) -> bytes:
    """Its last record reaches to its end."""
    content = bytearray(b"".join(records))
    last = len(content) - len(records[-1])
    struct.pack_into("<H", content, last + 4, BLOCK_BYTES - last)
    return bytes(content.ljust(BLOCK_BYTES, b"\0"))


def _table(pointers: list[_Pointer], limit: int) -> bytes:
    """Its limit and its count take the place of the first hash."""
    packed = b"".join([struct.pack("<II", *each) for each in pointers])
    return struct.pack("<HH", limit, len(pointers)) + packed[4:]
