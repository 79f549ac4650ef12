"""One sandbox's NFS server, on its gateway. Only its guest can reach that, and it serves only that one's volumes."""

import errno
import hashlib
import socket
from collections.abc import Callable, Collection
from contextlib import AbstractAsyncContextManager, suppress

import trio

from agentenv.errors import AgentEnvError, NotFound
from agentenv.net.firewall import VOLUMES_PORT
from agentenv.net.slot import Slot
from agentenv.net.sockets import Quota, open_gateway_socket, receive_exactly, serve_connections
from agentenv.volumes import nfs, rpc
from agentenv.volumes.disk import Disk

CONNECTIONS_MAX = 32
RECORD_BYTES_MAX = nfs.DATA_BYTES_MAX + 4096
REMEMBERED_REPLIES_MAX = 256

MOUNT_PROGRAM, MOUNT = (100005, 3), 1
_PRIVILEGED_PORTS = range(1024)

Using = Callable[[str], AbstractAsyncContextManager[Disk]]


class Gateway:
    def __init__(self, volume_ids: Collection[str], using: Using) -> None:
        self._volume_ids, self._using = volume_ids, using
        self._turn = trio.Lock()  # A guest gets one thread, and a repeat waits for the call that it repeats.
        self._replies: dict[bytes, bytes] = {}

    async def serve(self, slot: Slot, *, task_status: trio.TaskStatus[None]) -> None:
        with open_gateway_socket(slot.net_fd, socket.SOCK_STREAM, VOLUMES_PORT) as listener:
            task_status.started()
            await serve_connections(listener, Quota(CONNECTIONS_MAX), self._converse)

    async def _converse(self, stream: trio.SocketStream) -> None:
        if stream.socket.getpeername()[1] not in _PRIVILEGED_PORTS:  # Only the guest's root may say who is calling.
            return
        with suppress(EOFError, rpc.Malformed):
            while True:
                size = int.from_bytes(await receive_exactly(stream, 4)) ^ rpc.LAST_FRAGMENT
                if size > RECORD_BYTES_MAX:  # Or it is in fragments, which Linux never sends.
                    return
                await stream.send_all(await self.answer(await receive_exactly(stream, size)))

    async def answer(self, record: bytes) -> bytes:
        call = rpc.parse_call(record)
        try:
            async with self._turn:
                if call.program not in (nfs.PROGRAM, MOUNT_PROGRAM):
                    return rpc.reply(call.xid, rpc.NO_PROGRAM)
                if call.procedure == 0:
                    return rpc.reply(call.xid, rpc.SUCCESS)
                if (call.program, call.procedure) == (MOUNT_PROGRAM, MOUNT):
                    return rpc.reply(call.xid, rpc.SUCCESS, await self._mount(call))
                if call.program == nfs.PROGRAM and call.procedure in nfs.PROCEDURES:
                    return rpc.reply(call.xid, rpc.SUCCESS, await self._perform_once(call, record))
                return rpc.reply(call.xid, rpc.NO_PROCEDURE)
        except rpc.Malformed:
            return rpc.reply(call.xid, rpc.GARBAGE)

    def _disk(self, volume_id: str) -> AbstractAsyncContextManager[Disk]:
        if volume_id not in self._volume_ids:
            raise NotFound("the sandbox was not given this volume")
        return self._using(volume_id)

    async def _mount(self, call: rpc.Call) -> bytes:
        volume_id = call.arguments.opaque(nfs.PATH_BYTES_MAX).decode("latin-1").removeprefix("/")
        try:
            async with self._disk(volume_id) as disk:
                return nfs.OK + await disk.run(nfs.file_handle, disk, volume_id, disk.root) + rpc.u32(1, rpc.AUTH_UNIX)
        except AgentEnvError as error:
            return rpc.u32(errno.ENOENT if isinstance(error, NotFound) else errno.EIO)

    async def _perform_once(self, call: rpc.Call, record: bytes) -> bytes:
        """A guest repeats a call whose reply is late."""
        if not nfs.PROCEDURES[call.procedure].once:
            return await self._perform(call)
        if (key := hashlib.sha256(record).digest()) not in self._replies:
            self._replies[key] = await self._perform(call)
            if len(self._replies) > REMEMBERED_REPLIES_MAX:
                del self._replies[next(iter(self._replies))]
        return self._replies[key]

    async def _perform(self, call: rpc.Call) -> bytes:
        volume_id, handle = nfs.read_handle(call.arguments)
        try:
            async with self._disk(volume_id) as disk:
                return await disk.run(nfs.perform, disk, volume_id, handle, call)
        except AgentEnvError as error:
            return nfs.failure(call.procedure, errno.ESTALE if isinstance(error, NotFound) else errno.EIO)
