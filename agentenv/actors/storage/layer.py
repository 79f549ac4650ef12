"""An actor for each layer in use. It fetches and publishes its file once, however many ask."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import assert_never
from weakref import WeakValueDictionary

import trio

from agentenv import files, metrics
from agentenv.actors.repository.holdings import Holdings
from agentenv.actors.storage.leases import Lease, Leases
from agentenv.actors.storage.packer import Packer
from agentenv.actors.storage.room import Room
from agentenv.model import LayerId, Stack
from agentenv.storage import kits
from agentenv.storage.repository import Repository
from agentenv.supervisor import Mailbox, Message, Supervisor
from agentenv.tasks import gather, in_thread

PACKS_AT_ONCE = 2
TRANSFERS_AT_ONCE = 8  # Each way. In an outage more would take up the threads that creates and pauses need.


class Fetch(Message["LayerMessage", None], frozen=True):
    """Have the file on this node."""


class Publish(Message["LayerMessage", None], frozen=True):
    pass


LayerMessage = Fetch | Publish


class Layers:
    """The node's layer files. Callers hold a lease on those they name."""

    holdings: Holdings  # The node sets it, since that in turn needs to know what is leased here.

    def __init__(
        self,
        supervisor: Supervisor,
        home: Path,
        repository: Repository,
        on_free: Callable[[], None],
        min_free_mb: int = 0,
    ) -> None:
        self.directory = home / "layers"
        self.directory.mkdir(exist_ok=True)
        self.leases: Leases[LayerMessage] = Leases(supervisor, "layer", self._own)
        self.room = Room(home, min_free_mb << 20)
        self.packer = Packer(home, self.room)
        self.used_at: dict[LayerId, float] = {}  # For the evictor, which prunes it.
        self._repository = repository
        self._on_free = on_free
        self._synced: set[LayerId] = set()  # Of those in use, so that a pause need not sync each of its ancestors.
        self._syncing = WeakValueDictionary[LayerId, trio.Lock]()
        self._packing = trio.CapacityLimiter(PACKS_AT_ONCE)
        self._fetching, self._publishing = (trio.CapacityLimiter(TRANSFERS_AT_ONCE) for _ in range(2))
        self._fetching_kit = trio.Lock()

    def path(self, layer: LayerId) -> Path:
        return self.directory / layer

    def paths(self, stack: Iterable[LayerId]) -> list[Path]:
        return [self.path(layer) for layer in stack]

    @contextmanager
    def lease(self, stack: Stack = ()) -> Iterator[Lease]:
        lease = Lease(self.leases)
        try:
            lease.hold(stack)
            yield lease
        finally:
            lease.end()

    async def fetch_kit(self, kit: str) -> None:
        self.holdings.kits.add(kit)
        if not (self._repository.kits / kit).is_dir():
            async with self._fetching_kit:
                await in_thread(kits.get, self._repository, kit)

    async def fetch(self, stack: Stack) -> None:
        if self._repository.shared:
            self.used_at.update(dict.fromkeys(stack, time.time()))
        missing = [layer for layer in stack if not self.path(layer).exists()]
        metrics.LAYER_LOOKUPS.labels("hit").inc(len(stack) - len(missing))
        metrics.LAYER_LOOKUPS.labels("miss").inc(len(missing))
        await gather(*(partial(self._ask, layer, Fetch()) for layer in missing))

    async def sync(self, stack: Stack) -> None:
        """Side by side, so that the file system can commit them all at once."""
        syncs = (partial(self._sync, layer) for layer in stack if layer not in self._synced)
        await gather(*syncs, partial(in_thread, files.sync, self.directory))

    async def publish(self, stack: Stack) -> None:
        await gather(*(partial(self._ask, layer, Publish()) for layer in stack))

    async def _sync(self, layer: LayerId) -> None:
        """Not by way of its actor, where a pause would wait behind an upload, and so for the repository."""
        async with self._syncing.setdefault(layer, trio.Lock()):
            if layer not in self._synced:
                await in_thread(files.sync, self.path(layer))
                self._synced.add(layer)

    async def _ask(self, layer: LayerId, message: LayerMessage) -> None:
        await self.leases.owner(layer).ask(message, seconds=math.inf)  # The store's client has its own limits.

    async def _own(self, layer: LayerId, mailbox: Mailbox[LayerMessage]) -> None:
        path = self.path(layer)
        done: set[LayerMessage] = set()

        async def handle(message: LayerMessage) -> None:
            if message in done and path.exists():
                return
            match message:
                case Fetch():
                    async with self._fetching, self.holdings.pinned([layer]):
                        await in_thread(self._repository.get_layer, path)
                case Publish():
                    async with self._publishing, self.holdings.pinned([layer]):
                        if not await in_thread(self._repository.has_layer, layer):
                            await self._sync(layer)  # Or after a power loss a torn copy would hide the repository's.
                            await self._put(layer)
                case _:
                    assert_never(message)
            done.add(message)

        try:
            await self.leases.serve_while_held(layer, mailbox, handle)
        finally:
            self._synced.discard(layer)
        self._on_free()

    async def _put(self, layer: LayerId) -> None:
        repository, path = self._repository, self.path(layer)
        if await in_thread(repository.link_layer, path) or await in_thread(repository.refer_to_registry, path):
            return
        async with self._packing, self.packer.packed(path) as packed, self.holdings.pinned([packed.name]):
            await in_thread(repository.put_packed, layer, packed)
