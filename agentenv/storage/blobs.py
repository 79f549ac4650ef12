"""A layer as it is kept elsewhere: `[tar [ZFile [LSMT]]]`, over any source of byte ranges. No I/O of its own."""

import re
import tarfile

import msgspec

from agentenv import errors
from agentenv.storage import lsmt, zfile
from agentenv.storage.zfile import ReadRange

CONTENT_BYTES_MAX = 4 << 40

_HEAD_BYTES = 8192  # Has all headers, so that they cost one request.
_TAR_BLOCK = tarfile.BLOCKSIZE


class Content(msgspec.Struct, frozen=True):
    """The LSMT file in a blob. Several threads may read at once."""

    size: int
    read_unchecked: ReadRange
    memory_bytes: int = 0

    def read(self, offset: int, size: int) -> bytes:
        if not 0 <= offset <= self.size - size:
            raise errors.Damaged(f"it ends before byte {offset + size}, where data should be")
        return self.read_unchecked(offset, size) if size else b""


def unwrap(read: ReadRange, size: int) -> Content:
    if size < 2 * zfile.HEADER_BYTES:
        raise errors.Damaged("it is too short for a layer")
    head = read(0, min(size, _HEAD_BYTES))
    start, length = _tar_member(head) if head[257:262] == b"ustar" else (0, size)
    if not 0 <= length <= size - start:
        raise errors.Damaged("its tar member is cut short")

    def read_member(offset: int, count: int) -> bytes:
        return read(start + offset, count)

    def read_while_opening(offset: int, count: int) -> bytes:
        is_in_head = start + offset + count <= len(head)
        return head[start + offset :][:count] if is_in_head else read_member(offset, count)

    content = Content(length, read_member)
    if head[start:].startswith(zfile.MAGIC):
        reader = zfile.Reader(read_while_opening, length)
        content = Content(reader.size, reader.read, reader.memory_bytes)
    head = b""  # A block that came damaged must be asked for again.
    if content.size > CONTENT_BYTES_MAX:
        raise errors.Damaged(f"it has {content.size} bytes, and the limit is {CONTENT_BYTES_MAX}")
    return content


def read_index(content: Content) -> tuple[lsmt.Header, lsmt.Index]:
    """The checked trailer and index."""
    lsmt.decode_header(content.read(0, lsmt.HEADER_BYTES), lsmt.IS_HEADER | lsmt.IS_DATA)
    trailer = lsmt.decode_trailer(content.read(content.size - lsmt.HEADER_BYTES, lsmt.HEADER_BYTES), content.size)
    return trailer, lsmt.decode_index(content.read(trailer.index_offset, trailer.records * lsmt.RECORD_BYTES), trailer)


def _tar_member(head: bytes) -> tuple[int, int]:
    """Where the first member is. overlaybd gives its size only in a pax record."""
    first = _tar_header(head, 0)
    if first.type != tarfile.XHDTYPE:
        return _TAR_BLOCK, first.size
    second = _TAR_BLOCK + first.size + -first.size % _TAR_BLOCK
    size = _tar_header(head, second).size
    recorded = re.search(rb"(?m)^[0-9]+ size=([0-9]{1,19})$", head[_TAR_BLOCK:second])
    return second + _TAR_BLOCK, int(recorded[1]) if recorded else size


def _tar_header(head: bytes, offset: int) -> tarfile.TarInfo:
    block = head[offset : offset + _TAR_BLOCK]
    try:
        header = tarfile.TarInfo.frombuf(block, "ascii", "replace")
    except (tarfile.HeaderError, ValueError) as error:
        raise errors.Damaged(f"it has a bad tar header: {error}") from None
    if block[257:262] != b"ustar" or header.size < 0:
        raise errors.Damaged("its tar wrapper is unfinished")
    return header
