"""Sealed layer files: reading, writing, importing and merging. Everything here blocks, and no new layer is synced."""

import errno
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from agentenv import errors, full_disk
from agentenv.storage import descriptor, files, lsmt
from agentenv.storage.descriptor import OnMiss, RemoteData
from agentenv.storage.fetching import Blob
from agentenv.storage.lsmt import BLOCK_BYTES, BLOCK_SECTORS, HEADER_BYTES, SECTOR_BYTES, ZEROS, Index, Integers

Blocks = NDArray[np.uint64]  # One row for each 4 KiB block.

LAYER_MODE = 0o444
BLOCK_WORDS = BLOCK_BYTES // 8
COPY_BYTES = 1 << 20


class Layer:
    """An open sealed layer. Whoever opens it closes `fd`."""

    def __init__(self, fd: int, virtual_bytes: int, index: Index) -> None:
        self.fd = fd
        self.virtual_bytes = virtual_bytes
        self.index = index

    @staticmethod
    def open(path: Path, on_miss: OnMiss | None = None) -> "Layer":
        fd, trailer, blob = _open_checked(path)
        try:
            with naming(path):
                records = os.pread(fd, trailer.records * lsmt.RECORD_BYTES, trailer.index_offset)
                index = lsmt.decode_index(records, trailer)
            if blob:
                return RemoteLayer(
                    fd, trailer.virtual_bytes, index, RemoteData(descriptor.home_of(path), blob, on_miss)
                )
            return Layer(fd, trailer.virtual_bytes, index)
        except BaseException:
            os.close(fd)
            raise

    def read_into(self, buffer: memoryview, source: int) -> None:
        """Fill `buffer` from sector `source` of the file."""
        files.read_all(self.fd, buffer, source * SECTOR_BYTES)


class RemoteLayer(Layer):
    """Its file has the index but no data."""

    def __init__(self, fd: int, virtual_bytes: int, index: Index, data: RemoteData) -> None:
        super().__init__(fd, virtual_bytes, index)
        self.data = data

    def read_into(self, buffer: memoryview, source: int) -> None:
        self.data.read_into(buffer, source * SECTOR_BYTES)


@contextmanager
def open_layers(paths: Sequence[Path]) -> Iterator[list[Layer]]:
    with ExitStack() as closing:
        layers = []
        for path in paths:
            layers.append(Layer.open(path))
            closing.callback(os.close, layers[-1].fd)
        yield layers


def stacked_index(layers: Sequence[Layer]) -> Index:
    return lsmt.stack([layer.index.in_layer(number) for number, layer in enumerate(layers)])


def read_trailer(path: Path) -> lsmt.Header:
    fd, trailer, _ = _open_checked(path)
    os.close(fd)
    return trailer


def local_tag(path: Path) -> bytes | None:
    """The tag in a layer's trailer, or None if the layer is remote."""
    fd, trailer, blob = _open_checked(path)
    os.close(fd)
    return None if blob else trailer.tag


def _open_checked(path: Path) -> tuple[int, lsmt.Header, Blob | None]:
    try:
        fd = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        raise errors.Damaged(f"layer {path.name} is missing") from None
    try:
        with naming(path):
            size, head = os.fstat(fd).st_size, os.pread(fd, HEADER_BYTES, 0)
            if not (blob := descriptor.decode(head)):
                lsmt.decode_header(head, lsmt.IS_HEADER | lsmt.IS_DATA)
            return fd, lsmt.decode_trailer(os.pread(fd, HEADER_BYTES, max(0, size - HEADER_BYTES)), size), blob
    except BaseException:
        os.close(fd)
        raise


@contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except errors.Damaged as error:
        raise errors.Damaged(f"layer {path.name} is damaged: {error}") from None


def require_unused(target: Path) -> None:
    if target.exists():
        raise errors.Conflict(f"layer {target.name} already exists, and a layer never changes")


class LayerWriter:
    """A layer in the making, under a temporary name. Leaving its `with` block unsealed discards it.

    Several threads may write and append at once.
    """

    def __init__(
        self,
        target: Path,
        virtual_bytes: int,
        *,
        tag: bytes = b"",
        append_at: int = HEADER_BYTES,
        replacing: bool = False,
    ) -> None:
        if not replacing:
            require_unused(target)
        self._replacing = replacing
        self._target = target
        self._temporary = target.with_name(f"{target.name}.tmp")
        self._header = lsmt.Header(lsmt.IS_HEADER | lsmt.IS_DATA | lsmt.IS_SEALED, virtual_bytes, tag=tag)
        self._tail = self._synced = append_at
        self._tail_lock = threading.Lock()
        with full_disk.reporting(f"layer {target.name}"):
            self._fd = os.open(self._temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, LAYER_MODE)
        os.fchmod(self._fd, LAYER_MODE)  # Whatever the umask.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()

    def write(self, data: bytes | memoryview, offset: int) -> None:
        with full_disk.reporting(f"layer {self._target.name}"):
            files.write_all(self._fd, data, offset)

    def append(self, data: memoryview) -> int:
        """Store whole sectors, and return their source."""
        with self._tail_lock:
            offset = self._tail
            self._tail += len(data)
        self.write(data, offset)
        return offset // SECTOR_BYTES

    def append_blocks(self, blocks: Blocks, wanted: NDArray[np.bool_]) -> Integers:
        """Store the wanted blocks. Return a source for every block: ZEROS for the others."""
        source = np.full(len(blocks), ZEROS)
        if count := np.count_nonzero(wanted):
            first = self.append((blocks if count == len(blocks) else blocks[wanted]).data.cast("B"))
            source[wanted] = first + np.arange(count) * BLOCK_SECTORS
        return source

    def start_writeback(self) -> None:
        files.start_writeback(self._fd)

    def sync_beyond(self, unsynced_bytes_max: int) -> None:
        """Sync the file, if more than that has been appended since the last time."""
        if self._tail - self._synced > unsynced_bytes_max:
            self._synced = self._tail
            os.fdatasync(self._fd)

    def seal(self, index: Index) -> None:
        """Write the index and give the layer its name."""
        self.write(lsmt.encode_header(self._header), 0)
        self.write(lsmt.encode_ending(index, self._header.virtual_bytes, self._tail, self._header.tag), self._tail)
        with full_disk.reporting(f"layer {self._target.name}"):
            if self._replacing:  # The layer may be durable already, and must stay so.
                os.fsync(self._fd)
            self._temporary.rename(self._target)
        self._close()

    def discard(self) -> None:
        """Remove the file, unless it is sealed."""
        if self._fd >= 0:
            self._temporary.unlink(missing_ok=True)
            self._close()

    def _close(self) -> None:
        fd, self._fd = self._fd, -1
        os.close(fd)


def nonzero(blocks: Blocks) -> NDArray[np.bool_]:
    result: NDArray[np.bool_] = np.bitwise_or.reduce(blocks, axis=1) != 0
    return result


def import_raw(raw: Path, target: Path) -> None:
    """Make a bottom layer of a raw image, leaving out its holes and its blocks of zeros."""
    buffer = np.empty((COPY_BYTES // BLOCK_BYTES, BLOCK_WORDS), np.uint64)
    view = buffer.data.cast("B")
    with raw.open("rb", buffering=0) as image:
        size = os.fstat(image.fileno()).st_size
        if size % SECTOR_BYTES:
            raise errors.Invalid(f"image {raw.name} has {size} bytes, which is not a multiple of {SECTOR_BYTES}")
        with LayerWriter(target, size) as writer:
            parts = []
            offset = 0
            while (offset := _next_data(image.fileno(), offset, size)) < size:
                count = min(COPY_BYTES, size - offset)
                files.read_all(image.fileno(), view[:count], offset)
                view[count:] = bytes(COPY_BYTES - count)
                numbers = offset // BLOCK_BYTES + np.arange(len(buffer))
                parts.append(Index.of_blocks(numbers, writer.append_blocks(buffer, nonzero(buffer))).stored())
                offset += count
            index = lsmt.concatenate(parts).joined()
            writer.seal(Index.of(index.start, np.minimum(index.end, size // SECTOR_BYTES), index.source))


def _next_data(fd: int, offset: int, size: int) -> int:
    """The start of the first block from `offset` on that is not a hole, or `size`."""
    try:
        return os.lseek(fd, offset, os.SEEK_DATA) // BLOCK_BYTES * BLOCK_BYTES
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        return size


def merge(layers: Sequence[Path], target: Path, after_each_piece: Callable[[LayerWriter], None] | None = None) -> None:
    """Make one layer that stands for `layers`, bottom first. Zero extents stay, since lower layers may exist."""
    with open_layers(layers) as opened, LayerWriter(target, max(each.virtual_bytes for each in opened)) as writer:
        index = stacked_index(opened)
        for data in read_extents(opened, index):
            writer.append(data)
            if after_each_piece:
                after_each_piece(writer)
        writer.seal(index.compacted())


def read_extents(layers: Sequence[Layer], index: Index) -> Iterator[memoryview]:
    """The data of the extents in their order, in a buffer that is reused."""
    buffer, filled = memoryview(bytearray(COPY_BYTES)), 0
    index = index.stored().split(COPY_BYTES // SECTOR_BYTES)
    columns = ((index.end - index.start) * SECTOR_BYTES, index.source, index.layer)
    for size, source, layer in zip(*(column.data for column in columns), strict=True):
        if filled + size > COPY_BYTES:
            yield buffer[:filled]
            filled = 0
        layers[layer].read_into(buffer[filled : filled + size], source)
        filled += size
    yield buffer[:filled]


def stored_bytes(*stack: Path) -> int:
    """The size of the live data in a layer or a stack: no zero extents, overwritten sectors or index."""
    with open_layers(stack) as opened:
        return stacked_index(opened).stored_sectors() * SECTOR_BYTES


def virtual_bytes(layer: Path) -> int:
    """The size of the disk or memory that a layer belongs to."""
    return read_trailer(layer).virtual_bytes
