"""Blobs on their way in or out of the node, which wait in the home's `scratch` directory."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from agentenv import files
from agentenv.actors.storage.room import Room
from agentenv.model import new_id
from agentenv.storage.packing import Packed, pack
from agentenv.tasks import in_thread


class Packer:
    def __init__(self, home: Path, room: Room) -> None:
        self._directory, self._room = home / "scratch", room
        self._directory.mkdir(exist_ok=True)
        for leftover in self._directory.iterdir():
            files.remove(leftover)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A path for a blob, which goes with the block."""
        try:
            yield (path := self._directory / new_id())
        finally:
            path.unlink(missing_ok=True)

    @asynccontextmanager
    async def packed(self, layer: Path) -> AsyncIterator[Packed]:
        """Its blob. On a nearly full disk no copy is made, rather than refuse: an upload is how space is freed."""
        size_bytes = (await in_thread(layer.stat)).st_size  # The blob is hardly ever larger.
        with self.scratch() as copy:
            with self._room.claim(size_bytes) as fits:
                packed = await in_thread(pack, layer, copy if fits else None)
            yield packed
