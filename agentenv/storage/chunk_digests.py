"""The SHA-256 of each chunk of a blob's content. A blob's own digest says nothing of a part; these do.

The format is a header and then the digests, all of one size, so that any of them can be read alone.
"""

import functools
import hashlib
from collections.abc import Iterable, Iterator

from agentenv.errors import Damaged
from agentenv.storage.cache import CHUNK_BYTES
from agentenv.storage.zfile import ReadRange

ENTRY_BYTES = 32
PAGE_ENTRIES = 2048  # Read together. They cover 512 MiB.
PAGES_KEPT = 8
HEADER = f"agentenv chunks 1 {CHUNK_BYTES}\n".encode().ljust(ENTRY_BYTES, b"\0")


class ChunkDigests:
    def __init__(self) -> None:
        self._finished = bytearray(HEADER)
        self._digest, self._filled = hashlib.sha256(), 0

    def noting(self, pieces: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
        """Passes the content on."""
        for piece in pieces:
            rest = memoryview(piece)
            while rest:
                part, rest = rest[: CHUNK_BYTES - self._filled], rest[CHUNK_BYTES - self._filled :]
                self._digest.update(part)
                self._filled += len(part)
                if self._filled == CHUNK_BYTES:
                    self._finished += self._digest.digest()
                    self._digest, self._filled = hashlib.sha256(), 0
            yield piece

    def encode(self) -> bytes:
        return bytes(self._finished) + (self._digest.digest() if self._filled else b"")


class Checker:
    """Reads the digests from the repository as it needs them. Every call blocks."""

    def __init__(self, read: ReadRange, chunks: int) -> None:
        def page(number: int) -> bytes:
            first = number * PAGE_ENTRIES
            return read(first * ENTRY_BYTES, min(PAGE_ENTRIES, 1 + chunks - first) * ENTRY_BYTES)

        self._page = functools.lru_cache(PAGES_KEPT)(page)
        if not self._page(0).startswith(HEADER):
            raise Damaged("its chunks' digests are from a newer release")

    def matches(self, first_chunk: int, data: bytes) -> bool:
        for chunk, start in enumerate(range(0, len(data), CHUNK_BYTES), first_chunk):
            page, entry = divmod(1 + chunk, PAGE_ENTRIES)
            expected = self._page(page)[entry * ENTRY_BYTES : (entry + 1) * ENTRY_BYTES]
            if hashlib.sha256(memoryview(data)[start : start + CHUNK_BYTES]).digest() != expected:
                return False
        return True
