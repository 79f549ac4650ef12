"""The actor that records what a start reads of remote layers, and has that fetched ahead at later starts."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec
import structlog
import trio

from agentenv.actors.storage.layer import Layers
from agentenv.actors.storage.memory import device_of
from agentenv.actors.vm import Vms
from agentenv.errors import AgentEnvError
from agentenv.files import closing_fd
from agentenv.model import Snapshot, VmRecord
from agentenv.storage import remote
from agentenv.storage.client import Storage
from agentenv.storage.layers import stored_bytes
from agentenv.storage.protocol import Trace
from agentenv.storage.repository import Repository
from agentenv.supervisor import Mailbox, Message
from agentenv.tasks import end_of_process, gather, in_thread

# A guest soon touches nearly every chunk of a small memory layer, and would wait for each in turn.
SMALL_LAYER_BYTES_MAX = 128 << 20
SMALL_LAYERS_BYTES_MAX = 256 << 20
READ_AROUND_BYTES = 64 << 10  # On each side of a page fault, the kernel reads this much too.

log = structlog.get_logger()


class Starting(Message["Starting", None], frozen=True):
    snapshot: Snapshot
    vm: VmRecord
    may_record: bool  # What a VM reads in a pool is not what its user will.


class Touched(msgspec.Struct, frozen=True):
    traces: tuple[Trace, ...]  # Of the memory, and then of each disk.
    version: Literal[1] = 1


class Traces:
    def __init__(self, repository: Repository, storage: Storage, layers: Layers, vms: Vms, seconds: float) -> None:
        self._repository, self._storage, self._layers, self._vms = repository, storage, layers, vms
        self._recording_seconds = seconds
        self._in_hand: set[tuple[str, bool]] = set()

    async def run(self, mailbox: Mailbox[Starting]) -> None:
        await mailbox.answer_concurrently(self._handle)

    async def _handle(self, message: Starting) -> None:
        snapshot = message.snapshot
        if (job := (snapshot.id, message.may_record)) in self._in_hand:
            return
        self._in_hand.add(job)
        try:
            with self._layers.lease(snapshot.layers):
                if await in_thread(any, map(remote.is_remote, self._layers.paths(snapshot.layers))):
                    await self._prefetch_or_record(message)
        except AgentEnvError as error:
            log.info("no trace for this start", snapshot=snapshot.id, cause=str(error))
        finally:
            self._in_hand.remove(job)

    async def _prefetch_or_record(self, message: Starting) -> None:
        snapshot, vm = message.snapshot, message.vm
        key, storage = f"traces/{snapshot.id}.json", self._storage
        touched = await in_thread(self._repository.read, key, Touched)

        async def prefetch() -> None:
            delta, whole = self._layers.paths(snapshot.memory[len(vm.mapped) :]), (0, snapshot.machine.memory_mib << 20)
            for layer in await in_thread(_small_and_remote, delta):
                await storage.prefetch([layer.name], (whole,))
            if touched:
                for stack, trace in zip((vm.mapped, *snapshot.disks), touched.traces, strict=False):
                    if stack and trace:
                        await storage.prefetch(stack, trace)
            else:  # Writing the delta faults in the pages that it replaces, and the guest uses their neighbours most.
                first = await in_thread(remote.around, delta, READ_AROUND_BYTES)
                small = await in_thread(_small_and_remote, self._layers.paths(vm.mapped))
                for layer in reversed(self._layers.paths(vm.mapped)):
                    await storage.prefetch([layer.name], (*first, whole) if layer in small else first)

        async def record() -> None:
            if not touched and message.may_record and any(traces := await self._record(vm)):
                await in_thread(self._repository.write, key, Touched(traces))

        await gather(record, prefetch)

    async def _record(self, vm: VmRecord) -> tuple[Trace, ...]:
        """The devices are held, or the trace of a sandbox that ends sooner would go with them."""
        holder, devices = VmRecord(f"trace-{vm.id}", 0, vm.mapped, disks=0), (device_of(vm.mapped), *vm.devices)
        self._vms.hold(holder)
        self._vms.devices.leases.hold(holder.id, vm.devices)
        try:
            served = (await self._storage.devices()).keys() & devices  # Memory from a local flat file has none.
            await gather(*(partial(self._storage.start_trace, each) for each in served))
            with trio.move_on_after(self._recording_seconds):
                await _end_of(vm.pid)
            return tuple([await self._storage.end_trace(each) if each in served else () for each in devices])
        finally:
            self._vms.hold(msgspec.structs.replace(holder, mapped=()))


def _small_and_remote(stack: list[Path]) -> list[Path]:
    """The top first, since that is needed first."""
    found, room = [], SMALL_LAYERS_BYTES_MAX
    for layer in filter(remote.is_remote, reversed(stack)):
        if (size := stored_bytes(layer)) <= min(room, SMALL_LAYER_BYTES_MAX):
            found.append(layer)
            room -= size
    return found


async def _end_of(pid: int) -> None:
    with suppress(ProcessLookupError), closing_fd(os.pidfd_open(pid)) as pidfd:
        await end_of_process(pidfd)
