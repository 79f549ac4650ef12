"""The blob of a layer or a device state, on its way out of the node. Every call blocks."""

import hashlib
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path

import msgspec

from agentenv import full_disk
from agentenv.errors import Damaged
from agentenv.storage import layers, remote, zfile
from agentenv.storage.chunk_digests import ChunkDigests

PIECE_BYTES = 1 << 20


class Packed(msgspec.Struct, frozen=True):
    source: Path
    is_layer: bool  # A device state is its own blob.
    copy: Path | None  # The blob as a file, if it is one.
    digest: str
    size: int
    chunk_digests: bytes

    @property
    def name(self) -> str:
        return self.digest.removeprefix("sha256:")

    def pieces(self) -> Generator[bytes, None, None]:
        """With no copy it is compressed again, which needs no space."""
        if self.copy:
            yield from _file(self.copy)
            return
        digest = hashlib.sha256()
        with closing(remote.content_of(self.source)) as content:
            for piece in _joined(zfile.encode(content)):
                digest.update(piece)
                yield piece
        if f"sha256:{digest.hexdigest()}" != self.digest:
            raise Damaged(f"layer {self.source.name} changed while it was read")


def pack(source: Path, copy: Path | None = None) -> Packed:
    """A layer's blob is left at `copy`, if that is given. It is not synced."""
    chunks, digest, size, is_layer = ChunkDigests(), hashlib.sha256(), 0, _is_layer(source)
    with (
        full_disk.reporting(f"the blob of layer {source.name}"),
        closing(_content(source)) as content,
        open(copy if copy and is_layer else os.devnull, "wb") as output,
    ):
        for piece in zfile.encode(chunks.noting(content)) if is_layer else chunks.noting(content):
            digest.update(piece)
            size += output.write(piece)
    return Packed(source, is_layer, copy if is_layer else source, f"sha256:{digest.hexdigest()}", size, chunks.encode())


def content_digest(source: Path) -> str:
    """Equal for layers that map the same, however their files are laid out. Nothing is compressed."""
    digest = hashlib.sha256()
    for piece in _content(source):
        digest.update(piece)
    return f"sha256:{digest.hexdigest()}"


def _is_layer(source: Path) -> bool:
    try:
        layers.read_trailer(source)
    except Damaged:
        return False
    return True


def _content(source: Path) -> Generator[bytes | memoryview, None, None]:
    return remote.content_of(source) if _is_layer(source) else _file(source)


def _file(path: Path) -> Generator[bytes, None, None]:
    with path.open("rb") as file:
        while piece := file.read(PIECE_BYTES):
            yield piece


def _joined(pieces: Iterable[bytes]) -> Iterator[bytes]:
    buffer = bytearray()
    for piece in pieces:
        buffer += piece
        if len(buffer) >= PIECE_BYTES:
            yield bytes(buffer)
            buffer.clear()
    if buffer:
        yield bytes(buffer)
