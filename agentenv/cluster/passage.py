"""One request's way through the gateway. Bodies move only as fast as their readers, and are never changed."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

import h11
import msgspec
import trio
from msgspec.structs import replace

from agentenv.cluster import listings
from agentenv.cluster.guesses import Guesses
from agentenv.cluster.hop import HOP_HEADER, MISDIRECTED, QUOTA_WORDS, TURN_HEADER, Hop, Turn, marked, unmarked
from agentenv.cluster.links import BROKEN, HEAD_BYTES_MAX, READ_BYTES, Link, Unreachable
from agentenv.cluster.paths import Subject
from agentenv.cluster.protocol import Place, Schedule
from agentenv.cluster.trust import Trust
from agentenv.errors import AgentEnvError, Invalid, NotFound, Unauthenticated, Unavailable
from agentenv.http.traffic.request import Request
from agentenv.http.traffic.routing import Router
from agentenv.tasks import for_each, ungrouped

NODE_HEADER = b"x-agentenv-node-id"
HOPS_MAX = 10
REVISIT_SECONDS = 0.1  # Times the hops so far, before a node is asked again.
CREATE_TRIES_MAX = 3
HELD_BYTES_MAX = 256 * 1024  # A body that is whole within both of these is held, so that it can be sent again.
HELD_SECONDS = 0.02
CREATE_BYTES_MAX = 1024 * 1024  # The same for a create, whose body decides its node.
CREATE_SECONDS = 120
TEMPLATE_CHARACTERS_MAX = 300
MERGED_AT_ONCE = 64

_NOT_FOR_THE_NODE = {HOP_HEADER, b"expect", b"upgrade", b"http2-settings"}
_FRAMING = {b"content-length", b"transfer-encoding"}
_OF_ONE_NODE = ("/admin/drain", "/admin/actors", "/admin/pools", "/admin/memory", "/metrics", "/overview")


class Site(NamedTuple):
    trust: Trust
    router: Router
    guesses: Guesses
    image_key: str


class _Create(msgspec.Struct):
    template: str = msgspec.field(name="templateID", default="")
    metadata: dict[str, msgspec.Raw] | None = None


class _Answer(NamedTuple):
    """One that has been read whole, and not passed on."""

    head: h11.Response
    body: bytes


class Passage:
    def __init__(self, site: Site, client: Link, head: h11.Request, address: str, *, tls: bool) -> None:
        self._site, self._guesses, self._client, self._head = site, site.guesses, client, head
        path, _, query = head.target.partition(b"?")
        scope = {"type": "http", "method": head.method.decode(), "headers": head.headers, "query_string": query}
        self._request = Request(scope | {"raw_path": path, "path": unquote(path.decode("latin-1"))})
        self._subject = Subject(site.router, self._request)
        self._hop = Hop(address, tls)
        self._held, self._is_whole = bytearray(), False

    async def run(self) -> None:
        request, path = self._request, self._subject.path
        node = path.removeprefix("/nodes/") if path.startswith("/nodes/") else path and request.header(NODE_HEADER)
        try:
            await self._hold_body()
            if node:
                await self._to_named(node)
            elif merger := listings.MERGERS.get((request.method, path)):
                await self._to_all(merger)
            elif path == "/health":
                if not any(each.status == "ready" for each in self._guesses.places.values()):
                    raise Unavailable("no node is ready")
                await self._client.send(h11.Response(status_code=204, headers=[]), h11.EndOfMessage())
            elif path.startswith(_OF_ONE_NODE):
                raise Invalid("this route is for one node; name it in the header X-Agentenv-Node-Id")
            else:
                await self._to_owner()
        except AgentEnvError as error:
            await refuse(self._client, error, with_body=request.method != "HEAD")

    async def _hold_body(self) -> None:
        client = self._client
        seconds, bytes_max = (
            (CREATE_SECONDS, CREATE_BYTES_MAX) if self._subject.is_create else (HELD_SECONDS, HELD_BYTES_MAX)
        )
        if client.http.they_are_waiting_for_100_continue:
            await client.send(h11.InformationalResponse(status_code=100, headers=[]))
        with trio.move_on_after(seconds):
            while len(self._held) <= bytes_max:
                if isinstance(event := await client.next_event(), h11.EndOfMessage):
                    self._is_whole = True
                    break
                self._held += event.data

    # Choosing nodes

    async def _to_named(self, node: str) -> None:
        if not (place := self._guesses.places.get(node)):
            raise NotFound(f"node {node[:200]!r} was not found")
        await self._pass(place, replace(self._hop, pinned=True))

    async def _to_all(self, merger: listings.Merger) -> None:
        places, hop = self._guesses.places.values(), replace(self._hop, pinned=True)
        answers: dict[Place, _Answer] = {}

        async def ask(place: Place) -> None:
            answers[place] = await self._fetch(place, hop)

        await for_each(places, ask, at_once=min(MERGED_AT_ONCE, len(places)))
        if not answers:
            raise Unavailable("no node is ready")
        if refusal := next((each for each in answers.values() if each.head.status_code != 200), None):
            return await self._pass_on(refusal)
        parts = [
            listings.Part(place, msgspec.json.decode(each.body), b"x-next-token" in dict(each.head.headers))
            for place, each in sorted(answers.items(), key=lambda item: item[0].id)
        ]
        return await _reply(self._client, 200, *merger(parts, self._request))

    async def _to_owner(self) -> None:
        subject, guesses = self._subject, self._guesses
        name, (hop, template) = subject.sandbox_id or subject.volume_id, self._read_create()
        asked: list[str] = []
        refusals: list[_Answer] = []
        turn, why = Turn(), "no node is ready"
        for _ in range(HOPS_MAX):
            if turn.to or not subject.is_create:
                place = turn.to or guesses.node_for(name, asked)
            else:
                place = await guesses.schedulers.ask(Schedule(template, tuple(asked)))
            if not place:
                break
            if place.id in asked:
                await trio.sleep(REVISIT_SECONDS * len(asked))
            asked.append(place.id)
            try:
                outcome = await self._try(place, replace(hop, take_over=turn.take_over))
            except Unreachable as error:
                if turn.to and not turn.take_over:
                    raise
                outcome = Turn(take_over=turn.take_over, why=str(error))
            if outcome is None:
                return None
            if isinstance(outcome, _Answer):
                refusals.append(outcome)
                if turn.to or QUOTA_WORDS in outcome.body or len(refusals) >= CREATE_TRIES_MAX:
                    break
                outcome = Turn()
            turn, why = outcome, outcome.why or why
        if refusals:
            return await self._pass_on(refusals[-1])
        raise Unavailable(why)

    def _read_create(self) -> tuple[Hop, str]:
        if self._subject.is_create and self._is_whole:
            with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):  # A node says what is wrong.
                create = msgspec.json.decode(self._held, type=_Create)
                from_image = self._subject.path.endswith("-cold") or self._site.image_key in (create.metadata or ())
                return replace(self._hop, from_image=from_image), create.template[:TEMPLATE_CHARACTERS_MAX]
        return self._hop, ""

    # Talking to one

    async def _try(self, place: Place, hop: Hop) -> Turn | _Answer | None:
        if not self._is_whole:
            probed = await self._fetch(place, replace(hop, probe=True))
            if turn := self._turn_in(probed.head):
                return turn
            if await self._pass(place, hop):
                raise Unavailable("the request's node changed while it was being sent; retry")
            return None
        return await self._pass(place, hop)

    def _head_for(self, hop: Hop, *, with_body: bool = True) -> h11.Request:
        given = self._request.headers
        dropped = _NOT_FOR_THE_NODE if with_body else _NOT_FOR_THE_NODE | _FRAMING
        if b"transfer-encoding" in given:  # It overrules a length, which could otherwise smuggle a second message.
            dropped = dropped | {b"content-length"}
        if with_body and given.get(b"upgrade", b"").lower() == b"websocket":
            dropped = dropped - {b"upgrade"}
        headers = [each for each in self._head.headers.raw_items() if each[0].lower() not in dropped]
        headers += [(HOP_HEADER, marked(self._site.trust, hop))] + [(b"host", b"localhost")] * (b"host" not in given)
        return h11.Request(method=self._head.method, target=self._head.target, headers=headers)

    def _turn_in(self, head: h11.Response) -> Turn | None:
        if head.status_code == MISDIRECTED:
            with suppress(Unauthenticated):  # Then it is a guest's own answer.
                turn = unmarked(self._site.trust, dict(head.headers).get(TURN_HEADER, b""))
                return msgspec.json.decode(turn, type=Turn)
        return None

    async def _fetch(self, place: Place, hop: Hop) -> _Answer:
        async with self._guesses.links.to(place) as node:
            try:
                await node.send(self._head_for(hop, with_body=False), h11.EndOfMessage())
                return _Answer(await _response(node), await node.rest_of_body())
            except BROKEN:
                raise Unreachable(f"node {place.id!r} hung up; retry") from None

    async def _pass(self, place: Place, hop: Hop) -> Turn | _Answer | None:
        """None once the client has been answered, or has left."""
        outcome, client = None, self._client
        async with self._guesses.links.to(place) as node:
            try:
                with ungrouped():
                    async with trio.open_nursery() as nursery:
                        nursery.start_soon(self._follow_client, node, hop, nursery.cancel_scope)
                        outcome = await self._follow_node(node, place, hop)
                        nursery.cancel_scope.cancel()
            except BROKEN:
                raise Unavailable(
                    f"node {place.id!r} hung up before it had answered; the request may have been done"
                ) from None
            if client.http.our_state is h11.SWITCHED_PROTOCOL:
                await _join(client, node)
        return outcome

    async def _follow_client(self, node: Link, hop: Hop, passing: trio.CancelScope) -> None:
        """Send the request, and then watch for a hang-up, which the node must learn of."""

        async def send(*events: Any) -> None:
            with suppress(*BROKEN):  # It may have answered already. If not, that is noticed on reading.
                await node.send(*events)

        client = self._client
        await send(self._head_for(hop), h11.Data(bytes(self._held)), *[h11.EndOfMessage()] * self._is_whole)
        with suppress(*BROKEN):
            while client.http.their_state is h11.SEND_BODY:
                await send(*await client.next_of_body())
            while await client.receive(HEAD_BYTES_MAX):
                if len(client.http.trailing_data[0]) > HEAD_BYTES_MAX:
                    return
        passing.cancel()

    async def _follow_node(self, node: Link, place: Place, hop: Hop) -> Turn | _Answer | None:
        client, subject = self._client, self._subject
        head = await _response(node)
        if head.status_code >= 400 and (self._held or not self._is_whole):
            node.is_spent = True  # A node hangs up if it has answered before the end of a body.
        if head.status_code == 101:
            await client.send(head)
            return None
        if turn := self._turn_in(head):
            await node.rest_of_body()
            return turn
        if subject.is_create and head.status_code in (429, 503, 507) and self._is_whole and not hop.pinned:
            return _Answer(head, await node.rest_of_body())
        made = dict(head.headers).get(b"x-agentenv-sandbox-id", b"").decode() if subject.is_create else ""
        if name := made or subject.sandbox_id or subject.volume_id:
            self._guesses.note(name, place)
        events = node.with_arrived([head])
        while True:
            await client.send(*events)
            if isinstance(events[-1], h11.EndOfMessage):
                return None
            events = await node.next_of_body()

    async def _pass_on(self, answer: _Answer) -> None:
        await self._client.send(answer.head, h11.Data(answer.body), h11.EndOfMessage())


async def _response(node: Link) -> Any:
    while isinstance(head := await node.next_event(), h11.InformationalResponse) and head.status_code != 101:
        pass
    return head


async def _join(client: Link, node: Link) -> None:
    """After an upgrade, bytes pass as they are until either side ends."""

    async def carry(source: Link, target: Link) -> None:
        with suppress(*BROKEN):
            await target.stream.send_all(source.http.trailing_data[0])
            while data := await source.stream.receive_some(READ_BYTES):
                await target.stream.send_all(data)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(carry, client, node)
        nursery.start_soon(carry, node, client)


async def refuse(client: Link, error: AgentEnvError, *, with_body: bool = True, closing: bool = False) -> None:
    """If an answer has begun, all that is left is to cut it short."""
    if client.http.our_state in (h11.IDLE, h11.SEND_RESPONSE):
        body = {"code": error.status, "message": str(error)} if with_body else None
        headers = {"Retry-After": "1"} if isinstance(error, Unavailable) else {}
        await _reply(client, error.status, body, headers | ({"Connection": "close"} if closing else {}))


async def _reply(client: Link, status: int, value: object, headers: Mapping[str, str]) -> None:
    body = b"" if value is None else msgspec.json.encode(value)
    listed = [("Content-Type", "application/json"), ("Content-Length", str(len(body))), *headers.items()]
    await client.send(h11.Response(status_code=status, headers=listed), h11.Data(body), h11.EndOfMessage())
