"""overlaybd's LSMT layer format, and the algebra of its indexes. No I/O.

A sealed layer is `header | data | index | padding | trailer`. Its index maps ranges of virtual sectors to sectors of
the file, or to zeros. A range that it leaves out shows the layers below.
"""

import struct
from collections.abc import Sequence
from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from agentenv import errors

Integers = NDArray[np.int64]

VERSION = 1
SECTOR_BYTES = 512
BLOCK_BYTES = 4096
BLOCK_SECTORS = BLOCK_BYTES // SECTOR_BYTES
HEADER_BYTES = 4096
HEADER_SECTORS = HEADER_BYTES // SECTOR_BYTES
RECORD_BYTES = 16
RECORDS_MAX = 1 << 22
RECORD_SECTORS_MAX = 16376  # The field holds 16383. A multiple of 8 keeps whole pages in one record.
LAYERS_MAX = 255
ZEROS = -1  # The source of an extent that reads as zeros.

IS_HEADER = 1
IS_DATA = 2
IS_SEALED = 4

_MAGIC = bytes.fromhex("4c534d5400010200 657e63d29444084ca2d2c8ec4fcfae8a")
_HEADER = struct.Struct("<24sIIQQQ37s37sHBB256s")
_RECORD = struct.Struct("<QQ")
_LENGTH_SHIFT = 50
_START_MASK = (1 << _LENGTH_SHIFT) - 1  # As a start, it marks a padding record.
_ZEROED = 1 << 55


class Header(msgspec.Struct, frozen=True):
    """The block at either end of a layer. Only the trailer locates the index."""

    flags: int
    virtual_bytes: int
    index_offset: int = 0
    records: int = 0
    tag: bytes = b""


class Index(msgspec.Struct, frozen=True, eq=False):
    """Extents, in sectors: `start` up to `end` is at `source` in the stack's layer number `layer`, or is ZEROS.

    They are sorted and disjoint, except in a writable layer's log.
    """

    start: Integers
    end: Integers
    source: Integers
    layer: Integers

    @classmethod
    def of(cls, start: Integers, end: Integers, source: Integers) -> Self:
        return cls(start, end, source, np.zeros(len(start), np.int64))

    @classmethod
    def of_zeros(cls, start: int, end: int) -> Self:
        return cls.of(np.array([start]), np.array([end]), np.array([ZEROS]))

    @classmethod
    def of_blocks(cls, blocks: Integers, source: Integers) -> "Index":
        """Map ascending block numbers to sources, joining neighbours."""
        start = blocks * BLOCK_SECTORS
        return cls.of(start, start + BLOCK_SECTORS, source).joined()

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, rows: Integers | NDArray[np.bool_]) -> "Index":
        return Index(self.start[rows], self.end[rows], self.source[rows], self.layer[rows])

    def stored(self) -> "Index":
        """The extents that have data."""
        return self[self.source != ZEROS]

    def stored_sectors(self) -> int:
        return int((self.end - self.start)[self.source != ZEROS].sum())

    def compacted(self) -> "Index":
        """The index of one layer that has the data of these extents in their order, with nothing between."""
        sectors = np.where(self.source == ZEROS, 0, self.end - self.start)
        source = np.where(self.source == ZEROS, ZEROS, HEADER_SECTORS + np.cumsum(sectors) - sectors)
        return Index.of(self.start, self.end, source).joined()

    def in_layer(self, number: int) -> "Index":
        return Index(self.start, self.end, self.source, np.full(len(self), number))

    def joined(self) -> "Index":
        """Make one extent of each row of extents that continue each other."""
        if len(self) < 2:
            return self
        continues = (self.start[1:] == self.end[:-1]) & (self.layer[1:] == self.layer[:-1])
        continues &= self.source[1:] == _advance(self.source, self.end - self.start)[:-1]
        first, last = np.append(True, ~continues), np.append(~continues, True)
        return Index(self.start[first], self.end[last], self.source[first], self.layer[first])

    def split(self, sectors_max: int) -> "Index":
        """Cut extents into pieces no longer than `sectors_max`."""
        lengths = self.end - self.start
        if lengths.max(initial=0) <= sectors_max:
            return self
        rows, piece = _expand(-(-lengths // sectors_max))
        return self._cut(rows, self.start[rows] + piece * sectors_max, sectors_max)

    def _cut(self, rows: Integers, start: Integers, sectors: Integers | int) -> "Index":
        source = _advance(self.source[rows], start - self.start[rows])
        return Index(start, np.minimum(start + sectors, self.end[rows]), source, self.layer[rows])


EMPTY = Index.of(*np.empty((3, 0), np.int64))


def concatenate(indexes: Sequence[Index]) -> Index:
    columns = zip(*map(msgspec.structs.astuple, (EMPTY, *indexes)), strict=True)
    return Index(*map(np.concatenate, columns))


def stack(indexes: Sequence[Index]) -> Index:
    """Lay indexes over each other, bottom first. Zero extents are kept, and so is each extent's layer number."""
    indexes = [index for index in indexes if len(index)]
    if len(indexes) < 2:
        return indexes[0] if indexes else EMPTY
    extents = concatenate(indexes)
    cuts = np.sort(np.concatenate((extents.start, extents.end)), kind="stable")  # Fast on sorted runs.
    cuts = cuts[np.append(True, cuts[1:] != cuts[:-1])]
    owner = np.full(len(cuts), -1)  # For the piece that begins at each cut, the highest extent that covers it.
    rows_below = 0
    for index in indexes:
        first = np.searchsorted(cuts, index.start)
        rows, piece = _expand(np.searchsorted(cuts, index.end) - first)
        owner[first[rows] + piece] = rows_below + rows
        rows_below += len(index)
    mapped = np.flatnonzero(owner >= 0)
    return extents._cut(owner[mapped], cuts[mapped], cuts[mapped + 1] - cuts[mapped]).joined()


def _advance(source: Integers, sectors: Integers) -> Integers:
    return np.where(source == ZEROS, ZEROS, source + sectors)


def _expand(counts: Integers) -> tuple[Integers, Integers]:
    """Repeat each row number `counts` times, and number the repeats: [2, 1] gives [0, 0, 1] and [0, 1, 0]."""
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]


def encode_header(header: Header) -> bytes:
    place = (header.index_offset, header.records, header.virtual_bytes)
    packed = _HEADER.pack(_MAGIC, _HEADER.size, header.flags, *place, b"", b"", 0, VERSION, 1, header.tag)
    return packed.ljust(HEADER_BYTES, b"\0")


def decode_header(block: bytes, flags: int) -> Header:
    """Decode a header or a trailer that must have `flags`."""
    what = "header" if flags & IS_HEADER else "trailer"
    if len(block) < HEADER_BYTES or not block.startswith(_MAGIC):
        raise errors.Damaged(f"it has no LSMT {what}")
    _, _, found, index_offset, records, virtual_bytes, _, _, _, version, _, tag = _HEADER.unpack_from(block)
    if version != VERSION:
        raise errors.Damaged(f"its {what} has LSMT version {version}, and only {VERSION} is known")
    if found & (flags | IS_HEADER | IS_DATA) != flags:
        raise errors.Damaged(f"its {what} has flags {found:#x} where {flags:#x} is needed")
    return Header(found, virtual_bytes, index_offset, records, tag.rstrip(b"\0"))


def encode_record(start: int, sectors: int, source: int) -> bytes:
    """Encode one data extent, without numpy's overhead."""
    return _RECORD.pack(start | sectors << _LENGTH_SHIFT, source)


def encode_records(index: Index) -> bytes:
    index = index.split(RECORD_SECTORS_MAX)
    records = np.empty((len(index), 2), "<i8")
    records[:, 0] = index.start | (index.end - index.start) << _LENGTH_SHIFT
    # overlaybd checks that even a zeroed record points past the header.
    records[:, 1] = np.where(index.source == ZEROS, _ZEROED | HEADER_SECTORS, index.source)
    return records.tobytes()


def decode_records(data: bytes, virtual_bytes: int, data_end: int) -> Index:
    """Decode records in their stored order, checking each against the disk's size and the data's last byte."""
    low, high = np.frombuffer(data, "<i8").reshape(-1, 2).T
    start, sectors = low & _START_MASK, low >> _LENGTH_SHIFT & 0x3FFF
    index = Index.of(start, start + sectors, np.where(high & _ZEROED, ZEROS, high & (_ZEROED - 1)))
    index = index[(start != _START_MASK) & (sectors > 0)]
    if int(index.end.max(initial=0)) * SECTOR_BYTES > virtual_bytes:
        raise errors.Damaged("its index maps sectors past its virtual size")
    outside = (index.source < HEADER_SECTORS) | (index.source + index.end - index.start > data_end // SECTOR_BYTES)
    if (outside & (index.source != ZEROS)).any():
        raise errors.Damaged("its index points outside its data")
    return index


def encode_ending(index: Index, virtual_bytes: int, index_offset: int, tag: bytes = b"") -> bytes:
    """The bytes that seal a layer when they are written at `index_offset`: index, padding and trailer."""
    records = encode_records(index)
    count = len(records) // RECORD_BYTES
    if count > RECORDS_MAX:
        raise errors.TooLarge(f"a layer would have {count} extents, and the limit is {RECORDS_MAX}")
    padding = b"\xff" * (-(index_offset + len(records)) % BLOCK_BYTES)
    return records + padding + encode_header(Header(IS_DATA | IS_SEALED, virtual_bytes, index_offset, count, tag))


def decode_trailer(block: bytes, file_bytes: int) -> Header:
    trailer = decode_header(block, IS_DATA | IS_SEALED)
    if trailer.records > RECORDS_MAX:
        raise errors.Damaged(f"it claims {trailer.records} extents, and the limit is {RECORDS_MAX}")
    if not HEADER_BYTES <= trailer.index_offset <= file_bytes - HEADER_BYTES - trailer.records * RECORD_BYTES:
        raise errors.Damaged("its index lies outside the file")
    return trailer


def decode_index(data: bytes, trailer: Header) -> Index:
    index = decode_records(data, trailer.virtual_bytes, trailer.index_offset)
    if (index.start[1:] < index.end[:-1]).any():
        raise errors.Damaged("its extents overlap or are out of order")
    return index
