"""Routes as typed functions. Their annotations say how to check a request, and make the OpenAPI document.

A handler takes a `Call`, then its path parameters, and `body` or `query` if it wants them.
"""

import base64
import heapq
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from typing import Annotated, Any, Generic, Literal, TypeVar, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta

from agentenv.actors.node import Node
from agentenv.actors.services import Services
from agentenv.errors import Invalid, TooLarge

BODY_BYTES_MAX = 4 * 1024 * 1024
PARAMETER = re.compile(r"<(?:\w+:)?(\w+)>")

# Who may call: any key, an admin's key, the holder of the token of the volume in the path, or anyone.
Access = Literal["team", "admin", "volume", "public"]
T = TypeVar("T")
Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])


def _camel(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.upper() if word in ("id", "mb") else word.capitalize() for word in rest)


class Shape(msgspec.Struct, frozen=True, omit_defaults=True, rename=_camel):
    """A request's or a reply's JSON. As E2B spells them, `sandbox_id` is `sandboxID` and `memory_mb` is `memoryMB`."""


class Call(msgspec.Struct, frozen=True):
    services: Services
    team: str  # Empty on a public route.
    header: Callable[[str], str | None]
    stream: AsyncIterator[bytes]  # The body, for a handler that declares none. It sets its own limit.

    @property
    def node(self) -> Node:
        return self.services.node

    @property
    def idempotency_key(self) -> str | None:
        key = self.header("Idempotency-Key")
        if key is not None and not re.fullmatch(r"[A-Za-z0-9_-]{1,255}", key):
            raise Invalid("Idempotency-Key must be 1 to 255 letters, digits, - or _")
        return key


def bearer_token(authorization: str | None) -> str:
    scheme, _, token = (authorization or "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


class Reply(msgspec.Struct, Generic[T], frozen=True):
    """For a handler that has more to say than its value."""

    value: T
    status: int | None = None
    headers: Mapping[str, str] = {}


class Download(msgspec.Struct, frozen=True):
    """A reply that is a file, not JSON."""

    chunks: AsyncGenerator[bytes, None]
    size: int | None = None


class Text(msgspec.Struct, frozen=True):
    """A reply that is plain text, not JSON."""

    content: bytes
    content_type: str


class Route:
    def __init__(
        self, method: str, path: str, statuses: tuple[int, ...], access: Access, handler: Callable[..., Awaitable[Any]]
    ) -> None:
        hints = get_type_hints(handler, include_extras=True)
        self.method, self.path, self.statuses, self.access, self.handler = method, path, statuses, access, handler
        self.template = PARAMETER.sub(r"{\1}", path)  # As OpenAPI and the metrics spell it.
        self.body: Any = hints.get("body")
        self.query: Any = hints.get("query")
        returned = hints["return"]
        self.reply: Any = get_args(returned)[0] if get_origin(returned) is Reply else returned

    async def answer(self, call: Call, path: Mapping[str, str], query: Mapping[str, str]) -> Reply[Any]:
        arguments: dict[str, Any] = dict(path)
        try:
            if self.query:
                arguments["query"] = msgspec.convert(query, self.query, strict=False)
        except msgspec.ValidationError as error:
            raise Invalid(f"bad query: {error}") from None
        try:
            if self.body:
                arguments["body"] = msgspec.json.decode((await _whole(call.stream)).strip() or b"{}", type=self.body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise Invalid(f"bad request body: {error}") from None
        reply = await self.handler(call, **arguments)
        return reply if isinstance(reply, Reply) else Reply(reply)


async def _whole(stream: AsyncIterator[bytes]) -> bytearray:
    body = bytearray()
    async for chunk in stream:
        body += chunk
        if len(body) > BODY_BYTES_MAX:
            raise TooLarge(f"the request's body is over the limit of {BODY_BYTES_MAX} bytes")
    return body


class Routes(list[Route]):
    def __call__(self, method: str, path: str, *statuses: int, access: Access = "team") -> Callable[[Handler], Handler]:
        """Decorates a handler. The first status is the usual one."""

        def register(handler: Handler) -> Handler:
            self.append(Route(method, path, statuses, access, handler))
            return handler

        return register


class Paging(Shape, frozen=True):
    limit: Annotated[int, Meta(ge=1, le=100)] = 100
    next_token: str = ""

    def page(
        self, items: list[T], key: Callable[[T], tuple[float, str]], *, newest_first: bool = True
    ) -> tuple[list[T], dict[str, str]]:
        """One page, and the header that leads to the next. The cursor is a position, so it survives changes."""
        if self.next_token:
            try:
                last = msgspec.json.decode(base64.urlsafe_b64decode(self.next_token), type=tuple[float, str])
            except (ValueError, msgspec.DecodeError):
                raise Invalid("nextToken is not one that this server gave") from None
            items = [item for item in items if (key(item) < last if newest_first else key(item) > last)]
        wanted = self.limit + 1  # Items mostly come oldest first, and a heap is quickest if it meets the best early.
        items = heapq.nlargest(wanted, reversed(items), key) if newest_first else heapq.nsmallest(wanted, items, key)
        if len(items) <= self.limit:
            return items, {}
        token = base64.urlsafe_b64encode(msgspec.json.encode(key(items[self.limit - 1]))).decode()
        return items[: self.limit], {"X-Next-Token": token}
