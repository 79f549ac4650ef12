"""HTTP/1.1 connections as the gateway needs them: h11 on a stream, and a pool of those that lead to nodes."""

import socket
from collections import defaultdict
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import Any

import h11
import trio

from agentenv.cluster.protocol import Place
from agentenv.cluster.rpc import split_address
from agentenv.errors import Unavailable
from agentenv.tasks import is_readable

READ_BYTES = 256 * 1024
HEAD_BYTES_MAX = 64 * 1024
CONNECT_SECONDS = 3
IDLE_SECONDS = 300  # Shorter than a node's, so that reuse cannot race with its closing one.
IDLE_PER_NODE_MAX = 64

BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError, h11.ProtocolError)


class Unreachable(Unavailable):
    """Nothing has been sent."""


class Link:
    def __init__(self, stream: trio.abc.Stream, role: Any) -> None:
        self.stream = stream
        self.http = h11.Connection(role, HEAD_BYTES_MAX)
        self.idle_since = 0.0
        self.is_spent = False  # It must carry no further request.

    async def next_event(self) -> Any:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            await self.receive(READ_BYTES)
        return event

    async def receive(self, bytes_max: int) -> bool:
        """False at the end of the stream."""
        self.http.receive_data(data := bytes(await self.stream.receive_some(bytes_max)))
        return bool(data)

    async def next_of_body(self) -> list[Any]:
        """All that has arrived, and at least one event. So a small message is passed on in one write."""
        return self.with_arrived([await self.next_event()])

    def with_arrived(self, events: list[Any]) -> list[Any]:
        while type(events[-1]) is not h11.EndOfMessage and (event := self.http.next_event()) is not h11.NEED_DATA:
            events.append(event)
        return events

    async def send(self, *events: Any) -> None:
        filled = (each for each in events if getattr(each, "data", True))  # An empty chunk would end the body.
        parts = [part for event in filled for part in self.http.send_with_data_passthrough(event) or ()]
        try:
            await self.stream.send_all(parts[0] if len(parts) == 1 else b"".join(parts))
        except BaseException:  # h11 takes it as sent, so the next request would be read as the rest of this one.
            self.is_spent = True
            raise

    async def rest_of_body(self) -> bytes:
        body = bytearray()
        while isinstance(event := await self.next_event(), h11.Data):
            body += event.data
        return bytes(body)

    def start_next(self) -> bool:
        if is_done := not self.is_spent and self.http.our_state is h11.DONE and self.http.their_state is h11.DONE:
            self.http.start_next_cycle()
        return is_done


class _NodeLink(Link):
    stream: trio.SocketStream


class Links:
    def __init__(self) -> None:
        self._idle: defaultdict[str, list[_NodeLink]] = defaultdict(list)
        self._busy: dict[_NodeLink, str] = {}

    @asynccontextmanager
    async def to(self, place: Place) -> AsyncIterator[Link]:
        link = self._reusable(place.endpoint) or await _connect(place)
        self._busy[link] = place.endpoint
        try:
            yield link
        finally:
            idle = self._idle[self._busy.pop(link)]
            if len(idle) < IDLE_PER_NODE_MAX and link.stream.socket.fileno() >= 0 and link.start_next():
                link.idle_since = trio.current_time()
                idle.append(link)
            else:
                link.stream.socket.close()

    def cut(self, endpoints: Collection[str]) -> None:
        """A node that has vanished never hangs up, and its requests would wait for ever."""
        idle = [link for endpoint in endpoints for link in self._idle.pop(endpoint, ())]
        for link in (*idle, *(link for link, endpoint in self._busy.items() if endpoint in endpoints)):
            link.stream.socket.close()

    def _reusable(self, endpoint: str) -> _NodeLink | None:
        idle = self._idle[endpoint]
        while idle:
            link = idle.pop()
            if trio.current_time() < link.idle_since + IDLE_SECONDS and not is_readable(link.stream.socket.fileno()):
                return link
            link.stream.socket.close()
        return None


async def _connect(place: Place) -> _NodeLink:
    cause = f"no connection in {CONNECT_SECONDS} s"
    with trio.move_on_after(CONNECT_SECONDS):
        try:
            stream = await trio.open_tcp_stream(*split_address(place.endpoint))
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
            return _NodeLink(stream, h11.CLIENT)
        except (OSError, ValueError) as error:
            cause = str(error)
    raise Unreachable(f"node {place.id!r} does not answer ({cause}); retry")
