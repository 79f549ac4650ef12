"""One request and its response, over bare ASGI. Both bodies move only as fast as their readers."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any

import msgspec
import trio

from agentenv.errors import Invalid
from agentenv.http.traffic.failures import Stalled
from agentenv.http.traffic.request import Request, Scope
from agentenv.tasks import alongside, within

Receive = Callable[[], Awaitable[Mapping[str, Any]]]
Send = Callable[[Any], Awaitable[None]]

SILENCE_SECONDS_MAX = 300
LINGER_SECONDS_MAX = 30  # Spent discarding the body of a request that has already been answered.
LINGER_SILENCE_SECONDS = 1


class Exchange(Request):
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__(scope)
        self.receive = receive
        self.send = send
        self.started = False  # The status can no longer change.
        self._must_end_response = False
        self._response = "websocket.http.response" if self.is_websocket else "http.response"
        self._body_ended = trio.Event()
        self._handling = trio.CancelScope()

    async def serve(self, handle: Callable[["Exchange"], Awaitable[None]]) -> None:
        """Run the handler, cancel it if the client hangs up, and end the response that it wrote."""
        if self.is_websocket:
            await handle(self)
            await self._end_response()
            return
        async with alongside(self._watch_for_hang_up):
            with self._handling:
                await handle(self)
                await self._linger()
            if not self._handling.cancel_called:
                await self._end_response()

    # The request's body

    async def read(self) -> bytes:
        """The next piece, or nothing at the end. A hang-up is noticed only here, or once the end has been read."""
        while not self._body_ended.is_set():
            event = await self.receive()
            if event["type"] == "http.disconnect":
                self._handling.cancel()
                await trio.lowlevel.checkpoint()  # The handler ends here, but not an actor that reads for it.
                raise Invalid("the client left before it had sent the whole body")
            if not event.get("more_body"):
                self._body_ended.set()
            if body := event.get("body"):
                return bytes(body)
        return b""

    async def read_in_time(self) -> bytes:
        """For a body that has no reason to rest, unlike streamed input or one that is proxied."""
        with within(
            SILENCE_SECONDS_MAX, lambda: Stalled(f"the request sent nothing for {SILENCE_SECONDS_MAX} seconds")
        ):
            return await self.read()

    def body(self) -> AsyncIterator[bytes]:
        return _Pieces(self.read_in_time)

    async def discard_body(self) -> None:
        while await self.read_in_time():
            pass

    # The response

    async def start(self, status: int, headers: Sequence[tuple[bytes, bytes]]) -> None:
        self.started = self._must_end_response = True
        await self.send({"type": f"{self._response}.start", "status": status, "headers": headers})

    async def write(self, data: bytes) -> None:
        """Once this has begun the data is on its way: cancelling ends only the wait for the client to take it."""
        await self.send({"type": f"{self._response}.body", "body": data, "more_body": True})

    async def reply_json(self, status: int, value: object) -> None:
        body = msgspec.json.encode(value)
        await self.start(status, [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))])
        await self.write(body)

    def abort(self) -> None:
        """Leave the response without its end, which is all that can still tell the client that it is incomplete."""
        self._must_end_response = False

    async def _end_response(self) -> None:
        if self._must_end_response:
            await self.send({"type": f"{self._response}.body", "body": b"", "more_body": False})

    async def _linger(self) -> None:
        """Closing with a body unread resets the connection, and the client would never see why it was refused."""
        if self._body_ended.is_set() or self.has_no_body:
            return
        give_up_at = trio.current_time() + LINGER_SECONDS_MAX
        with trio.move_on_after(LINGER_SILENCE_SECONDS) as patience:
            while await self.read():
                patience.deadline = min(trio.current_time() + LINGER_SILENCE_SECONDS, give_up_at)
        self._body_ended.set()

    async def _watch_for_hang_up(self) -> None:
        # This also keeps hypercorn's queue empty: it cannot end a response while the queue is full.
        await self._body_ended.wait()
        while (await self.receive())["type"] != "http.disconnect":
            pass
        self._handling.cancel()


class _Pieces(AsyncIterator[bytes]):
    """Not a generator, which would have to be closed by every reader that stops early."""

    def __init__(self, read: Callable[[], Awaitable[bytes]]) -> None:
        self._read = read

    async def __anext__(self) -> bytes:
        if piece := await self._read():
            return piece
        raise StopAsyncIteration
