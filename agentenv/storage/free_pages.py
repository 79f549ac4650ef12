"""Which of a stopped guest's pages its kernel holds free, so that a snapshot need not keep them.

This is how crash dumps are thinned: the kernel describes its own tables in a VMCOREINFO note, and marks the first page
of each free block. The guest pays nothing for it. A guest that lies here harms only its own snapshot.
"""

import re
import struct

import numpy as np

from agentenv.storage.lsmt import BLOCK_BYTES, Integers
from agentenv.storage.memory import Ram, read_batches

PAGES_MIN = 4096  # With fewer written, looking costs more than it can save.

_LOW_PAGES = (3 << 30) // BLOCK_BYTES  # RAM has a gap for devices from here,
_GAP_PAGES = (1 << 30) // BLOCK_BYTES  # and goes on at 4 GiB.
_ORDER_MAX = 10
_CHUNK_PAGES = 1 << _ORDER_MAX  # No free block crosses a multiple of this.
_ENTRY_BYTES = 64  # A `struct page`.
_KERNEL_IMAGE = 0xFFFFFFFF80000000
_PRESENT, _LARGE, _FRAME_MASK = 1, 1 << 7, (1 << 40) - 1


class _Unreadable(Exception):
    pass


def without_free(ram: Ram, written: Integers, note_address: int | None) -> Integers:
    """Those of the ascending `written` that are in use, or all of them if the kernel's tables cannot be read."""
    if note_address is None or len(written) < PAGES_MIN:
        return written
    try:
        kernel = _Kernel(ram, note_address)
        chunks, rows = np.unique(written // _CHUNK_PAGES, return_inverse=True)
        is_free = np.stack([kernel.free_in(chunk * _CHUNK_PAGES) for chunk in chunks.tolist()])
    except _Unreadable:
        return written
    in_use: Integers = written[~is_free[rows, written % _CHUNK_PAGES]]
    return in_use


class _Kernel:
    def __init__(self, ram: Ram, note_address: int) -> None:
        self._ram = ram
        self._tables: dict[int, bytes] = {}
        note = self._read(note_address // BLOCK_BYTES, 1)
        if note[12:23] != b"VMCOREINFO\0":
            raise _Unreadable

        def field(name: str, base: int = 10) -> int:
            digits = "[0-9a-f]{1,16}" if base == 16 else "-?[0-9]{1,19}"
            if not (found := re.search(f"\n{re.escape(name)}=({digits})\n".encode(), note)):
                raise _Unreadable
            return int(found[1], base)

        self._top = (field("SYMBOL(init_top_pgt)", 16) - _KERNEL_IMAGE + field("NUMBER(phys_base)")) // BLOCK_BYTES
        self._levels = 5 if field("NUMBER(pgtable_l5_enabled)") else 4
        self._entries_at = field("SYMBOL(vmemmap)", 16)
        self._free_mark = field("NUMBER(PAGE_BUDDY_MAPCOUNT_VALUE)") & 0xFFFFFFFF
        if (field("SIZE(page)"), field("OFFSET(page.private)"), field("OFFSET(page._mapcount)")) != (64, 40, 48):
            raise _Unreadable

    def free_in(self, first_page: int) -> np.ndarray[tuple[int], np.dtype[np.bool_]]:
        frame = first_page if first_page < _LOW_PAGES else first_page + _GAP_PAGES
        entries = np.frombuffer(self._read_virtual(self._entries_at + frame * _ENTRY_BYTES), np.uint64).reshape(-1, 8)
        heads = np.flatnonzero((entries[:, 6] & 0xFFFFFFFF == self._free_mark) & (entries[:, 5] <= _ORDER_MAX))
        sizes = 1 << entries[heads, 5].astype(np.int64)
        if (heads % sizes).any():
            raise _Unreadable
        edges = np.bincount(heads, minlength=_CHUNK_PAGES + 1) - np.bincount(heads + sizes, minlength=_CHUNK_PAGES + 1)
        return np.cumsum(edges[:-1]) > 0

    def _read_virtual(self, address: int) -> bytes:
        """The entries of one chunk. They lie in a large page, unless the kernel had none to spare."""
        count, frame = _CHUNK_PAGES * _ENTRY_BYTES // BLOCK_BYTES, self._frame_of(address)
        rest = [self._frame_of(address + page * BLOCK_BYTES) for page in range(1, count)]
        if rest == list(range(frame + 1, frame + count)):
            return self._read(frame, count)
        return b"".join(self._read(each, 1) for each in (frame, *rest))

    def _frame_of(self, address: int) -> int:
        frame, page = self._top, address // BLOCK_BYTES
        for level in reversed(range(self._levels)):
            if frame not in self._tables:
                self._tables[frame] = self._read(frame, 1)
            (entry,) = struct.unpack_from("<Q", self._tables[frame], (page >> 9 * level & 511) * 8)
            if not entry & _PRESENT:
                raise _Unreadable
            frame = entry >> 12 & _FRAME_MASK
            if level and entry & _LARGE:
                within = (1 << 9 * level) - 1
                return int(frame & ~within | page & within)
        return frame

    def _read(self, frame: int, count: int) -> bytes:
        page = frame if frame < _LOW_PAGES else frame - _GAP_PAGES
        if _LOW_PAGES <= frame < _LOW_PAGES + _GAP_PAGES or not 0 <= page <= self._ram.size // BLOCK_BYTES - count:
            raise _Unreadable
        return next(read_batches(self._ram, np.arange(page, page + count)))[1].tobytes()
