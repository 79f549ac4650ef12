"""The actor that records what a start reads of remote layers, and has that fetched ahead at later starts."""

from contextlib import suppress
from functools import partial
from typing import Literal

import msgspec
import structlog
import trio

from agentenv.actors.layer import Layers
from agentenv.actors.memory import device_of
from agentenv.errors import AgentEnvError, NotFound
from agentenv.model import Snapshot, VmRecord
from agentenv.storage import remote
from agentenv.storage.client import Storage
from agentenv.storage.protocol import Trace
from agentenv.storage.repository import Repository
from agentenv.supervisor import Mailbox, Message
from agentenv.tasks import gather, in_thread

RECORDING_SECONDS = 10

log = structlog.get_logger()


class Starting(Message["Starting", None], frozen=True):
    snapshot: Snapshot
    vm: VmRecord
    may_record: bool  # What a VM reads in a pool is not what its user will.


class Touched(msgspec.Struct, frozen=True):
    traces: tuple[Trace, ...]  # Of the memory, and then of each disk.
    version: Literal[1] = 1


class Traces:
    def __init__(self, repository: Repository, storage: Storage, layers: Layers) -> None:
        self._repository, self._storage, self._layers = repository, storage, layers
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
        if touched := await in_thread(self._repository.read, key, Touched):
            for stack, trace in zip((snapshot.memory, *snapshot.disks), touched.traces, strict=False):
                if stack and trace:
                    await storage.prefetch(stack, trace)
        if touched or not message.may_record:
            return
        served = await storage.devices()  # Memory that is mapped from a local file has no device.
        devices = (device_of(vm.mapped), *vm.devices)
        traces: dict[str, Trace] = dict.fromkeys(devices, ())

        async def record(device: str) -> None:
            await storage.start_trace(device)
            await trio.sleep(RECORDING_SECONDS)
            with suppress(NotFound):  # The sandbox has ended. Its memory's device may have other users.
                traces[device] = await storage.end_trace(device)

        await gather(*(partial(record, device) for device in devices if device in served))
        if any(traces.values()):
            await in_thread(self._repository.write, key, Touched(tuple(traces.values())))
