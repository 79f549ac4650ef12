"""Both ends of the scheduler's gRPC. grpclib needs asyncio, so all that crosses over from trio does so here."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import Any, TypeVar, cast, get_args

import msgspec
import trio_asyncio
from grpclib import GRPCError, Status
from grpclib.client import Channel, UnaryUnaryMethod
from grpclib.const import Cardinality, Handler
from grpclib.encoding.base import CodecBase
from grpclib.exceptions import ProtocolError, StreamTerminatedError
from grpclib.server import Server, Stream

from agentenv.cluster.protocol import REQUESTS, Request
from agentenv.cluster.trust import Trust
from agentenv.errors import AgentEnvError, Conflict, Invalid, Unavailable

CALL_SECONDS = 5.0  # For each scheduler that is tried.

R = TypeVar("R")

_PATHS = {kind: f"/agentenv.v1.Scheduler/{kind.__name__}" for kind in REQUESTS}
_REPLIES = {kind: get_args(cast(Any, kind).__orig_bases__[0])[0] for kind in REQUESTS}


class _Json(CodecBase):
    __content_subtype__ = "json"

    def encode(self, message: Any, message_type: Any) -> bytes:
        return msgspec.json.encode([message])  # In a list, since grpclib takes None for the end of a stream.

    def decode(self, data: bytes, message_type: Any) -> Any:
        return msgspec.json.decode(data, type=tuple[message_type])


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


class Schedulers:
    """Asks the scheduler that answered last, and then the others. Every request may be repeated."""

    def __init__(self, loop: Any, addresses: Sequence[str], trust: Trust) -> None:
        self._loop, self._addresses, self._tls = loop, list(addresses), trust.tls(server=False)
        self._channels: dict[str, Channel] = {}

    async def ask(self, request: Request[R], seconds: float = CALL_SECONDS) -> R:
        causes = []
        # One address is usually a Service, where a new connection may lead to another scheduler.
        for address in self._addresses * (2 if len(self._addresses) == 1 else 1):
            try:
                reply = await self._loop.run_aio_coroutine(self._call(address, request, seconds))
            except GRPCError as error:
                if error.status == Status.FAILED_PRECONDITION:
                    raise Conflict(error.message) from None
                causes.append(f"{address}: {error.message}")
            except (OSError, StreamTerminatedError, ProtocolError) as error:
                causes.append(f"{address}: {str(error) or type(error).__name__}")
            else:
                self._addresses.sort(key=address.__ne__)
                return cast(R, reply)
        raise Unavailable(f"no scheduler answers ({'; '.join(causes)})")

    async def _call(self, address: str, request: Any, seconds: float) -> Any:
        if not (channel := self._channels.get(address)):
            channel = self._channels[address] = Channel(*split_address(address), ssl=self._tls, codec=_Json())
        kind = type(request)
        try:
            reply: Any = await UnaryUnaryMethod(channel, _PATHS[kind], kind, _REPLIES[kind])(request, timeout=seconds)
        except (TimeoutError, GRPCError):  # It may lead to a host that has vanished, or that has lost etcd.
            if self._channels.get(address) is channel:
                del self._channels[address]
                asyncio.get_running_loop().call_later(CALL_SECONDS, channel.close)  # Once its other calls are over.
            raise
        return reply[0]

    def close(self) -> None:
        while self._channels:
            self._channels.popitem()[1].close()


@asynccontextmanager
async def open_schedulers(addresses: Sequence[str], trust: Trust) -> AsyncIterator[Schedulers]:
    if not addresses:
        raise Invalid('set cluster.schedulers to the schedulers\' addresses, such as ["10.0.0.2:9090"]')
    async with trio_asyncio.open_loop() as loop:
        with closing(Schedulers(loop, addresses, trust)) as schedulers:
            yield schedulers


class _Service:
    def __init__(self, loop: Any, handlers: Mapping[Any, Callable[[Any], Any]]) -> None:
        self._loop, self._handlers = loop, handlers

    def __mapping__(self) -> dict[str, Handler]:
        return {
            _PATHS[kind]: Handler(partial(self._answer, handler), Cardinality.UNARY_UNARY, kind, _REPLIES[kind])
            for kind, handler in self._handlers.items()
        }

    async def _answer(self, handler: Callable[[Any], Any], stream: Stream[Any, Any]) -> None:
        request = cast(Any, await stream.recv_message())[0]
        try:
            waits = inspect.iscoroutinefunction(handler)  # One that does not is spared the crossing.
            reply = await self._loop.trio_as_future(handler, request) if waits else handler(request)
        except AgentEnvError as error:
            status = Status.FAILED_PRECONDITION if isinstance(error, Conflict) else Status.UNAVAILABLE
            raise GRPCError(status, str(error)) from None
        await stream.send_message(reply)


async def serve(address: str, trust: Trust, handlers: Mapping[Any, Callable[[Any], Any]]) -> None:
    async def listen() -> None:
        server = Server([_Service(loop, handlers)], codec=_Json())
        try:
            await server.start(*split_address(address), ssl=trust.tls(server=True), backlog=4096)
        except (OSError, OverflowError) as error:
            raise Conflict(f"cannot listen on {address}: {error}; set scheduler.grpc_listen_addr") from None
        with closing(server):
            await asyncio.Event().wait()

    async with trio_asyncio.open_loop() as loop:
        await loop.run_aio_coroutine(listen())
