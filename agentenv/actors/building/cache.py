"""The actor that owns the snapshots of finished steps. They stay on this node, and the least lately used go first."""

import time
from collections import Counter
from typing import Literal, assert_never

import trio
from msgspec import Struct
from msgspec.structs import replace

from agentenv.actors.storage.layer import Layers
from agentenv.images.build_settings import BuildConfig
from agentenv.model import LayerId, Snapshot
from agentenv.storage.database import Database, Table
from agentenv.supervisor import Mailbox, Message
from agentenv.tasks import in_thread

ENTRIES_MAX = 10_000
EXPIRY_CHECK_SECONDS = 600
USE_SECONDS = 600  # A use this soon after the last is not worth a write.


class _Entry(Struct, frozen=True):
    snapshot: Snapshot
    sizes: dict[LayerId, int]
    used_at: float
    version: Literal[1] = 1


class Keep(Message["CacheMessage", None], frozen=True):
    """The asker holds a lease on the snapshot."""

    key: str
    snapshot: Snapshot


class Used(Message["CacheMessage", None], frozen=True):
    key: str


CacheMessage = Keep | Used


class BuildCache:
    """Anyone may read; only the actor writes."""

    def __init__(self, database: Database, layers: Layers, config: BuildConfig) -> None:
        self._entries = Table(database, "build_cache", _Entry)
        self._layers, self._config = layers, config
        for key, entry in self._entries.items():  # Before the sweeper first runs.
            self._hold(key, entry.snapshot.layers)

    def get(self, key: str) -> Snapshot | None:
        return self._entries[key].snapshot if key in self._entries else None

    async def run(self, mailbox: Mailbox[CacheMessage]) -> None:
        while True:
            await self._trim()
            deadline = trio.current_time() + min(EXPIRY_CHECK_SECONDS, self._config.cache_secs)
            while await mailbox.answer_next(self._handle, until=deadline):
                pass

    async def _handle(self, message: CacheMessage) -> None:
        match message:
            case Keep(key, snapshot):
                with self._layers.lease(snapshot.layers):
                    await self._layers.sync(snapshot.layers)
                    await self._entries.put(key, _Entry(snapshot, await in_thread(self._sizes, snapshot), time.time()))
                    self._hold(key, snapshot.layers)
                await self._trim()
            case Used(key):
                if (entry := self._entries.get(key)) and entry.used_at < time.time() - USE_SECONDS:
                    await self._entries.put(key, replace(entry, used_at=time.time()))
            case _:
                assert_never(message)

    async def _trim(self) -> None:
        sizes = {layer: size for entry in self._entries.values() for layer, size in entry.sizes.items()}
        users = Counter(layer for entry in self._entries.values() for layer in entry.sizes)
        excess_bytes = sum(sizes.values()) - (self._config.cache_mib_max << 20)
        for key, entry in sorted(self._entries.items(), key=lambda item: item[1].used_at):
            expired = entry.used_at < time.time() - self._config.cache_secs
            if not (expired or excess_bytes > 0 or len(self._entries) > ENTRIES_MAX):
                break
            await self._entries.delete(key)
            self._hold(key, ())
            users.subtract(entry.sizes.keys())
            excess_bytes -= sum(size for layer, size in entry.sizes.items() if not users[layer])

    def _sizes(self, snapshot: Snapshot) -> dict[LayerId, int]:
        return {layer: self._layers.path(layer).stat().st_blocks * 512 for layer in snapshot.layers}

    def _hold(self, key: str, layers: tuple[LayerId, ...]) -> None:
        self._layers.leases.hold(("build-cache", key), layers)
