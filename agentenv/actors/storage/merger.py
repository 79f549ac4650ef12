"""Merges the top layers of sandboxes' stacks while they run. A later capture puts the result in their place.

A merge is only an offer: no record names its layer until a capture has taken it up, so a crash loses just the work.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import structlog
import trio
from msgspec.structs import replace

from agentenv.actors.repository.catalog import Catalog
from agentenv.actors.storage.device import Bind, DeviceMessage
from agentenv.actors.storage.layer import Layers
from agentenv.actors.storage.leases import Lease
from agentenv.errors import AgentEnvError, Busy, NoSpace
from agentenv.model import LayerId, Snapshot, Stack
from agentenv.storage import merging
from agentenv.storage.database import free_bytes
from agentenv.storage.layers import LayerWriter, merge
from agentenv.supervisor import Address, Mailbox, Message, Supervisor
from agentenv.tasks import in_thread

DISK_DEPTH = 24
MEMORY_DEPTH = 12
DEPTH_WITHOUT_ROOM = 128  # Half of what a device can have.
SMALL_BYTES_MAX = 64 << 20  # Such merges do not queue behind larger ones, so stacks stay shallow meanwhile.
MERGES_AT_ONCE = 2  # Of the small, and of the large.
FREE_SHARE_MAX = 0.25  # Of the host's disk, for one merge. Guests' writes need the rest.
UNSYNCED_BYTES_MAX = 32 << 20  # A pause's own sync may have to wait for these.

log = structlog.get_logger()


class Merge(Message["Merge", None], frozen=True):
    """Merge the top of this stack, if that is due."""

    stack: Stack
    depth: int


class Merger:
    def __init__(self, supervisor: Supervisor, layers: Layers, catalog: Catalog) -> None:
        self._layers, self._catalog = layers, catalog
        # Both go by the layers that are merged, so a fork finds what was begun for its parent.
        self._under_way: dict[Stack, trio.CancelScope] = {}
        self._ready: dict[Stack, LayerId] = {}
        self._small_turns, self._large_turns = (trio.CapacityLimiter(MERGES_AT_ONCE) for _ in range(2))
        self._address = supervisor.child("merger", self._run)

    def look_ahead(self, snapshot: Snapshot) -> None:
        """A sandbox runs on from this snapshot, so its next capture will build on these stacks."""
        for stack, depth in ((snapshot.memory, MEMORY_DEPTH), *((disk, DISK_DEPTH) for disk in snapshot.disks)):
            if len(stack) > 2:
                with suppress(Busy):  # The next capture asks again.
                    self._address.tell(Merge(stack, depth))

    async def take_up(self, snapshot: Snapshot, disks: list[Address[DeviceMessage]], lease: Lease) -> Snapshot:
        """Put merged layers into a snapshot that was just captured, and into the devices that it was sealed from."""
        root, *others = stacks = [await self._shortened(stack, DISK_DEPTH, lease) for stack in snapshot.disks]
        for disk, sealed, stack in zip(disks, snapshot.disks, stacks, strict=True):
            if stack != sealed:
                await disk.ask(Bind(stack))
        drives = tuple(replace(drive, stack=stack) for drive, stack in zip(snapshot.drives, others, strict=True))
        memory = await self._shortened(snapshot.memory, MEMORY_DEPTH, lease)
        return replace(snapshot, disk=root, drives=drives, memory=memory)

    def retire_all_but(self, wanted: set[LayerId]) -> None:
        """Give up the merges whose layers no sandbox has any more."""
        for run, scope in self._under_way.items():
            if not wanted.issuperset(run):
                scope.cancel()
        for run in [run for run in self._ready if not wanted.issuperset(run)]:
            del self._ready[run]
            self._layers.leases.release((self, run))

    async def _shortened(self, stack: Stack, depth: int, lease: Lease) -> Stack:
        """An equal stack, with the merges that are ready. Only one that is still far too deep is merged now."""
        for run, merged in self._ready.items():
            if (start := _start_of(run, stack)) is not None:
                stack = (*stack[:start], lease.add(merged), *stack[start + len(run) :])
        if len(stack) <= merging.depth_max(depth):
            return stack
        weights = await in_thread(merging.weigh, self._layers.paths(stack))
        kept = self._layers_to_keep(stack, depth, weights)
        if len(stack) <= DEPTH_WITHOUT_ROOM and not self._is_modest(_live_bytes(weights[kept:])):
            return stack  # A deep stack is better than a pause that fills the disk and fails.
        log.warning("merging has fallen behind, so a capture waits for it", layers=len(stack))
        merged = lease.new_layer()
        await in_thread(merge, self._layers.paths(stack[kept:]), self._layers.path(merged))
        return (*stack[:kept], merged)

    async def _run(self, mailbox: Mailbox[Merge]) -> None:
        await mailbox.answer_concurrently(self._handle)

    async def _handle(self, message: Merge) -> None:
        stack = message.stack
        try:
            with self._layers.lease(stack) as lease:
                async with self._small_turns:
                    weights = await in_thread(merging.weigh, self._layers.paths(stack))
                kept = self._layers_to_keep(stack, message.depth, weights)
                if run := stack[kept:]:
                    lease.hold(run)
                    await self._merge(run, lease.new_layer(), _live_bytes(weights[kept:]))
        except AgentEnvError as error:
            log.warning("cannot merge layers", error=str(error))

    def _layers_to_keep(self, stack: Stack, depth: int, weights: list[merging.Weight]) -> int:
        starts = ((_start_of(run, stack), run) for run in (*self._under_way, *self._ready))
        taken = max((start + len(run) for start, run in starts if start is not None), default=1)
        if merging.layers_to_keep(weights, depth, taken) == len(stack):
            return len(stack)
        # Only now, since there can be many. A layer that a template keeps is not freed by a merge.
        named = self._catalog.named_layers()
        weights = [replace(w, dead_bytes=0) if layer in named else w for layer, w in zip(stack, weights, strict=True)]
        return merging.layers_to_keep(weights, depth, taken)

    async def _merge(self, run: Stack, merged: LayerId, size_bytes: int) -> None:
        def after_each_piece(writer: LayerWriter) -> None:
            _give_way(writer)
            if layers.room.is_used_up():  # Guests have written meanwhile.
                raise _no_room(size_bytes)

        layers = self._layers
        if run in self._under_way or run in self._ready:
            return
        with self._announcing(run):
            async with self._small_turns if size_bytes <= SMALL_BYTES_MAX else self._large_turns:
                with layers.room.claim(size_bytes) as fits:
                    if not (fits and self._is_modest(size_bytes)):
                        raise _no_room(size_bytes)
                    await in_thread(merge, layers.paths(run), layers.path(merged), after_each_piece)
            await layers.sync((merged,))  # Or the pause that takes it up would have to.
            layers.leases.hold((self, run), [merged])
            self._ready[run] = merged

    def _is_modest(self, size_bytes: int) -> bool:
        return size_bytes <= free_bytes(self._layers.directory) * FREE_SHARE_MAX

    @contextmanager
    def _announcing(self, run: Stack) -> Iterator[None]:
        with trio.CancelScope() as self._under_way[run]:
            try:
                yield
            finally:
                del self._under_way[run]


def _start_of(run: Stack, stack: Stack) -> int | None:
    """Where the stack has exactly these layers, one on the other."""
    start = stack.index(run[0]) if run[0] in stack else None
    return start if start is not None and stack[start : start + len(run)] == run else None


def _live_bytes(weights: list[merging.Weight]) -> int:
    return sum(each.live_bytes for each in weights)


def _no_room(size_bytes: int) -> NoSpace:
    return NoSpace(f"the server's disk is too full for a merge of {size_bytes >> 20} MiB (see snapshot.min_free_mb)")


def _give_way(writer: LayerWriter) -> None:
    trio.from_thread.check_cancelled()
    writer.sync_beyond(UNSYNCED_BYTES_MAX)
