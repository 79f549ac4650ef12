"""Streams that may be compressed. As in Docker, their first bytes say how."""

import io
import re
from collections.abc import AsyncIterator, Callable, Iterator

import trio
import zstandard
from isal import igzip, isal_zlib

from agentenv.errors import Invalid, TooLarge, Unavailable
from agentenv.tasks import within

CHUNK_BYTES = 1 << 20
CHUNK_SECONDS_MAX = 180  # So that a trickle cannot keep others waiting for ever.


class _Chunks(io.RawIOBase):
    def __init__(self, take: Callable[[], bytes]) -> None:
        self._take = take
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        self._rest = self._rest or memoryview(self._take())
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def taker(chunks: AsyncIterator[bytes]) -> Callable[[], bytes]:
    """For a thread: the next large piece of the stream, or nothing at its end."""

    async def take() -> bytes:
        taken = bytearray()
        with within(CHUNK_SECONDS_MAX, lambda: Unavailable(f"less than 1 MiB arrived in {CHUNK_SECONDS_MAX} s")):
            while len(taken) < CHUNK_BYTES and (chunk := await anext(chunks, None)) is not None:
                taken += chunk
        return bytes(taken)

    return lambda: trio.from_thread.run(take)


def as_file(take: Callable[[], bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Chunks(take), CHUNK_BYTES)


def decompressed(take: Callable[[], bytes], bytes_max: int, what: str) -> Iterator[bytes]:
    """`take` gives large chunks, and then empty ones. Blocks."""
    stream = as_file(take)
    read: Callable[[int], bytes] = stream.read
    if re.match(rb"\xfd7zXZ\0|BZh\d1AY&SY", start := stream.peek(10)):
        raise Invalid(f"{what} is compressed with xz or bzip2; use gzip or zstd")
    magic = start[:4]
    if magic.startswith(b"\x1f\x8b"):
        read = igzip.GzipFile(fileobj=stream).read  # type: ignore[no-untyped-call]
    elif magic == b"\x28\xb5\x2f\xfd" or magic[1:] == b"\x2a\x4d\x18":  # A frame, or a skippable one.
        read = zstandard.ZstdDecompressor().stream_reader(stream, read_across_frames=True).read
    try:
        while chunk := read(CHUNK_BYTES):
            if (bytes_max := bytes_max - len(chunk)) < 0:
                raise TooLarge(f"unpacked, {what} is over this server's limit, [image] max_size_gb")
            yield chunk
    except (EOFError, igzip.BadGzipFile, isal_zlib.error, zstandard.ZstdError) as error:  # type: ignore[misc]
        raise Invalid(f"{what} cannot be decompressed: {error}") from None
