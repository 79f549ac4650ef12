"""Layers that are blobs elsewhere. Every call blocks, and those that fetch need the home's daemon.

A layer's path must be in the home's `layers` directory. Its scratch file is `ID.tmp`, so one call at a time for each.
"""

import hashlib
import io
import os
import tempfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from agentenv import errors, full_disk
from agentenv.files import creating, sync
from agentenv.storage import blobs, descriptor, fetching, layers, lsmt, memory
from agentenv.storage.cache import CHUNK_BYTES
from agentenv.storage.descriptor import RemoteData, home_of
from agentenv.storage.fetching import STORED_READ_BYTES_MAX, Blob
from agentenv.storage.layers import COPY_BYTES, LayerWriter, RemoteLayer
from agentenv.storage.lsmt import HEADER_BYTES, SECTOR_BYTES, Index
from agentenv.storage.protocol import Trace

DOWNLOADS_AT_ONCE = 4
PREFETCH_CHUNKS_MAX = 1 << 16


def content_of(layer: Path) -> Generator[bytes | memoryview, None, None]:
    """An LSMT file of a layer's live data, which depends only on what the layer maps. Its buffers are reused."""
    trailer = layers.read_trailer(layer)
    with layers.open_layers([layer]) as opened:
        index = opened[0].index
        header = lsmt.Header(lsmt.IS_HEADER | lsmt.IS_DATA | lsmt.IS_SEALED, trailer.virtual_bytes, tag=trailer.tag)
        yield lsmt.encode_header(header)
        yield from layers.read_extents(opened, index)
        data_end = HEADER_BYTES + index.stored_sectors() * SECTOR_BYTES
        yield lsmt.encode_ending(index.compacted(), header.virtual_bytes, data_end, header.tag)


def link(blob: Blob, layer: Path) -> None:
    """Make `layer` a remote layer, fetching only its index. It is whole before it has its name."""
    try:
        msgspec.json.decode(msgspec.json.encode(blob), type=Blob)
    except msgspec.ValidationError as error:
        raise errors.Invalid(f"bad address for layer {layer.name}: {error}") from None
    data = RemoteData(home_of(layer), blob)

    def read(offset: int, size: int) -> bytes:
        buffer = bytearray(size)
        data.read_into(memoryview(buffer), offset)
        return bytes(buffer)

    with layers.naming(layer):
        trailer, index = blobs.read_index(blobs.Content(int(fetching.ask(data.home, fetching.Measure(blob))), read))
    with full_disk.reporting(f"layer {layer.name}"), creating(layer) as scratch:
        with scratch.open("wb") as file:
            os.fchmod(file.fileno(), layers.LAYER_MODE)
            file.write(descriptor.encode(blob))
            file.seek(trailer.index_offset)
            file.write(lsmt.encode_ending(index, trailer.virtual_bytes, trailer.index_offset, trailer.tag))
        sync(scratch)


def blob_of(layer: Path) -> Blob | None:
    """Where a remote layer is. None for any other file."""
    with layer.open("rb", buffering=0) as file, layers.naming(layer):
        return descriptor.decode(file.read(HEADER_BYTES))


def is_remote(layer: Path) -> bool:
    return blob_of(layer) is not None


def download_blob(home: Path, blob: Blob, output: BinaryIO) -> None:
    """Write any blob, layer or not, as it is stored. If it does not match its digest, Damaged is raised at the end."""

    def read(offset: int) -> bytes:
        return fetching.ask(home, fetching.ReadStored(blob, offset, min(STORED_READ_BYTES_MAX, blob.size - offset)))

    with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as threads, full_disk.reporting(f"blob {blob.digest}"):
        offsets = range(0, blob.size, STORED_READ_BYTES_MAX)
        rounds = (offsets[first : first + DOWNLOADS_AT_ONCE] for first in range(0, len(offsets), DOWNLOADS_AT_ONCE))
        if _write((piece for each in rounds for piece in threads.map(read, each)), output) != blob.digest:
            raise errors.Damaged(f"blob {blob.digest} does not match its digest")


def read_state(home: Path, blob: Blob) -> bytes:
    """A blob that is no layer. It comes by way of the cache, and so of peers."""
    with suppress(errors.Damaged):
        RemoteData(home, blob).read_into(buffer := memoryview(bytearray(blob.size)), 0)
        if f"sha256:{hashlib.sha256(buffer).hexdigest()}" == blob.digest:
            return bytes(buffer)
    download_blob(home, blob, stored := io.BytesIO())  # It has no CRCs, so the cache may have kept a bad copy.
    return stored.getvalue()


def download(layer: Path) -> None:
    """Replace a remote layer by a local, uncompressed and synced one, once the whole blob has matched its digest.

    One that was flat is flat again. A local layer is left as it is.
    """
    if (blob := blob_of(layer)) is None:
        return
    with full_disk.reporting(f"layer {layer.name}"), tempfile.TemporaryFile(dir=home_of(layer)) as stored:
        download_blob(home_of(layer), blob, stored)
        with layers.naming(layer):
            _unpack(blobs.unwrap(lambda offset, size: os.pread(stored.fileno(), size, offset), blob.size), layer)


def prefetch(stack: Sequence[Path], trace: Trace) -> None:
    """Have the fetcher load what these ranges of a stack need from its remote layers. It does not wait for that."""
    with layers.open_layers(stack) as opened:
        remote = {number: layer.data.blob for number, layer in enumerate(opened) if isinstance(layer, RemoteLayer)}
        if not remote:
            return
        index = layers.stacked_index(opened).stored()
    index = index[np.isin(index.layer, list(remote))]
    places = {number: place for place, number in enumerate(remote)}
    chunks: dict[tuple[int, int], None] = {}  # Keeps the order of first use.
    for number, start, end in _sources(index, trace):
        wanted = range(start // CHUNK_BYTES, -(-end // CHUNK_BYTES))
        chunks.update(((places[number], chunk), None) for chunk in wanted)
        if len(chunks) >= PREFETCH_CHUNKS_MAX:
            break
    fetching.ask(home_of(stack[0]), fetching.Prefetch(tuple(remote.values()), tuple(chunks)))


def around(stack: Sequence[Path], margin_bytes: int) -> Trace:
    """The ranges that a stack maps, zeros included, with a margin on each side."""
    with layers.open_layers(stack) as opened:
        index = layers.stacked_index(opened)
    starts, ends = index.start * SECTOR_BYTES - margin_bytes, index.end * SECTOR_BYTES + margin_bytes
    return tuple(zip(starts.tolist(), (ends - starts).tolist(), strict=True))


def _sources(index: Index, trace: Trace) -> Iterator[tuple[int, int, int]]:
    """The layer, and the byte range of its file, for each part of the trace that has data."""
    starts, ends, sources = (column * SECTOR_BYTES for column in (index.start, index.end, index.source))
    for offset, size in trace:
        for row in range(ends.searchsorted(offset, "right"), starts.searchsorted(offset + size)):
            start, end, shift = int(starts[row]), int(ends[row]), int(sources[row] - starts[row])
            yield int(index.layer[row]), max(start, offset) + shift, min(end, offset + size) + shift


def _write(pieces: Iterable[bytes], output: BinaryIO) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
        output.write(piece)
    output.flush()
    return f"sha256:{digest.hexdigest()}"


def _unpack(content: blobs.Content, target: Path) -> None:
    trailer, index = blobs.read_index(content)
    placed, data_end = index, trailer.index_offset
    if trailer.tag == memory.FLAT_TAG:
        placed, data_end = memory.flat_places(index), memory.FLAT_OFFSET + trailer.virtual_bytes
    if data_end > blobs.CONTENT_BYTES_MAX:
        raise errors.Damaged(f"it would have {data_end} bytes, and the limit is {blobs.CONTENT_BYTES_MAX}")
    moves = np.column_stack((index.source, placed.source, index.end - index.start))[index.source != lsmt.ZEROS]
    window_at, window = 0, b""  # Most extents are much smaller than a compressed block.
    with LayerWriter(target, trailer.virtual_bytes, tag=trailer.tag, append_at=data_end, replacing=True) as writer:
        for source, place, size in (moves[moves[:, 0].argsort()] * SECTOR_BYTES).tolist():
            if source + size > window_at + len(window):
                window_at, window = source, content.read(source, min(max(size, COPY_BYTES), content.size - source))
            writer.write(memoryview(window)[source - window_at :][:size], place)
        writer.seal(placed)
