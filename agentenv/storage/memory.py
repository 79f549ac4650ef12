"""Guest RAM to layers and back. Everything here blocks, and the VMM must be stopped while its RAM is touched.

A *delta* is a compact layer of changed pages. A *flat* layer is a sparse one that holds all of RAM with byte x at
`FLAT_OFFSET + x`, so that a VMM can map the file itself.
"""

import ctypes
import errno
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from agentenv import errors, linux
from agentenv.storage import lsmt
from agentenv.storage.descriptor import RemoteData
from agentenv.storage.layers import (
    BLOCK_WORDS,
    Blocks,
    LayerWriter,
    RemoteLayer,
    local_tag,
    nonzero,
    open_layers,
    stacked_index,
)
from agentenv.storage.lsmt import BLOCK_BYTES, BLOCK_SECTORS, SECTOR_BYTES, ZEROS, Index, Integers

FLAT_OFFSET = 2 << 20  # Lines the file's large folios up with the guest's huge pages.
FLAT_TAG = b"agentenv flat 1"
# Small batches spare a small capture the faults of a large buffer, and large ones spare a large capture Python's part.
BATCH_PAGES_MIN, BATCH_PAGES_MAX = 256, 1000  # From 4 MiB numpy would ask for huge pages.
THREAD_PAGES_MIN = 512  # Fewer do not repay a thread.
THREADS_MAX = 8  # More would only wait for the GIL.

_PAGEMAP_BATCH_PAGES = 1 << 15
_PAGE_IS_FILE = 1 << 61
_PAGE_IS_SWAPPED = 1 << 62  # The only bit above it is "present".
_IOVECS_MAX = 1024
_NO_LAYER = -1
_IOVEC_SECTORS_MAX = 2048  # Keeps a call under the kernel's limit of 2 GiB.

Result = TypeVar("Result")


class Ram(msgspec.Struct, frozen=True):
    """Guest RAM in a stopped VMM: a private mapping of its base, or anonymous memory after a boot."""

    pid: int
    address: int
    size: int


def written_pages(ram: Ram) -> Integers:
    """The ascending numbers of all pages written since RAM was mapped: those that exist and are not the file's."""
    buffer = np.empty(_PAGEMAP_BATCH_PAGES, np.uint64)
    count = ram.size // BLOCK_BYTES
    found = []
    with open(f"/proc/{ram.pid}/pagemap", "rb", buffering=0) as pagemap:
        for first in range(0, count, len(buffer)):
            entries = buffer[: count - first]
            if os.preadv(pagemap.fileno(), (entries.data,), (ram.address // BLOCK_BYTES + first) * 8) < entries.nbytes:
                raise ProcessLookupError(errno.ESRCH, f"VMM {ram.pid} ended while its page map was read")
            found.append(first + np.flatnonzero((entries >= _PAGE_IS_SWAPPED) & (entries & _PAGE_IS_FILE == 0)))
    return np.concatenate(found)


def save_delta(ram: Ram, pages: Integers, parent: Sequence[Path], target: Path, *, for_sync: bool = False) -> bool:
    """Save those of `pages` that differ from the parent stack. If none does, make no file and return False.

    Nothing is fetched: a page of a remote layer that is not in the cache counts as different.
    With `for_sync` the disk writes each batch while the next is copied.
    """
    stack = _MappedStack(parent, ram.size)

    def save(pages: Integers) -> Iterator[Index]:
        spare = _batch_buffer(pages)
        for numbers, content in read_batches(ram, pages):
            if (changed := stack.differing(numbers, content, spare[: len(numbers)])).any():
                if not changed.all():
                    numbers, content = numbers[changed], content[changed]
                yield Index.of_blocks(numbers, writer.append_blocks(content, nonzero(content)))
                if for_sync:
                    writer.start_writeback()

    with closing(stack), LayerWriter(target, ram.size) as writer:
        index = _save_pages(save, pages)
        if len(index):
            writer.seal(index)
    return len(index) > 0


class FlatLayer:
    """A flat layer that has its written pages. The guest may run again; call `finish` or `discard`."""

    def __init__(self, writer: LayerWriter, size: int, written: Index) -> None:
        self._writer = writer
        self._size = size
        self._written = written

    def finish(self, parent: Sequence[Path]) -> None:
        """Take all other pages from the parent stack and give the layer its name. A failure discards it."""
        with self._writer as writer, closing(_MappedStack(parent, self._size)) as stack:
            own = len(parent)
            stored = lsmt.stack([stack.index, self._written.in_layer(own)]).stored()
            inherited = stored[stored.layer != own].split(_IOVEC_SECTORS_MAX)
            for start, end, source, layer in np.column_stack(msgspec.structs.astuple(inherited)).tolist():
                data = stack.extent(layer, source, end - start)
                writer.write(data.data.cast("B"), FLAT_OFFSET + start * SECTOR_BYTES)
            # Holes are mapped too, so that the layer means the same on top of a stack as when it is mapped alone.
            holes = Index.of_zeros(0, self._size // SECTOR_BYTES)
            writer.seal(lsmt.stack([holes, flat_places(stored)]))

    def discard(self) -> None:
        """Remove the unfinished file. After `finish` this does nothing."""
        self._writer.discard()


def start_flat(ram: Ram, pages: Integers, target: Path, *, for_sync: bool = False) -> FlatLayer:
    """Do the part of making a flat layer that needs the guest stopped: copy `pages`, leaving zeros as holes."""

    def save(pages: Integers) -> Iterator[Index]:
        for numbers, content in read_batches(ram, pages):
            source = np.where(nonzero(content), FLAT_OFFSET // SECTOR_BYTES + numbers * BLOCK_SECTORS, ZEROS)
            index = Index.of_blocks(numbers, source)
            stored = index.stored()
            rows = np.searchsorted(numbers, stored.start // BLOCK_SECTORS) * BLOCK_BYTES
            runs = np.column_stack((rows, (stored.end - stored.start) * SECTOR_BYTES, stored.source * SECTOR_BYTES))
            view = content.data.cast("B")
            for first, size, offset in runs.tolist():
                writer.write(view[first : first + size], offset)
            if for_sync:
                writer.start_writeback()
            yield index

    writer = LayerWriter(target, ram.size, tag=FLAT_TAG, append_at=FLAT_OFFSET + ram.size)
    try:
        return FlatLayer(writer, ram.size, _save_pages(save, pages))
    except BaseException:
        writer.discard()
        raise


def is_flat(layer: Path) -> bool:
    """Whether a VMM can map the file itself. A remote layer never is."""
    return local_tag(layer) == FLAT_TAG


def flat_places(index: Index) -> Index:
    """The same extents, with their data where a flat layer has it."""
    source = np.where(index.source == ZEROS, ZEROS, index.start + FLAT_OFFSET // SECTOR_BYTES)
    return Index.of(index.start, index.end, source)


def write_delta(ram: Ram, layers: Sequence[Path]) -> None:
    """Write what the stacked layers map, zeros included, into a VMM that has never run."""
    with closing(_MappedStack(layers, ram.size)) as stack:
        _write_stack(ram, stack)


def _write_stack(ram: Ram, stack: "_MappedStack") -> None:
    index = stack.index.split(_IOVEC_SECTORS_MAX)
    if stack.remote:
        is_remote = np.isin(index.layer, list(stack.remote)) & (index.source != ZEROS)
        for start, end, source, layer in np.column_stack(msgspec.structs.astuple(index[is_remote])).tolist():
            data = stack.extent(layer, source, end - start)
            vectors = np.array([[data.ctypes.data, data.nbytes], [ram.address + start * SECTOR_BYTES, data.nbytes]])
            _transfer("process_vm_writev", ram, vectors[:1], vectors[1:])
        index = index[~is_remote]
    zeros = np.zeros(_IOVEC_SECTORS_MAX * SECTOR_BYTES, np.uint8)
    bases = np.array([blocks.ctypes.data for blocks in stack.blocks], np.int64)
    sizes = (index.end - index.start) * SECTOR_BYTES
    addresses = np.where(index.source == ZEROS, zeros.ctypes.data, bases[index.layer] + index.source * SECTOR_BYTES)
    local = np.column_stack((addresses, sizes))
    remote = np.column_stack((ram.address + index.start * SECTOR_BYTES, sizes))

    def write(rows: Integers) -> None:
        for first in range(0, len(rows), _IOVECS_MAX):
            batch = rows[first : first + _IOVECS_MAX]
            _transfer("process_vm_writev", ram, local[batch], remote[batch])

    _on_several_cores(write, np.arange(len(index)), sizes.sum() // BLOCK_BYTES)


class _MappedStack:
    """Memory layers, mapped until this is closed. The mapping of a remote one has no data."""

    def __init__(self, paths: Sequence[Path], ram_bytes: int) -> None:
        self.blocks: list[Blocks] = []
        self.remote: dict[int, RemoteData] = {}
        with open_layers(paths) as layers:
            for path, layer in zip(paths, layers, strict=True):
                if layer.virtual_bytes != ram_bytes:
                    raise errors.Damaged(
                        f"layer {path.name} is for {layer.virtual_bytes} bytes of RAM, not {ram_bytes}"
                    )
                index = layer.index
                if ((index.start | index.end | np.maximum(index.source, 0)) % BLOCK_SECTORS).any():
                    raise errors.Damaged(f"layer {path.name} is no memory layer: it maps parts of pages")
                if isinstance(layer, RemoteLayer):
                    self.remote[len(self.blocks)] = layer.data
                mapping = mmap.mmap(layer.fd, 0, prot=mmap.PROT_READ)
                self.blocks.append(np.ndarray((len(mapping) // BLOCK_BYTES, BLOCK_WORDS), np.uint64, mapping))
            self.index = stacked_index(layers)

    def close(self) -> None:
        """An error's traceback can keep this object alive, and with it the space of deleted layers."""
        self.blocks.clear()

    def extent(self, layer: int, source: int, sectors: int) -> Blocks:
        if layer not in self.remote:
            return self.blocks[layer][source // BLOCK_SECTORS :][: sectors // BLOCK_SECTORS]
        data = np.empty((sectors // BLOCK_SECTORS, BLOCK_WORDS), np.uint64)
        self.remote[layer].read_into(data.data.cast("B"), source * SECTOR_BYTES)
        return data

    def differing(self, numbers: Integers, content: Blocks, spare: Blocks) -> NDArray[np.bool_]:
        """Which of these pages differ from the stack's, or could not be compared without fetching."""
        layers, blocks = self._locate(numbers)
        counts = np.bincount(layers + 1)
        commonest = int(counts.argmax()) - 1
        differs = np.ones(len(numbers), np.bool_)
        if commonest != _NO_LAYER and commonest not in self.remote:
            # All rows in one pass. Other layers' are put right below.
            differs = _unequal(content, self._like_rows(commonest, blocks, np.flatnonzero(layers == commonest), spare))
        for layer in (np.flatnonzero(counts) - 1).tolist():
            rows = np.flatnonzero(layers == layer)
            if layer == _NO_LAYER:
                differs[rows] = nonzero(content)[rows] if layer == commonest else nonzero(content[rows])
            elif layer in self.remote:
                for row in rows.tolist():
                    known = self.remote[layer].read_if_cached(spare[0].data.cast("B"), int(blocks[row]) * BLOCK_BYTES)
                    differs[row] = not (known and np.array_equal(spare[0], content[row]))
            elif layer != commonest:
                differs[rows] = _unequal(content[rows], self.blocks[layer][blocks[rows]])
        return differs

    def _like_rows(self, layer: int, blocks: Integers, rows: Integers, spare: Blocks) -> Blocks:
        """As many blocks as `blocks`, of which those in `rows` are right. Neighbours in the file are not copied."""
        shifts, stored = blocks[rows] - rows, self.blocks[layer]
        if (shifts == shifts[0]).all() and 0 <= shifts[0] <= len(stored) - len(blocks):
            return stored[shifts[0] :][: len(blocks)]
        return np.take(stored, blocks, axis=0, out=spare, mode="clip")

    def _locate(self, numbers: Integers) -> tuple[Integers, Integers]:
        """Each page's layer, and its block in that."""
        if not len(index := self.index):
            return np.full(len(numbers), _NO_LAYER), np.zeros_like(numbers)
        sectors = numbers * BLOCK_SECTORS
        extents = index[np.minimum(np.searchsorted(index.end, sectors, side="right"), len(index) - 1)]
        is_stored = (extents.start <= sectors) & (sectors < extents.end) & (extents.source != ZEROS)
        return np.where(is_stored, extents.layer, _NO_LAYER), (
            extents.source + sectors - extents.start
        ) // BLOCK_SECTORS


def _unequal(these: Blocks, those: Blocks) -> NDArray[np.bool_]:
    return nonzero((these != those).view(np.uint64))


def read_batches(ram: Ram, pages: Integers) -> Iterator[tuple[Integers, Blocks]]:
    """Yield page numbers with their content, in a buffer that the next batch reuses."""
    buffer = _batch_buffer(pages)
    for first in range(0, len(pages), len(buffer)):
        numbers = pages[first : first + len(buffer)]
        content = buffer[: len(numbers)]
        runs = np.flatnonzero(np.diff(numbers, prepend=-2, append=-2) != 1)
        remote = np.column_stack((ram.address + numbers[runs[:-1]] * BLOCK_BYTES, np.diff(runs) * BLOCK_BYTES))
        _transfer("process_vm_readv", ram, np.array([[content.ctypes.data, content.nbytes]]), remote)
        yield numbers, content


def _batch_buffer(pages: Integers) -> Blocks:
    return np.empty((min(max(len(pages) // 16, BATCH_PAGES_MIN), BATCH_PAGES_MAX), BLOCK_WORDS), np.uint64)


def _transfer(call: str, ram: Ram, local: Integers, remote: Integers) -> None:
    """Copy between two arrays of (address, size) rows, which have the layout of C's `struct iovec`."""
    word = ctypes.c_ulong
    vectors = (word(local.ctypes.data), word(len(local)), word(remote.ctypes.data), word(len(remote)))
    copied = linux.checked(getattr(linux.libc, call)(ram.pid, *vectors, word(0)), f"{call} on VMM {ram.pid}")
    if copied != local[:, 1].sum():
        raise OSError(errno.EFAULT, f"{call} on VMM {ram.pid}: part of guest RAM cannot be reached")


def _save_pages(save: Callable[[Integers], Iterator[Index]], pages: Integers) -> Index:
    parts = _on_several_cores(lambda part: lsmt.concatenate(list(save(part))), pages, len(pages))
    return lsmt.concatenate(parts).joined()


def _on_several_cores(work: Callable[[Integers], Result], items: Integers, page_count: int) -> list[Result]:
    """Split `items` among as many threads as the job repays. The heavy calls all free the GIL."""
    threads = min(len(os.sched_getaffinity(0)), THREADS_MAX, page_count // THREAD_PAGES_MIN)
    if threads < 2:
        return [work(items)]
    first, *others = np.array_split(items, threads)
    with ThreadPoolExecutor(len(others)) as pool:
        theirs = pool.map(work, others)
        return [work(first), *theirs]
