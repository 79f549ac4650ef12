"""An actor for each layer in use. It fetches, syncs and publishes its file once, however many ask."""

import math
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import assert_never

import trio

from agentenv import files, metrics
from agentenv.actors.repository.holdings import Holdings
from agentenv.actors.storage.leases import Leases
from agentenv.model import LayerId, Stack, new_id
from agentenv.storage import kits, remote
from agentenv.storage.database import free_bytes
from agentenv.storage.packing import Packed, pack
from agentenv.storage.repository import Repository
from agentenv.supervisor import Mailbox, Message, Supervisor
from agentenv.tasks import gather, in_thread

PACKS_AT_ONCE = 2
TRANSFERS_AT_ONCE = 8  # Each way. In an outage more would take up the threads that creates and pauses need.


class Fetch(Message["LayerMessage", None], frozen=True):
    """Have the file on this node."""


class Sync(Message["LayerMessage", None], frozen=True):
    pass


class Publish(Message["LayerMessage", None], frozen=True):
    pass


LayerMessage = Fetch | Sync | Publish


class Lease:
    """Keeps layers from being swept, also ones that are yet to be written. Once ended, it holds nothing more."""

    def __init__(self, leases: Leases[LayerMessage]) -> None:
        self._leases = leases
        self._layers: Stack | None = ()

    def hold(self, stack: Stack) -> None:
        if self._layers is not None:
            self._layers = stack
            self._leases.hold(self, stack)

    def add(self, layer: LayerId) -> LayerId:
        self.hold((*(self._layers or ()), layer))
        return layer

    def new_layer(self) -> LayerId:
        return self.add(new_id())

    def end(self) -> None:
        self.hold(())
        self._layers = None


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
        self._repository = repository
        self._on_free = on_free
        self._used_at: dict[LayerId, float] = {}
        self._synced: set[LayerId] = set()  # Of those in use, so that a pause need not ask each of its ancestors.
        self._scratch = home / "scratch"
        self._scratch.mkdir(exist_ok=True)
        for leftover in self._scratch.iterdir():
            files.remove(leftover)
        self._free_bytes_min, self._promised_bytes = min_free_mb << 20, 0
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

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A path for a blob on its way in or out."""
        try:
            yield (path := self._scratch / new_id())
        finally:
            path.unlink(missing_ok=True)

    @asynccontextmanager
    async def packed(self, layer: LayerId) -> AsyncIterator[Packed]:
        """Its blob. On a nearly full disk no copy is made, rather than refuse: an upload is how space is freed."""
        size = self.path(layer).stat().st_size  # The blob is hardly ever larger.
        has_room = free_bytes(self._scratch) - self._promised_bytes - size >= self._free_bytes_min
        with self.scratch() as copy:
            self._promised_bytes += size * has_room
            try:
                packed = await in_thread(pack, self.path(layer), copy if has_room else None)
            finally:
                self._promised_bytes -= size * has_room
            yield packed

    async def fetch_kit(self, kit: str) -> None:
        self.holdings.kits.add(kit)
        if not (self._repository.kits / kit).is_dir():
            async with self._fetching_kit:
                await in_thread(kits.get, self._repository, kit)

    async def fetch(self, stack: Stack) -> None:
        if self._repository.shared:
            self._used_at.update(dict.fromkeys(stack, time.time()))
        missing = [layer for layer in stack if not self.path(layer).exists()]
        metrics.LAYER_LOOKUPS.labels("hit").inc(len(stack) - len(missing))
        metrics.LAYER_LOOKUPS.labels("miss").inc(len(missing))
        await gather(*(partial(self._ask, layer, Fetch()) for layer in missing))

    async def sync(self, stack: Stack) -> None:
        """Side by side, so that the file system can commit them all at once."""
        syncs = (partial(self._ask, layer, Sync()) for layer in stack if layer not in self._synced)
        await gather(*syncs, partial(in_thread, files.sync, self.directory))

    async def publish(self, stack: Stack) -> None:
        await gather(*(partial(self._ask, layer, Publish()) for layer in stack))

    async def evict(self, bytes_max: int, served: set[LayerId]) -> None:
        """Drop the least lately used layers that are idle and that the repository has, until all fit."""
        found = await in_thread(_own_files, self.directory)
        self._used_at = {layer: at for layer, at in self._used_at.items() if layer in found}
        in_use = self.leases.held() | served
        excess = sum(size for size, _ in found.values()) - bytes_max
        for layer in sorted(found, key=lambda layer: self._used_at.get(layer, found[layer][1])):
            if excess <= 0:
                break
            if layer not in in_use and await in_thread(self._is_spare, layer):
                async with self.holdings.pinned([layer]):
                    # No await between the last look at the leases and the loss of the name.
                    if await in_thread(self._is_spare, layer) and layer not in self.leases.held():
                        with suppress(FileNotFoundError):
                            self.path(layer).rename(self.path(f"{layer}.swept"))
                        excess -= found[layer][0]
                        self._on_free()

    def _is_spare(self, layer: LayerId) -> bool:
        with suppress(FileNotFoundError):
            return not remote.is_remote(self.path(layer)) and self._repository.has_layer(layer)
        return False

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
                case Sync():
                    await in_thread(files.sync, path)
                    self._synced.add(layer)
                case Publish():
                    async with self._publishing, self.holdings.pinned([layer]):
                        if not await in_thread(self._repository.has_layer, layer):
                            await handle(Sync())  # Or after a power loss a torn copy would hide the repository's.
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
        async with self._packing, self.packed(layer) as packed, self.holdings.pinned([packed.name]):
            await in_thread(repository.put_packed, layer, packed)


def _own_files(directory: Path) -> dict[LayerId, tuple[int, float]]:
    """The size and age of each finished layer whose removal would free space."""
    found = {}
    for path in directory.iterdir():
        with suppress(FileNotFoundError):
            if not path.suffix and (stat := path.stat()).st_nlink == 1:
                found[path.name] = stat.st_blocks * 512, stat.st_mtime
    return found
