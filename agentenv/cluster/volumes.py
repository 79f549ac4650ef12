"""A fleet's volumes. Each stays on the node that made it, and other nodes pass their guests' NFS calls there."""

import errno
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress

import trio

from agentenv.actors.volumes import Volume, Volumes
from agentenv.errors import AgentEnvError, NotFound
from agentenv.model import new_id
from agentenv.volumes import nfs, rpc
from agentenv.volumes.gateway import MOUNT, MOUNT_PROGRAM, Gateway

PATIENCE_SECONDS = 120  # For a node that does not answer. Then the guest gets an I/O error.
RETRY_SECONDS = 1
CALLERS_REMEMBERED_MAX = 4096

Forward = Callable[[Volume, str, bytes], Awaitable[bytes]]


class ForwardingGateway(Gateway):
    def __init__(self, volumes: Volumes, forward: Forward, volume_ids: Collection[str]) -> None:
        super().__init__(volume_ids, volumes.using)
        self._volumes, self._forward, self._caller = volumes, forward, new_id()

    async def answer(self, record: bytes) -> bytes:
        call, volume = rpc.parse_call(record), None
        is_mount = (call.program, call.procedure) == (MOUNT_PROGRAM, MOUNT)
        with suppress(rpc.Malformed, NotFound):
            if is_mount:
                volume = self._volumes.find(
                    call.arguments.opaque(nfs.PATH_BYTES_MAX).decode("latin-1").removeprefix("/")
                )
            elif call.program == nfs.PROGRAM and call.procedure in nfs.PROCEDURES:
                volume = self._volumes.find(nfs.read_handle(call.arguments)[0])
        if not volume or volume.id not in self._volume_ids or self._volumes.is_here(volume.id):
            return await super().answer(record)
        give_up_at = trio.current_time() + (0 if is_mount else PATIENCE_SECONDS)
        while True:
            with suppress(AgentEnvError):
                return await self._forward(volume, self._caller, record)
            if trio.current_time() >= give_up_at:
                failure = rpc.u32(errno.EIO) if is_mount else nfs.failure(call.procedure, errno.EIO)
                return rpc.reply(call.xid, rpc.SUCCESS, failure)
            await trio.sleep(RETRY_SECONDS)


class RemoteCallers:
    """A gateway for each guest elsewhere, since that is what remembers the calls which must not be done twice."""

    def __init__(self, volumes: Volumes) -> None:
        self._volumes = volumes
        self._gateways: dict[tuple[str, str], Gateway] = {}  # Least lately used first.

    async def answer(self, volume_id: str, caller: str, record: bytes) -> bytes:
        gateway = self._gateways.pop((volume_id, caller), None) or Gateway({volume_id}, self._volumes.using)
        self._gateways[volume_id, caller] = gateway
        if len(self._gateways) > CALLERS_REMEMBERED_MAX:
            del self._gateways[next(iter(self._gateways))]
        return await gateway.answer(record)
