"""Serving one Connect call, unary or streaming."""

import base64
import math
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

import trio

from agentenv.errors import AgentEnvError, Invalid, Unauthenticated
from agentenv.guest import wire
from agentenv.http.traffic import connect, failures
from agentenv.http.traffic.exchange import Exchange
from agentenv.http.traffic.guest import Guest
from agentenv.vmm.channel import Pending

KEEPALIVE_SECONDS_DEFAULT = 90

M = TypeVar("M")
A = TypeVar("A", bound=wire.Answer)

_UNARY, _STREAMING = "application/json", "application/connect+json"


class Method(NamedTuple):
    """A unary handler returns its reply. A streaming one uses `send`, and then `finish` or an error."""

    handle: Callable[["Call"], Awaitable[object]]
    streams: bool = False


class Call:
    def __init__(self, exchange: Exchange, guest: Guest, method: Method) -> None:
        self.exchange = exchange
        self.guest = guest
        self._method = method
        self._received = bytearray()
        self._timeout_ms = exchange.number(b"connect-timeout-ms") or None
        self._keepalive_seconds = exchange.number(b"keepalive-ping-interval") or KEEPALIVE_SECONDS_DEFAULT
        self._deadline = trio.move_on_after(self._timeout_ms / 1000 if self._timeout_ms else math.inf)
        media_type = _STREAMING if method.streams else _UNARY
        if exchange.header(b"content-type").partition(";")[0].strip().lower() != media_type:
            raise failures.WrongMediaType(f"this method takes {media_type}")

    async def serve(self) -> None:
        try:
            reply = await self._handle()
        except AgentEnvError as error:
            described = {"code": failures.connect_code(error), "message": failures.message(error)}
            if self._method.streams:
                await self.send(connect.end_frame(described))
            else:
                await self.exchange.reply_json(failures.connect_status(error), described)
        else:
            if not self._method.streams:
                await self.exchange.reply_json(200, reply)

    async def _handle(self) -> object:
        with self._deadline:
            return await self._method.handle(self)
        raise failures.DeadlineExceeded(f"the call took longer than its {self._timeout_ms} ms")

    # The request

    @property
    def user(self) -> str | None:
        """None stands for the sandbox's default user."""
        scheme, _, credentials = self.exchange.header(b"authorization").partition(" ")
        if scheme.lower() != "basic":
            return None
        try:
            return base64.b64decode(credentials, validate=True).partition(b":")[0].decode() or None
        except ValueError:
            raise Unauthenticated("the header Authorization does not hold a user name in base64") from None

    def take_over_deadline(self) -> int | None:
        """Return it in milliseconds. Meeting it is now up to the handler."""
        self._deadline.deadline = math.inf
        return self._timeout_ms

    async def request(self, kind: type[M]) -> M:
        """The call's only message."""
        while data := await self.exchange.read_in_time():
            self._received += data
            connect.check_size(len(self._received))
        if not self._method.streams:
            return connect.decode(self._received or b"{}", kind)
        message = await self.next_request(kind)
        if message is None or self._received:
            raise Invalid("this method takes exactly one message")
        return message

    async def next_request(self, kind: type[M]) -> M | None:
        while (message := connect.take_frame(self._received)) is None:
            if data := await self.exchange.read():
                self._received += data
            elif self._received:
                raise Invalid("the request ends in the middle of a frame")
            else:
                return None
        return connect.decode(message, kind)

    # A streamed reply

    async def send(self, frames: bytes) -> None:
        if not self.exchange.started:
            with trio.CancelScope(shield=True):  # The deadline must not leave the trailer without a head.
                await self.exchange.start(200, [(b"content-type", _STREAMING.encode())])
        await self.exchange.write(frames)

    async def finish(self, frames: bytes) -> None:
        """The last messages and the trailer go in one write, which wakes the client once."""
        self._deadline.deadline = math.inf
        await self.send(frames + connect.end_frame())

    async def wait(self, pending: Pending[A], keepalive: bytes) -> A:
        """Wait for the guest, sending that frame whenever the stream has been idle for long."""
        while True:
            with trio.move_on_after(self._keepalive_seconds):
                return await pending.answer()
            await self.send(keepalive)
