"""A line to a guest's agent through Firecracker's vsock, which looks unbroken although every snapshot cuts it.

A guest is stopped only while its channel is quiet, so no byte is lost with the old connection.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress

import trio

from agentenv.guest.link import VSOCK_PORT

_REDIAL_SECONDS = (0.001, 0.05)  # At first and at most. A guest refuses until it has booted.
_REPLY_BYTES_MAX = 32


class VsockLine:
    """What `Channel` needs of a socket. It is the reader who dials."""

    def __init__(self, connect: Callable[[], trio.socket.SocketType]) -> None:
        self._connect = connect
        self._socket: trio.socket.SocketType | None = None
        self._dialling = trio.CancelScope()
        self._changed = trio.Event()
        self._closed = False
        self.guest_runs = False

    def mend(self) -> None:
        self.guest_runs = True
        self._notify()

    def cut(self) -> None:
        """Until `mend`, readers and writers wait."""
        self.guest_runs = False
        self._drop()

    def close(self) -> None:
        self._closed = True
        self._drop()
        self._notify()

    async def recv(self, size: int, /) -> bytes:
        while not self._closed:
            if connection := self._socket:
                try:
                    return await connection.recv(size)
                except (OSError, trio.ClosedResourceError):
                    if connection is self._socket:
                        raise
            elif self.guest_runs:
                with trio.CancelScope() as self._dialling:
                    await self._dial()
            else:
                await self._changed.wait()
        raise trio.ClosedResourceError

    async def sendmsg(self, buffers: Iterable[memoryview], /) -> int:
        while not self._closed:
            if connection := self._socket:
                try:
                    return await connection.sendmsg(buffers)
                except (OSError, trio.ClosedResourceError):
                    if connection is self._socket:
                        raise
            else:
                await self._changed.wait()
        raise trio.ClosedResourceError

    def _drop(self) -> None:
        self._dialling.cancel()
        if self._socket:
            self._socket.close()
            self._socket = None

    def _notify(self) -> None:
        self._changed.set()
        self._changed = trio.Event()

    async def _dial(self) -> None:
        """Raises OSError if the VMM no longer listens."""
        delay, delay_max = _REDIAL_SECONDS
        while True:
            with suppress(BlockingIOError), self._connect() as connection:
                if await _is_accepted(connection) and not self._dialling.cancel_called:
                    self._socket = connection.dup()
                    return self._notify()
            await trio.sleep(delay)
            delay = min(2 * delay, delay_max)


async def _is_accepted(connection: trio.socket.SocketType) -> bool:
    reply = b""
    with suppress(ConnectionError):
        await connection.send(b"CONNECT %d\n" % VSOCK_PORT)
        # Byte by byte, since what follows the line is the agent's.
        while len(reply) < _REPLY_BYTES_MAX and not reply.endswith(b"\n") and (byte := await connection.recv(1)):
            reply += byte
    return reply.startswith(b"OK ") and reply.endswith(b"\n")
