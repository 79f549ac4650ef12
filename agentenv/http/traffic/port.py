"""A TCP connection to a port in the guest, made by its agent."""

import ssl
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import trio

from agentenv.guest import wire
from agentenv.http.traffic.failures import BadGateway, PortClosed
from agentenv.http.traffic.guest import Window
from agentenv.vmm.channel import Channel, GuestError, Pending

BULK_BYTES = 32 * 1024  # After a read this large, more are kept in flight.
BULK_READS_AHEAD = 2


@contextmanager
def dial(channel: Channel, port: int, *, tls: bool) -> Iterator[trio.abc.Stream]:
    """The stream is usable at once: its first read says if nothing listens. Leaving the block closes it."""
    with channel.handle() as handle:
        stream = PortStream(channel, handle, port)
        try:
            yield trio.SSLStream(stream, _tls_context(), https_compatible=True) if tls else stream
        except trio.BrokenResourceError as error:
            raise BadGateway(f"the connection to port {port} failed: {error.__cause__ or error}") from None


class PortStream(trio.abc.Stream):
    def __init__(self, channel: Channel, handle: wire.Handle, port: int) -> None:
        self._channel = channel
        self._handle = handle
        self._port = port
        self._dialed: Pending[wire.Done] | None = channel.ask(wire.Dial(handle, port), wire.Done)
        self._writes = Window(channel)
        self._reads: deque[Pending[wire.Data]] = deque()
        self._unread = b""

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        try:
            await self._writes.write(self._handle, bytes(data))
        except GuestError as error:
            raise trio.BrokenResourceError from error

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        data = self._unread or await self._read()
        size = max_bytes or len(data)
        self._unread = data[size:]
        return data[:size]

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        self._channel.tell(wire.Close(self._handle))
        await trio.lowlevel.checkpoint()

    async def _read(self) -> bytes:
        self._ask_ahead(1)
        try:
            if self._dialed:
                await self._dialed.answer()
                self._dialed = None
            data = (await self._reads[0].answer()).data
        except GuestError as error:
            if self._dialed and error.reason == "unavailable":
                raise PortClosed(self._port) from None
            raise trio.BrokenResourceError from error
        self._reads.popleft()
        if len(data) >= BULK_BYTES:
            self._ask_ahead(BULK_READS_AHEAD)
        return data

    def _ask_ahead(self, count: int) -> None:
        while len(self._reads) < count:
            self._reads.append(self._channel.ask(wire.Read(self._handle), wire.Data))


@cache
def _tls_context() -> ssl.SSLContext:
    """The channel already proves who the peer is, and a guest's certificate is usually self-signed."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context
