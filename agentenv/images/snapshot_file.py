"""A snapshot as one file: a tar of `snapshot.json` and then of each layer's blob, in the order that it names them."""

import tarfile
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import NamedTuple

from agentenv.errors import Invalid

MANIFEST = "snapshot.json"
PIECE_BYTES = 1 << 20


class Part(NamedTuple):
    """Of a snapshot in transit. It can be read only until the next one is asked for."""

    name: str  # MANIFEST, or a blob's digest. On the way in, that and the size are only claims.
    size: int
    read: Callable[[], AsyncGenerator[bytes, None]]

    @classmethod
    def of(cls, name: str, content: bytes) -> "Part":
        async def read() -> AsyncGenerator[bytes, None]:
            yield content

        return cls(name, len(content), read)


Parts = AsyncGenerator[Part, None]


async def write(parts: Parts) -> AsyncGenerator[bytes, None]:
    """A failure cuts the file short, which an import notices."""
    async with aclosing(parts):
        async for part in parts:
            member = tarfile.TarInfo(part.name.replace(":", "/"))
            member.size = part.size
            yield member.tobuf(tarfile.GNU_FORMAT)  # Its one block can state any size.
            async with aclosing(part.read()) as pieces:
                async for piece in pieces:
                    yield piece
            yield bytes(-part.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


async def read(content: AsyncIterator[bytes]) -> Parts:
    """Only plain members are read, so nothing in the file decides how much memory that takes."""
    buffer, unread = bytearray(), 0

    async def take(size: int) -> bytes:
        while len(buffer) < size:
            if (piece := await anext(content, None)) is None:
                raise Invalid("the file is cut short")
            buffer.extend(piece)
        taken = bytes(buffer[:size])
        del buffer[:size]
        return taken

    async def pieces() -> AsyncGenerator[bytes, None]:
        nonlocal unread
        while size := min(PIECE_BYTES, unread):
            unread -= size
            yield await take(size)

    while True:
        try:
            member = tarfile.TarInfo.frombuf(await take(tarfile.BLOCKSIZE), "ascii", "replace")
        except (tarfile.HeaderError, ValueError) as error:
            raise Invalid(f"this is no exported snapshot, or it is compressed or lacks a part: {error}") from None
        unread = member.size
        yield Part(member.name.replace("/", ":"), member.size, pieces)
        async for _ in pieces():  # What its reader has left.
            pass
        await take(-member.size % tarfile.BLOCKSIZE)
