"""overlaybd's ZFile format: a file compressed in independent blocks, so that any range of it can be read.

It is `header | blocks | jump table | trailer`, and the table holds each block's stored length. No I/O of its own.
"""

import itertools
import struct
from array import array
from collections.abc import Callable, Iterable, Iterator

import google_crc32c
import lz4.block
import msgspec
import numpy as np
import zstandard

from agentenv import errors

ReadRange = Callable[[int, int], bytes]  # Gives exactly the bytes at an offset and of a size, or raises.

MAGIC = b"ZFile\0\1\0tuji.yyf@Alibaba"
HEADER_BYTES = 512
BLOCK_BYTES_MIN = 512
BLOCK_BYTES_MAX = 1 << 16  # Also the size that is written: it compresses best.
BLOCKS_MAX = 1 << 24
ZSTD_LEVEL = 3
LZ4, ZSTD = 1, 2

_HEADER = struct.Struct("<24sIIQQQQI4xIB7xIB7x")
_CRC = struct.Struct("<I")
_HEADER_CRC = slice(28, 32)
_BLOCK_CRC_SEED = 100007
_IS_HEADER, _IS_DATA, _IS_SEALED, _IS_FINAL, _HAS_CRCS, _HAS_COMPRESSED_TABLE = (1 << bit for bit in range(6))


class _Header(msgspec.Struct, frozen=True):
    flags: int
    table_offset: int = 0
    blocks: int = 0
    size: int = 0
    table_crc: int = 0
    block_bytes: int = BLOCK_BYTES_MAX
    codec: int = ZSTD
    dictionary_bytes: int = 0
    has_block_crcs: int = 1


def crc(data: bytes, seed: int = 0) -> int:
    """CRC32C, without the usual inversions."""
    return int(google_crc32c.extend(seed ^ 0xFFFFFFFF, data)) ^ 0xFFFFFFFF


def encode(pieces: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    """Compress a stream. How it is cut into pieces makes no difference."""
    compressor = zstandard.ZstdCompressor(ZSTD_LEVEL)
    lengths, size = array("I"), 0
    yield _encode_header(_Header(_IS_HEADER | _IS_DATA | _HAS_CRCS))
    for block in _in_blocks(pieces):
        stored = compressor.compress(block)
        lengths.append(len(stored) + _CRC.size)
        size += len(block)
        yield stored + _CRC.pack(crc(stored, _BLOCK_CRC_SEED))
    if len(lengths) > BLOCKS_MAX:
        raise errors.TooLarge(f"a layer of {size} bytes is past the limit of {BLOCKS_MAX * BLOCK_BYTES_MAX}")
    table, flags = lengths.tobytes(), _IS_DATA | _IS_SEALED | _HAS_CRCS
    yield table + _encode_header(_Header(flags, HEADER_BYTES + sum(lengths), len(lengths), size, crc(table)))


class Reader:
    """The content of a ZFile, which has `size` bytes. Several threads may read at once."""

    def __init__(self, read: ReadRange, stored_bytes: int) -> None:
        if stored_bytes < 2 * HEADER_BYTES:
            raise errors.Damaged("it is too short for a ZFile")
        header = _decode_header(read(0, HEADER_BYTES), _IS_HEADER)
        if not header.flags & _IS_FINAL:
            header = _decode_header(read(stored_bytes - HEADER_BYTES, HEADER_BYTES), _IS_DATA | _IS_SEALED)
        _check_layout(header, stored_bytes)
        table = read(header.table_offset, header.blocks * 4) if header.blocks else b""
        if header.flags & _HAS_CRCS and crc(table) != header.table_crc:
            raise errors.Damaged("its jump table fails its CRC")
        lengths = np.frombuffer(table, "<u4")
        self._offsets = np.append(HEADER_BYTES, lengths).cumsum(dtype=np.int64)
        if ((lengths <= _CRC.size) | (lengths > 2 * header.block_bytes)).any():
            raise errors.Damaged("its jump table has a block of an impossible length")
        if self._offsets[-1] > header.table_offset:
            raise errors.Damaged("its jump table points outside its blocks")
        self._read, self._header = read, header
        self.size = header.size
        self.memory_bytes = self._offsets.nbytes

    def read(self, offset: int, size: int) -> bytes:
        """Read a range of the content, with one read of the source."""
        block_bytes = self._header.block_bytes
        first, skipped = divmod(offset, block_bytes)
        offsets = self._offsets[first : -(-(offset + size) // block_bytes) + 1]
        stored = self._read(int(offsets[0]), int(offsets[-1] - offsets[0]))
        decompressor = zstandard.ZstdDecompressor()
        blocks = [
            self._expand(number, stored[start:end], decompressor)
            for number, (start, end) in enumerate(itertools.pairwise((offsets - offsets[0]).tolist()), first)
        ]
        return b"".join(blocks)[skipped : skipped + size]

    def _expand(self, number: int, stored: bytes, decompressor: zstandard.ZstdDecompressor) -> bytes:
        header = self._header
        size = min(header.block_bytes, header.size - number * header.block_bytes)
        if header.has_block_crcs:
            stored, expected = stored[: -_CRC.size], stored[-_CRC.size :]
            if _CRC.pack(crc(stored, _BLOCK_CRC_SEED)) != expected:
                raise errors.Damaged(f"its block {number} fails its CRC")
        block = b""
        try:
            if header.codec == LZ4:
                block = lz4.block.decompress(stored, uncompressed_size=size)
            elif zstandard.frame_content_size(stored) in (size, -1):  # A size that the frame claims is allocated.
                block = decompressor.decompress(stored, max_output_size=size)
        except (lz4.block.LZ4BlockError, zstandard.ZstdError):
            pass
        if len(block) != size:
            raise errors.Damaged(f"its block {number} does not expand to {size} bytes")
        return block


def _in_blocks(pieces: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    rest = b""
    for piece in pieces:
        view = memoryview(rest + piece if rest else piece)
        whole = len(view) - len(view) % BLOCK_BYTES_MAX
        for start in range(0, whole, BLOCK_BYTES_MAX):
            yield view[start : start + BLOCK_BYTES_MAX]
        rest = bytes(view[whole:])
    if rest:
        yield rest


def _encode_header(header: _Header) -> bytes:
    block = bytearray(HEADER_BYTES)
    _HEADER.pack_into(block, 0, MAGIC, _HEADER.size, 0, *msgspec.structs.astuple(header))
    block[_HEADER_CRC] = _CRC.pack(crc(bytes(block)))
    return bytes(block)


def _decode_header(block: bytes, flags: int) -> _Header:
    what = "header" if flags & _IS_HEADER else "trailer"
    magic, _, expected, *fields = _HEADER.unpack_from(block)
    header = _Header(*fields)
    if magic != MAGIC or header.flags & (flags | _IS_HEADER) != flags:
        raise errors.Damaged(f"it has no ZFile {what}")
    # Old writers leave the flag clear, and rubbish in the field.
    if header.flags & _HAS_CRCS and crc(block[: _HEADER_CRC.start] + bytes(4) + block[_HEADER_CRC.stop :]) != expected:
        raise errors.Damaged(f"its ZFile {what} fails its CRC")
    return header


def _check_layout(header: _Header, stored_bytes: int) -> None:
    if header.codec not in (LZ4, ZSTD):
        raise errors.Damaged(f"it is compressed with codec {header.codec}, and only lz4 and zstd are known")
    if header.dictionary_bytes or header.flags & _HAS_COMPRESSED_TABLE:
        raise errors.Damaged("it has a dictionary or a compressed jump table, which are not supported")
    if not BLOCK_BYTES_MIN <= header.block_bytes <= BLOCK_BYTES_MAX:
        raise errors.Damaged(f"its blocks have {header.block_bytes} bytes, not {BLOCK_BYTES_MIN} to {BLOCK_BYTES_MAX}")
    if header.blocks > BLOCKS_MAX:
        raise errors.Damaged(f"it claims {header.blocks} blocks, and the limit is {BLOCKS_MAX}")
    if header.blocks != -(-header.size // header.block_bytes):
        raise errors.Damaged(f"its {header.blocks} blocks do not make up its {header.size} bytes")
    if not HEADER_BYTES <= header.table_offset <= stored_bytes - header.blocks * 4:
        raise errors.Damaged("its jump table lies outside the file")
