"""What has been made from images, each thing once: layers, merged and sizing layers, and booted snapshots."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Literal
from weakref import WeakValueDictionary

import msgspec
import trio
from msgspec.structs import asdict, replace

from agentenv.actors.storage.layer import Layers
from agentenv.actors.storage.leases import Lease
from agentenv.model import Snapshot, Stack
from agentenv.storage.database import Database, Table
from agentenv.tasks import in_thread

USE_RECORDED_SECONDS = 3600  # How stale the time of an entry's last use may be after a restart.
ORIGINS_MAX = 256


class Made(msgspec.Struct, frozen=True):
    layers: Stack  # Only those that it adds.
    origins: tuple[str, ...] = ()  # Where its image layer has been read from.
    snapshot: Snapshot | None = None


class Entry(Made, frozen=True, kw_only=True):
    version: Literal[1] = 1
    size_bytes: int
    used_at: float


class ImageCache:
    """An entry's key starts with the layer that it lies on, so one that outlives that layer is never found again."""

    def __init__(self, database: Database, layers: Layers, capacity_bytes: int) -> None:
        self._table = Table(database, "image_cache", Entry)
        self._layers, self._capacity_bytes = layers, capacity_bytes
        self._used_at = {key: entry.used_at for key, entry in self._table.items()}
        self._turns = WeakValueDictionary[str, trio.Lock]()
        for key, entry in self._table.items():
            layers.leases.hold((self, key), entry.layers)

    @asynccontextmanager
    async def using(self, team: str) -> AsyncIterator["Use"]:
        """What the block finds or adds stays on disk until it ends. Then the cache is trimmed."""
        with ExitStack() as leases:
            use = Use(self, self._layers, leases, team)
            try:
                yield use
            finally:
                with trio.CancelScope(shield=True):
                    await self._note_use(use.keys)
                    await self._trim()

    def turn(self, key: str) -> trio.Lock:
        """Whoever has it may change that entry."""
        return self._turns.setdefault(key, trio.Lock())

    def get(self, key: str) -> Entry | None:
        entry = self._table.get(key)
        return entry if entry and all(path.exists() for path in self._layers.paths(entry.layers)) else None

    async def put(self, key: str, entry: Entry) -> None:
        with trio.CancelScope(shield=True):
            await self._table.put(key, entry)
            self._layers.leases.hold((self, key), entry.layers)
            self._used_at[key] = entry.used_at

    async def _note_use(self, keys: Iterable[str]) -> None:
        now = time.time()
        for depth, key in enumerate(keys):
            if key in self._used_at:
                self._used_at[key] = used_at = now - depth / 1e6  # What lies on top must go first.
                if self._table[key].used_at < now - USE_RECORDED_SECONDS and not (turn := self.turn(key)).locked():
                    async with turn:
                        await self.put(key, replace(self._table[key], used_at=used_at))

    async def _trim(self) -> None:
        async with self.turn(""):
            excess = sum(entry.size_bytes for entry in self._table.all()) - self._capacity_bytes
            for key in sorted(self._used_at, key=self._used_at.__getitem__) if excess > 0 else ():
                if excess > 0 and not (turn := self.turn(key)).locked():
                    async with turn:
                        excess -= self._table[key].size_bytes
                        await self._table.delete(key)
                        del self._used_at[key]
                        self._layers.leases.release((self, key))


class Use:
    """One job's dealings with the cache."""

    def __init__(self, cache: ImageCache, layers: Layers, leases: ExitStack, team: str) -> None:
        self.team = team
        self.keys: list[str] = []
        self._cache, self._layers, self._leases = cache, layers, leases

    def hold(self, stack: Stack) -> None:
        self._leases.enter_context(self._layers.lease(stack))

    async def entry(self, key: str, make: Callable[[Lease], Awaitable[Made]]) -> Entry:
        """It is made if there is none. No team waits for another's making of it, whose source may trickle."""
        if entry := self._find(key):
            return entry
        async with self._cache.turn(f"{key} by {self.team}"):
            if entry := self._find(key):
                return entry
            made = await make(self._leases.enter_context(self._layers.lease()))
            await self._layers.sync(made.layers)
            size = await in_thread(_disk_usage, self._layers.paths(made.layers))
            entry = Entry(**asdict(made), size_bytes=size, used_at=time.time())
            async with self._cache.turn(key):
                if earlier := self._find(key):
                    return earlier
                await self._cache.put(key, entry)
            self.keys.append(key)
            return entry

    async def layer(self, key: str, write: Callable[[Path], Awaitable[None]], *origins: str) -> Entry:
        async def make(lease: Lease) -> Made:
            await write(self._layers.path(layer := lease.new_layer()))
            return Made((layer,), origins)

        return await self.entry(key, make)

    async def note_origin(self, key: str, origin: str) -> None:
        async with self._cache.turn(key):
            if (entry := self._cache.get(key)) and origin not in entry.origins:
                await self._cache.put(key, replace(entry, origins=(*entry.origins, origin)[-ORIGINS_MAX:]))

    def _find(self, key: str) -> Entry | None:
        if entry := self._cache.get(key):
            self.hold(entry.layers)
            self.keys.append(key)
        return entry


def _disk_usage(paths: list[Path]) -> int:
    return sum(path.stat().st_blocks * 512 for path in paths)
