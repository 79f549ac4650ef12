"""A remote layer's file: an LSMT file whose header is replaced by the blob's address, and whose data is a hole.

With the index at hand, opening, measuring and stacking it need no network.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from agentenv import errors
from agentenv.storage import fetching
from agentenv.storage.cache import CHUNK_BYTES, Chunks
from agentenv.storage.fetching import Blob
from agentenv.storage.lsmt import HEADER_BYTES

MAGIC = b"agentenv remote layer "
VERSION = b"1"

# Fills a buffer from an offset in a chunk that the cache lacks, now or later.
OnMiss = Callable[["RemoteData", memoryview, int, int], None]


def encode(blob: Blob) -> bytes:
    block = MAGIC + VERSION + b"\n" + msgspec.json.encode(blob) + b"\n"
    if len(block) > HEADER_BYTES:
        raise errors.Invalid(f"the address of blob {blob.digest} is longer than {HEADER_BYTES} bytes")
    return block.ljust(HEADER_BYTES, b"\0")


def decode(block: bytes) -> Blob | None:
    """None if a file that starts so is no descriptor."""
    if not block.startswith(MAGIC):
        return None
    version, _, address = block.removeprefix(MAGIC).partition(b"\n")
    if version != VERSION:
        raise errors.Damaged(f"its descriptor has version {version[:20]!r}, and only {VERSION!r} is known")
    try:
        return msgspec.json.decode(address.rstrip(b"\0"), type=Blob)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise errors.Damaged(f"its descriptor cannot be read: {error}") from None


def home_of(layer: Path) -> Path:
    return layer.absolute().parent.parent


class RemoteData:
    """The bytes of the LSMT file in a blob, by way of the cache. Without `on_miss`, a read waits for the fetcher."""

    def __init__(self, home: Path, blob: Blob, on_miss: OnMiss | None = None) -> None:
        self.home, self.blob = home, blob
        self._chunks = Chunks(home, blob.cache_key())
        self._on_miss = on_miss or RemoteData._wait_for
        self._last = (-1, b"")  # Spares the source when the cache has no room.

    def read_into(self, buffer: memoryview, offset: int) -> None:
        for part, chunk, start in _by_chunk(buffer, offset):
            if not self._chunks.read_into(part, chunk, start):
                self._on_miss(self, part, chunk, start)

    def read_if_cached(self, buffer: memoryview, offset: int) -> bool:
        return all(self._chunks.read_into(*each) for each in _by_chunk(buffer, offset))

    def _wait_for(self, part: memoryview, chunk: int, start: int) -> None:
        last, data = self._last
        if last != chunk:
            data = fetching.ask(self.home, fetching.Load(self.blob, chunk))
            self._last = chunk, data
        fill(part, data, start)


def fill(part: memoryview, chunk: bytes, start: int) -> None:
    if start + len(part) > len(chunk):
        raise errors.Damaged("a remote layer ends where data should be")
    part[:] = memoryview(chunk)[start : start + len(part)]


def _by_chunk(buffer: memoryview, offset: int) -> Iterator[tuple[memoryview, int, int]]:
    chunk, start = divmod(offset, CHUNK_BYTES)
    while buffer:
        yield buffer[: CHUNK_BYTES - start], chunk, start
        buffer, chunk, start = buffer[CHUNK_BYTES - start :], chunk + 1, 0
