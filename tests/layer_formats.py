"""Small blobs of every form, written as overlaybd's own tools would, and a reader of all that is in one."""

import struct
import tarfile

import lz4.block
import numpy as np
import pytest
import zstandard

from agentenv.storage import blobs, lsmt, zfile
from tests.prepared import ROOT

DATA = bytes(range(256)) * 24
SAMPLES = ROOT.parent / "shared/samples/overlaybd"
needs_samples = pytest.mark.skipif(not SAMPLES.exists(), reason=f"overlaybd's sample layers are not at {SAMPLES}")


def small_layer():
    index = lsmt.Index.of(*np.array([(0, 4, 8), (16, 24, 12), (24, 30, lsmt.ZEROS)]).T)
    header = lsmt.encode_header(lsmt.Header(lsmt.IS_HEADER | lsmt.IS_DATA | lsmt.IS_SEALED, 1 << 20))
    return header + DATA + lsmt.encode_ending(index, 1 << 20, len(header + DATA))


def in_zfile(content, *, codec=zfile.LZ4, blocks=None, **changes):
    """With no CRC at all, so that damage gets past them."""
    compress = zstandard.compress if codec == zfile.ZSTD else lambda data: lz4.block.compress(data, store_size=False)
    blocks = blocks or [compress(content[start : start + 4096]) for start in range(0, len(content), 4096)]
    stored, table = b"".join(blocks), b"".join(struct.pack("<I", len(block)) for block in blocks)
    fields = {"table_offset": 512 + len(stored), "count": len(blocks), "size": len(content), "block_bytes": 4096}

    def header(flags):
        packed = struct.pack("<24s8xQQQQ8xIB", zfile.MAGIC, flags, *(fields | changes).values(), codec)
        return packed.ljust(512, b"\0")

    return header(3) + stored + table + header(6)


def in_tar(content, *, pax):
    member = tarfile.TarInfo("overlaybd.commit")
    member.size, member.pax_headers = (0, {"size": str(len(content))}) if pax else (len(content), {})
    return member.tobuf() + content + bytes(-len(content) % 512 + 1024)


def unwrapped(blob):
    def read(offset, size):
        assert size > 0 and 0 <= offset <= len(blob) - size, "a parser asked for bytes outside the blob"
        return blob[offset : offset + size]

    return blobs.unwrap(read, len(blob))


def stored_data(blob):
    _, index = blobs.read_index(content := unwrapped(blob))
    index = index.stored()
    extents = zip(index.source.tolist(), (index.end - index.start).tolist(), strict=True)
    return b"".join(content.read(source * 512, sectors * 512) for source, sectors in extents)
