"""The block cache: a file for each chunk of a remote layer, uncompressed. Anyone reads it; only the fetcher writes.

A file appears whole or not at all, and every piece of it ends in a CRC that also covers the file's name and the piece's
place. So whatever happens to the directory, a read gives the right bytes or a miss.
"""

import contextlib
import os
import sys
import threading
from collections import OrderedDict
from pathlib import Path

from isal.isal_zlib import crc32

from agentenv.storage import files
from agentenv.storage.lsmt import BLOCK_BYTES
from agentenv.storage.settings import Sources

VERSION = 1
CHUNK_BYTES = 256 << 10
PIECE_BYTES = 32 << 10
HEADROOM_BYTES = 1 << 30  # Caches shrink rather than take the last of the disk from guests.
HEADROOM_SHARE = 0.05  # The same, on a small disk.
WORKING_BYTES = 256 << 20  # So much may lie within `min_free_mb`: with no cache, each small read would fetch a chunk.

_CRC_BYTES = 4
_STORED_PIECE_BYTES = PIECE_BYTES + _CRC_BYTES


def directory_of(home: Path) -> Path:
    return home / "remote-blocks"


def headroom_bytes(disk: os.statvfs_result) -> int:
    return min(HEADROOM_BYTES, int(disk.f_blocks * disk.f_frsize * HEADROOM_SHARE))


class Chunks:
    """The cached chunks of one blob."""

    def __init__(self, home: Path, key: str) -> None:
        self._prefix = f"{directory_of(home)}/{key}.v{VERSION}."
        self._seed = int(key[:8], 16)

    def path(self, chunk: int) -> str:
        return f"{self._prefix}{chunk}"

    def read_into(self, buffer: memoryview, chunk: int, offset: int) -> bool:
        """Fill `buffer` from `offset` in the chunk, or return False."""
        first, skipped = divmod(offset, PIECE_BYTES)
        pieces = -(-(skipped + len(buffer)) // PIECE_BYTES)
        try:
            fd = os.open(self.path(chunk), os.O_RDONLY)
            try:
                stored = memoryview(os.pread(fd, pieces * _STORED_PIECE_BYTES, first * _STORED_PIECE_BYTES))
            finally:
                os.close(fd)
        except OSError:
            return False
        filled = 0
        for number, start in enumerate(range(0, len(stored), _STORED_PIECE_BYTES), first):
            piece = stored[start : start + _STORED_PIECE_BYTES]
            if self._crc(piece[:-_CRC_BYTES], chunk, number) != piece[-_CRC_BYTES:]:
                return False
            wanted = piece[skipped:-_CRC_BYTES][: len(buffer) - filled]
            buffer[filled : filled + len(wanted)] = wanted
            filled, skipped = filled + len(wanted), 0
        return filled == len(buffer)

    def encode(self, chunk: int, data: bytes) -> bytes:
        parts: list[bytes | memoryview] = []
        for number, start in enumerate(range(0, len(data), PIECE_BYTES)):
            piece = memoryview(data)[start : start + PIECE_BYTES]
            parts += (piece, self._crc(piece, chunk, number))
        return b"".join(parts)

    def _crc(self, piece: memoryview, chunk: int, number: int) -> bytes:
        seed = (self._seed + chunk * (CHUNK_BYTES // PIECE_BYTES) + number) & 0xFFFFFFFF
        return crc32(piece, seed).to_bytes(_CRC_BYTES, "little")


class Cache:
    """Stores chunks, and evicts others to stay within the bound. Every call blocks; threads may call at once.

    The oldest goes first, unless its access time shows a read since it was last passed over. So readers report nothing.
    """

    def __init__(self, home: Path) -> None:
        self.room_bytes = sys.maxsize  # How large its disk lately allowed it to be.
        self._directory = directory_of(home)
        self._lock = threading.Lock()
        found = []
        with contextlib.suppress(OSError), os.scandir(self._directory) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    found.append((entry.stat().st_mtime_ns, entry.path, _allocated(entry.stat().st_size)))
        self._sizes = OrderedDict((path, size) for _, path, size in sorted(found))
        self._bytes = sum(self._sizes.values())

    def store(self, path: str, content: bytes, settings: Sources) -> None:
        """A chunk for which there is no room is dropped."""
        size, scratch = _allocated(len(content)), f"{path}.{threading.get_ident()}.tmp"
        if not self._reserve(size, settings):
            return
        try:  # Outside the lock, or a read that a guest waits for would queue behind every prefetch.
            with open(scratch, "wb", buffering=0) as file:
                files.write_all(file.fileno(), content, 0)
            os.rename(scratch, path)
        except OSError:
            self.room_bytes = 0
            with self._lock:
                self._bytes -= size
                self._remove(scratch)
            return
        with self._lock:
            self._bytes -= self._sizes.pop(path, 0)
            self._sizes[path] = size

    def _reserve(self, size: int, settings: Sources) -> bool:
        """Whether that much now counts as taken."""
        with contextlib.suppress(OSError):
            self._directory.mkdir(0o700, exist_ok=True)
        with self._lock:
            if not self._measure_room(settings.free_bytes_min):
                self.room_bytes = 0
                return False
            self._shrink(room := min(settings.cache_bytes_max, self.room_bytes) - size)
            if fits := self._bytes <= room:
                self._bytes += size
        return fits

    def shrink(self, settings: Sources) -> None:
        with self._lock:
            if self._measure_room(settings.free_bytes_min):
                self._shrink(min(settings.cache_bytes_max, self.room_bytes))

    def _measure_room(self, free_bytes_min: int) -> bool:
        try:
            disk = os.statvfs(self._directory)
        except OSError:
            return False
        usable = max(0, self._bytes + disk.f_bavail * disk.f_frsize - headroom_bytes(disk))
        self.room_bytes = max(usable - free_bytes_min, min(usable, WORKING_BYTES))
        return True

    def _shrink(self, bytes_max: int) -> None:
        reprieves = len(self._sizes)
        while self._sizes and self._bytes > bytes_max:
            oldest = next(iter(self._sizes))
            if reprieves and _take_mark_of_use(oldest):
                self._sizes.move_to_end(oldest)
                reprieves -= 1
            else:
                self._remove(oldest)

    def _remove(self, path: str) -> None:
        self._bytes -= self._sizes.pop(path, 0)
        with contextlib.suppress(OSError):
            os.unlink(path)


def _take_mark_of_use(path: str) -> bool:
    try:
        status = os.stat(path)
        if was_read := status.st_atime_ns > status.st_mtime_ns:
            os.utime(path)  # With equal times, `relatime` notes the next read.
    except OSError:
        return False
    return was_read


def _allocated(size: int) -> int:
    return size + -size % BLOCK_BYTES
