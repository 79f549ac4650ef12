"""A slot's transparent proxy, for connections that are judged by name or that get headers.

A name that a guest gives is never taken as proof of anything. We resolve it ourselves and connect there, so a false
SNI or Host leads only to the host that it names.
"""

import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from http import HTTPStatus

import h11
import trio
from trio.abc import HalfCloseableStream, Stream

from agentenv.net.access import Access
from agentenv.net.dns import Resolver
from agentenv.net.greeting import GREETING_BYTES_MAX, Greeting, read_greeting
from agentenv.net.interception import Interceptor
from agentenv.net.relay import Refusal, refuse, relay_bytes, relay_requests
from agentenv.net.requests import Secrets, vetted
from agentenv.net.sockets import connect

GREETING_SECONDS_MAX = 5
GREETING_READS_MAX = 128  # Each one parses from the start.
CONNECT_SECONDS_MAX = 10  # For each address in turn.
ADDRESSES_TRIED_MAX = 3
HANDSHAKE_SECONDS_MAX = 15
IDLE_SECONDS_MAX = 3600

_SO_ORIGINAL_DST = 80


@dataclass(eq=False)
class _Guest(HalfCloseableStream):
    """The guest's end of a connection. It replays the greeting, and keeps `scope` from expiring while in use."""

    stream: trio.SocketStream
    scope: trio.CancelScope
    unread: bytes = b""
    resources: ExitStack = field(default_factory=ExitStack)
    destination: tuple[str, int, str | None] | None = None  # As `Access.permits` accepted it.

    async def greeting(self) -> Greeting:
        with trio.move_on_after(GREETING_SECONDS_MAX):
            for _ in range(GREETING_READS_MAX):
                if not (data := await self.stream.receive_some(GREETING_BYTES_MAX)):
                    break
                self.unread += data
                if greeting := read_greeting(self.unread):
                    return greeting
        return Greeting(None)

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        self.scope.deadline = trio.current_time() + IDLE_SECONDS_MAX
        if not self.unread:
            return await self.stream.receive_some(max_bytes)
        data = self.unread[:max_bytes]
        self.unread = self.unread[len(data) :]
        return data

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        self.scope.deadline = trio.current_time() + IDLE_SECONDS_MAX
        await self.stream.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await self.stream.wait_send_all_might_not_block()

    async def send_eof(self) -> None:
        await self.stream.send_eof()

    async def aclose(self) -> None:
        await self.stream.aclose()


class Proxy:
    def __init__(
        self, net_fd: int, access: Callable[[], Access], resolver: Resolver, interceptor: Interceptor, secrets: Secrets
    ) -> None:
        self._net_fd = net_fd
        self._access = access
        self._resolver = resolver
        self._interceptor = interceptor
        self._secrets = secrets
        self._guests: set[_Guest] = set()

    def cut_forbidden(self) -> None:
        for guest in self._guests:
            if guest.destination and not self._access().permits(*guest.destination):
                guest.scope.cancel()

    async def serve(self, stream: trio.SocketStream) -> None:
        port, packed = struct.unpack("!2xH4s8x", stream.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16))
        address = socket.inet_ntoa(packed)
        with self._tracked(stream) as guest:
            # What listens on the host's loopback may well speak first.
            name, tls = Greeting(None) if self._access().loopback(address, port) else await guest.greeting()
            has_rule = name is not None and self._access().headers_for(name) is not None
            try:
                if name is None or (self._access().permits(address, port) and not has_rule):
                    await relay_bytes(guest, await self._connect(guest, [address], port, None))
                elif tls and not has_rule:
                    await relay_bytes(guest, await self._connect_by_name(guest, name, address, port))
                else:
                    await self._serve_requests(guest, name, address, port, tls)
            except Refusal as refusal:
                if tls or name is None:
                    raise ConnectionRefusedError from None
                await refuse(guest, refusal)

    async def _serve_requests(self, guest: _Guest, name: str, address: str, port: int, tls: bool) -> None:
        def vet(request: h11.Request) -> h11.Request:
            return vetted(request, name, self._access().headers_for(name) or {}, self._secrets)

        upstream = await self._connect_by_name(guest, name, address, port)
        if not tls:
            return await relay_requests(guest, upstream, vet)
        with trio.fail_after(HANDSHAKE_SECONDS_MAX):
            inner = await self._interceptor.accept(guest, name)
            try:
                upstream = await self._interceptor.connect(upstream, name)
            except trio.BrokenResourceError as error:
                await inner.receive_some()  # Closing over an unread request would reset our answer away.
                return await refuse(inner, Refusal(HTTPStatus.BAD_GATEWAY, f"TLS to {name}: {error.__cause__}"))
        return await relay_requests(inner, upstream, vet)

    async def _connect_by_name(self, guest: _Guest, name: str, dialled: str, port: int) -> Stream:
        access = self._access()
        # A rule's host is named by the owner, not the guest, so looking it up leaks nothing.
        if not (access.resolves(name) or name in access.policy.rules):
            raise Refusal(HTTPStatus.FORBIDDEN, f"the network policy forbids {name}")
        addresses = await self._resolver.addresses(name)
        if not addresses:
            raise Refusal(HTTPStatus.BAD_GATEWAY, f"{name} has no address")
        return await self._connect(guest, sorted(addresses, key=lambda address: address != dialled), port, name)

    async def _connect(self, guest: _Guest, addresses: list[str], port: int, name: str | None) -> Stream:
        refusal = Refusal(HTTPStatus.FORBIDDEN, f"the network policy forbids the address of {name}")
        for address in addresses[:ADDRESSES_TRIED_MAX]:
            if not self._access().permits(address, port, name):
                continue
            guest.destination = address, port, name  # Before any wait, so that an update cannot miss it.
            loopback = self._access().loopback(address, port)
            with suppress(OSError), trio.move_on_after(CONNECT_SECONDS_MAX):
                sock = await connect(loopback or address, port, socket.SOCK_STREAM, None if loopback else self._net_fd)
                return trio.SocketStream(guest.resources.enter_context(sock))
            refusal = Refusal(HTTPStatus.BAD_GATEWAY, f"cannot connect to {name}")
        raise refusal

    @contextmanager
    def _tracked(self, stream: trio.SocketStream) -> Iterator[_Guest]:
        with trio.fail_after(IDLE_SECONDS_MAX) as scope:  # Raises when cut too, so that the guest sees a reset.
            guest = _Guest(stream, scope)
            self._guests.add(guest)
            with guest.resources:
                guest.resources.callback(self._guests.remove, guest)
                yield guest
