"""The one way to make a snapshot of a VM."""

import time
import uuid
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from agentenv.actors.storage import device
from agentenv.actors.storage.layer import Layers
from agentenv.actors.storage.leases import Lease
from agentenv.actors.vm import Vm
from agentenv.model import LayerId, Snapshot, Stack
from agentenv.storage import memory
from agentenv.storage.free_pages import without_free
from agentenv.storage.layers import stored_bytes
from agentenv.storage.lsmt import BLOCK_BYTES
from agentenv.tasks import gather, in_thread

PRIVATE_BYTES_MAX = 64 << 20  # Of a snapshot's memory that a clone gets a copy of, instead of sharing it.
PRIVATE_BYTES_MAX_TOGETHER = 512 << 20  # The same for all the children of one fork.


def worth_sharing(size_bytes: int, clones: int) -> bool:
    return size_bytes > PRIVATE_BYTES_MAX or size_bytes * clones > PRIVATE_BYTES_MAX_TOGETHER


async def capture(
    vm: Vm, parent: Snapshot, layers: Layers, lease: Lease, *, keep_memory: bool, clones: int, carry_on: bool
) -> Snapshot:
    """Snapshot a VM that is at rest. Nothing is synced, and `lease` ends up holding the result.

    With `carry_on` the guest runs again as soon as it can. Without, a sync follows, so the disk is set to work at once.
    If this fails, the guest is as it was, but may be stopped.
    With no `clones` it is a checkpoint, which may never be restored, so its layers hold only what has changed.
    """
    with ExitStack() as unfinished:
        saving = _MemorySaver(vm, parent, layers, lease, unfinished, for_sync=not carry_on)
        while_stopped = (partial(saving.copy, clones), saving.save_device_state) if keep_memory else ()
        seal_disks = partial(gather, *(partial(disk.ask, device.Seal()) for disk in vm.disks))
        sealed, *_ = await gather(seal_disks, *while_stopped)
        if carry_on:
            await vm.run()
            vm.wake()
        memory_stack = await saving.finish() if keep_memory else ()
    root, *others = sealed
    snapshot = replace(
        parent,
        id=str(uuid.uuid4()),
        parent=parent.id,
        created_at=time.time(),
        disk=root,
        drives=tuple(replace(drive, stack=stack) for drive, stack in zip(parent.drives, others, strict=True)),
        memory=memory_stack,
        device_state=saving.device_state,
    )
    lease.hold(snapshot.layers)
    return snapshot


class _MemorySaver:
    def __init__(
        self, vm: Vm, parent: Snapshot, layers: Layers, lease: Lease, unfinished: ExitStack, *, for_sync: bool
    ) -> None:
        self.device_state: LayerId | None = None
        self._vm, self._layers, self._lease, self._unfinished = vm, layers, lease, unfinished
        self._parent, self._kernel_note = parent.memory, parent.kernel_note
        self._for_sync = for_sync
        self._layer = lease.new_layer()
        self._flat: memory.FlatLayer | None = None
        self._changed = False
        self._written_bytes = 0

    async def save_device_state(self) -> None:
        with self._vm.patience("the VMM"):
            state = await self._vm.vmm.save()
        self.device_state = self._lease.new_layer()
        await in_thread(self._layers.path(self.device_state).write_bytes, state)

    async def copy(self, clones: int) -> None:
        await in_thread(self._copy, clones)

    async def finish(self) -> Stack:
        if self._flat:
            await in_thread(self._flat.finish, self._layers.paths(self._parent))
            self._vm.flattened_bytes = self._written_bytes
            return (self._layer,)
        return (*self._parent, self._layer) if self._changed else self._parent

    def _copy(self, clones: int) -> None:
        parent, target = self._layers.paths(self._parent), self._layers.path(self._layer)
        with self._vm.vmm.written(self._vm.memory_bytes) as (ram, written):
            pages = without_free(ram, written, self._kernel_note) if self._vm.vmm.takes_layers else written
            self._written_bytes = len(pages) * BLOCK_BYTES
            if not parent or self._flat_repays(parent[0], clones):
                self._flat = memory.start_flat(ram, pages, target, for_sync=self._for_sync)
                self._unfinished.callback(self._flat.discard)
            else:
                self._changed = memory.save_delta(ram, pages, parent, target, for_sync=self._for_sync)

    def _flat_repays(self, base: Path, clones: int) -> bool:
        """A flat layer is the fastest to share, but it repeats the base, so that must not be much the larger part."""
        fresh_bytes = self._written_bytes - self._vm.flattened_bytes
        shared = clones > 0 and self._vm.vmm.takes_layers and worth_sharing(fresh_bytes, clones)
        return shared and stored_bytes(base) < 4 * fresh_bytes
