"""A writable layer: a data file that only grows, and a log with a record for each write or discard.

Data is written before its record, and both before the caller is answered, so the death of this process loses nothing
that was acknowledged. Neither file is synced.
"""

import contextlib
import errno
import os
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from agentenv.storage import files, lsmt
from agentenv.storage.dead_space import DeadSpace
from agentenv.storage.files import Later
from agentenv.storage.layers import LAYER_MODE, Layer
from agentenv.storage.lsmt import BLOCK_BYTES, HEADER_BYTES, RECORD_BYTES, SECTOR_BYTES, ZEROS, Index

EXTENTS_MAX = 700_000  # Split into records, even the largest device's stay under overlaybd's million.
LOG_SPARE_BYTES = 1 << 20  # A log is rewritten at twice its live size plus this, which bounds the time to replay it.

_DATA_FLAGS = lsmt.IS_HEADER | lsmt.IS_DATA


class LimitReached(OSError):
    """The layer is full, however much room the host has."""

    def __init__(self, limit: str) -> None:
        super().__init__(errno.ENOSPC, f"the writable layer has reached its limit of {limit}")


def log_path(data: Path) -> Path:
    return data.with_suffix(".log")


class Upper:
    """`start`, `end` and `source` are its live extents, as in an `Index`."""

    def __init__(self, path: Path, size_bytes: int, bytes_max: int | None, later: Later) -> None:
        """Open the layer whose data file is `path`. Its files are made at its first change."""
        self.start, self.end, self.source = array("q"), array("q"), array("q")
        self._path = path
        self._size_bytes = size_bytes
        self._bytes_max = bytes_max
        self._later = later
        self._data = self._log = -1
        self._tail = self._log_tail = self._log_rewritten_bytes = HEADER_BYTES
        self._room = 0  # Bytes that may be written before the files' size is measured again.
        self._dead = DeadSpace(later)
        if log_path(path).exists():
            try:
                self._replay()
            except BaseException:
                self.close()
                raise

    def read_into(self, buffer: memoryview, source: int) -> None:
        files.read_all(self._data, buffer, source * SECTOR_BYTES)

    def write(self, start: int, data: memoryview) -> None:
        size = len(data)
        self._prepare()
        self._reserve(size)
        # Whole blocks are aligned in the file, or a hole punched over them later would free nothing.
        offset = self._tail if size % BLOCK_BYTES else _block_ceiling(self._tail)
        files.write_all(self._data, data, offset)
        if offset > self._tail:
            self._dead.add(self._tail, offset)
        self._tail = offset + size
        sectors, source = size // SECTOR_BYTES, offset // SECTOR_BYTES
        self._commit(lsmt.encode_record(start, sectors, source), start, start + sectors, source)

    def discard(self, start: int, end: int) -> None:
        """Make sectors read as zeros. The size limit does not apply: this is how a guest gets back under it."""
        self._prepare()
        self._commit(lsmt.encode_records(Index.of_zeros(start, end)), start, end, ZEROS)

    def seal(self, target: Path, commit: Callable[[], None]) -> Layer:
        """End the data file with its index, call `commit`, and move the file to `target`.

        Until it is moved it is still a whole writable layer, so a failure changes nothing.
        """
        index, offset = self._index(), _block_ceiling(self._tail)
        ending = lsmt.encode_ending(index, self._size_bytes, offset)
        files.write_all(self._data, ending, offset)
        os.ftruncate(self._data, offset + len(ending))  # A failed write or seal may have left more.
        commit()
        self._path.rename(target)
        layer = Layer(self._data, self._size_bytes, index)
        self._data = -1
        with contextlib.suppress(OSError):  # The seal has happened. A later daemon removes a stray log.
            log_path(self._path).unlink()
        self.close()
        return layer

    def close(self) -> None:
        for fd in (self._data, self._log):
            if fd >= 0:
                self._close(fd)
        self._data = self._log = -1

    def _close(self, fd: int) -> None:
        self._later(partial(os.close, fd))

    def _index(self) -> Index:
        return Index.of(*(np.array(column, np.int64) for column in (self.start, self.end, self.source)))

    def _replay(self) -> None:
        self._data = os.open(self._path, os.O_RDWR)
        self._log = os.open(log_path(self._path), os.O_RDWR)
        data_bytes = os.fstat(self._data).st_size
        log = log_path(self._path).read_bytes()
        lsmt.decode_header(log, lsmt.IS_HEADER)
        self._tail = _block_ceiling(data_bytes)
        self._log_tail = len(log) - len(log) % RECORD_BYTES
        records = lsmt.decode_records(log[HEADER_BYTES : self._log_tail], self._size_bytes, data_bytes)
        for extent in zip(records.start.tolist(), records.end.tolist(), records.source.tolist(), strict=True):
            self._map(*extent)
        # The log does not tell what has been punched, nor all that has not. So everything but the live data is dead.
        self._dead = DeadSpace(self._later)
        live, position = self._index().stored(), HEADER_BYTES
        for source, sectors in sorted(zip(live.source.tolist(), (live.end - live.start).tolist(), strict=True)):
            self._dead.add(position, source * SECTOR_BYTES)
            position = (source + sectors) * SECTOR_BYTES
        self._dead.add(position, self._tail)

    def _prepare(self) -> None:
        """Get ready for one more record."""
        if self._data < 0:
            self._data = os.open(self._path, os.O_RDWR | os.O_CREAT, LAYER_MODE)
        if self._log < 0:
            os.fchmod(self._data, LAYER_MODE)  # Whatever the umask.
            files.write_all(self._data, lsmt.encode_header(lsmt.Header(_DATA_FLAGS, self._size_bytes)), 0)
            self._rewrite_log()
        elif self._log_tail > 2 * max(self._log_rewritten_bytes, len(self.start) * RECORD_BYTES) + LOG_SPARE_BYTES:
            self._rewrite_log()
        if len(self.start) >= EXTENTS_MAX:
            raise LimitReached(f"{EXTENTS_MAX} extents")

    def _rewrite_log(self) -> None:
        """Replace the log with one that has only the live extents."""
        header = lsmt.Header(lsmt.IS_HEADER, self._size_bytes, index_offset=HEADER_BYTES)
        content = lsmt.encode_header(header) + lsmt.encode_records(self._index())
        temporary = self._path.with_suffix(".tmp")
        log = os.open(temporary, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            files.write_all(log, content, 0)
            temporary.rename(log_path(self._path))
            log, self._log = self._log, log
            self._log_tail = self._log_rewritten_bytes = len(content)
        finally:
            if log >= 0:
                self._close(log)

    def _reserve(self, size: int) -> None:
        if self._bytes_max is None:
            return
        cost = size + BLOCK_BYTES  # The most that a write can add, with its alignment and its record.
        may_shrink = True
        while self._room < cost:
            self._room = self._bytes_max - os.fstat(self._data).st_blocks * SECTOR_BYTES - self._log_tail
            if self._room < cost:
                if not may_shrink:
                    raise LimitReached(f"{self._bytes_max} bytes")
                may_shrink = self._dead.reclaim_some_now(self._data)
        self._room -= cost

    def _commit(self, records: bytes, start: int, end: int, source: int) -> None:
        try:
            files.write_all(self._log, records, self._log_tail)
        except OSError:
            os.ftruncate(self._log, self._log_tail)  # A replay must not find a part of what was refused.
            raise
        self._log_tail += len(records)
        self._map(start, end, source)
        self._dead.reclaim_if_worthwhile(self._data)

    def _map(self, start: int, end: int, source: int) -> None:
        """Put an extent in place of whatever it overlaps."""
        starts, ends, sources = self.start, self.end, self.source
        first, stop = bisect_right(ends, start), bisect_left(starts, end)
        for row in range(first, stop):
            if sources[row] != ZEROS:
                shift = sources[row] - starts[row]
                dead_start, dead_end = max(start, starts[row]) + shift, min(end, ends[row]) + shift
                self._dead.add(dead_start * SECTOR_BYTES, dead_end * SECTOR_BYTES)
        if first < stop and ends[stop - 1] > end:  # The last overlapped extent keeps its tail.
            row = stop - 1
            self._insert(stop, end, ends[row], _advance(sources[row], end - starts[row]))
        if first < stop and starts[first] < start:  # The first keeps its head.
            ends[first] = start
            first += 1
        row = first - 1
        if first and ends[row] == start and _advance(sources[row], start - starts[row]) == source:
            ends[row] = end
        elif first < stop:
            starts[first], ends[first], sources[first] = start, end, source
            first += 1
        else:
            self._insert(first, start, end, source)
            return
        del starts[first:stop], ends[first:stop], sources[first:stop]

    def _insert(self, row: int, start: int, end: int, source: int) -> None:
        self.start.insert(row, start)
        self.end.insert(row, end)
        self.source.insert(row, source)


def _advance(source: int, sectors: int) -> int:
    return ZEROS if source == ZEROS else source + sectors


def _block_ceiling(offset: int) -> int:
    return offset + -offset % BLOCK_BYTES
