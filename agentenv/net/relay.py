"""Carry a connection between a guest and a host: as bytes, or request by request."""

from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

import h11
import trio
from trio.abc import HalfCloseableStream, Stream

from agentenv.net.greeting import GREETING_BYTES_MAX

CHUNK_BYTES_MAX = 128 * 1024


class Refusal(Exception):
    """A request that goes no further. The guest is told the message, so it must hold no secret."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


async def relay_bytes(one: Stream, other: Stream) -> None:
    async def pump(source: Stream, sink: Stream) -> None:
        while data := await source.receive_some(CHUNK_BYTES_MAX):
            await sink.send_all(data)
        if isinstance(sink, HalfCloseableStream):
            await sink.send_eof()
        else:
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(pump, one, other)
        nursery.start_soon(pump, other, one)


async def relay_requests(guest: Stream, upstream: Stream, vet: Callable[[h11.Request], h11.Request]) -> None:
    """Pass on what `vet` makes of each request, until either side closes or `vet` raises a `Refusal`."""
    client, server = _Peer(guest, h11.SERVER), _Peer(upstream, h11.CLIENT)
    try:
        while await _exchange(client, server, vet):
            client.http.start_next_cycle()
            server.http.start_next_cycle()
    except* Refusal as refusals:
        refusal = refusals.exceptions[0]
        if isinstance(refusal, Refusal) and client.http.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            await refuse(guest, refusal)
    except* h11.ProtocolError:  # Its message may quote a header.
        raise trio.BrokenResourceError("malformed HTTP") from None
    if client.http.our_state is server.http.their_state is h11.SWITCHED_PROTOCOL:
        await upstream.send_all(client.http.trailing_data[0])
        await guest.send_all(server.http.trailing_data[0])
        await relay_bytes(guest, upstream)


async def refuse(guest: Stream, refusal: Refusal) -> None:
    body = f"AgentENV: {refusal}\n".encode()
    headers = [("Content-Type", "text/plain"), ("Content-Length", str(len(body))), ("Connection", "close")]
    head = h11.Response(status_code=refusal.status, reason=refusal.status.phrase, headers=headers)
    await guest.send_all(h11.Connection(h11.SERVER).send(head) + body)


class _Peer:
    def __init__(self, stream: Stream, our_role: type[h11.CLIENT | h11.SERVER]) -> None:
        self._stream = stream
        self.http = h11.Connection(our_role, GREETING_BYTES_MAX)

    async def receive(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(bytes(await self._stream.receive_some(CHUNK_BYTES_MAX)))
        return event

    async def send(self, event: h11.Event) -> None:
        if data := self.http.send(event):
            await self._stream.send_all(data)


async def _exchange(client: _Peer, server: _Peer, vet: Callable[[h11.Request], h11.Request]) -> bool:
    """Relay one request and its response, both at once. Return whether another can follow."""

    async def pass_request() -> None:
        request = await client.receive()
        if not isinstance(request, h11.Request):
            nursery.cancel_scope.cancel()
            return
        with suppress(trio.BrokenResourceError):  # A server may answer and hang up before the body ends.
            await server.send(vet(request))
            while isinstance(event := await client.receive(), h11.Data):
                await server.send(event)
            await server.send(h11.EndOfMessage())  # Without trailers, which `vet` has not seen.

    async with trio.open_nursery() as nursery:
        nursery.start_soon(pass_request)
        await _pass_response(server, client)
        if server.http.their_state not in (h11.DONE, h11.SWITCHED_PROTOCOL):
            nursery.cancel_scope.cancel()
    return all(state is h11.DONE for peer in (client, server) for state in peer.http.states.values())


async def _pass_response(server: _Peer, client: _Peer) -> None:
    while True:
        match event := await server.receive():
            case h11.InformationalResponse() | h11.Response():
                headers = event.headers.raw_items()
                if event.http_version < b"1.1":  # h11 speaks only 1.1, where closing must be said.
                    headers.append((b"Connection", b"close"))
                await client.send(type(event)(status_code=event.status_code, reason=event.reason, headers=headers))
            case h11.Data():
                await client.send(event)
            case h11.EndOfMessage():
                await client.send(h11.EndOfMessage())
                return
            case _:  # Closed, or switched to another protocol.
                return
