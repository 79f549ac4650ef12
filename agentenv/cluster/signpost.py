"""Stands before a node's HTTP server. It lets in what belongs here, and tells the gateway where the rest does."""

import re
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import trio

from agentenv.actors import sandbox
from agentenv.actors.records import Ended
from agentenv.actors.repository import catalog
from agentenv.actors.services import Services
from agentenv.cluster import neighbours
from agentenv.cluster.bindings import has_moved, is_ours_alone, lost_ending
from agentenv.cluster.hop import HOP_HEADER, MISDIRECTED, TURN_HEADER, Hop, Turn, marked, unmarked
from agentenv.cluster.neighbours import HasSigner, MountsVolume, Neighbours
from agentenv.cluster.paths import Subject
from agentenv.cluster.protocol import Duty, FindKeeper, LookUp
from agentenv.cluster.rpc import Schedulers
from agentenv.cluster.trust import Trust
from agentenv.errors import AgentEnvError, Conflict, Damaged, Invalid, NotFound, Unauthenticated, Unavailable
from agentenv.http.control import shapes
from agentenv.http.traffic.exchange import Receive, Send
from agentenv.http.traffic.request import Request
from agentenv.http.traffic.routing import Router
from agentenv.http.visits import App
from agentenv.model import Sandbox

DISCARD_SECONDS = 2

# What only one node knows of: builds and their uploads, logs and cache, imported images, and batches. Secrets and
# volumes are known to all, but one node at a time names a team's.
_OF_BUILDS = re.compile("(/v[23])?/(templates|template-files|images|secrets|volumes)(/.*)?", re.DOTALL)
_LISTINGS = ("/sandboxes", "/v2/sandboxes")


class _Fresh:
    """Does a job unless one that began after `since` has been done. Callers that come together share one."""

    def __init__(self, job: Callable[[], Awaitable[object]]) -> None:
        self._job, self._lock, self._done = job, trio.Lock(), 0.0

    async def since(self, mark: Callable[[], float]) -> None:
        wanted = mark()
        if self._done < wanted:
            async with self._lock:
                if self._done < wanted:
                    began = mark()
                    await self._job()
                    self._done = began


class Signpost:
    """An ASGI app around another."""

    def __init__(
        self,
        app: App,
        services: Services,
        name: str,
        schedulers: Schedulers,
        trust: Trust,
        others: Neighbours,
        has_lease: Callable[[], bool],
        report: Callable[[], Awaitable[None]],
    ) -> None:
        self._app, self._services, self._node, self._name = app, services, services.node, name
        self._schedulers, self._trust, self._others = schedulers, trust, others
        self._has_lease, self._report = has_lease, report
        self._router = Router(self._node.config.domains)
        self._offers = _Fresh(services.sharing.follow)
        self._templates = _Fresh(lambda: self._node.templates.ask(catalog.Refresh()))

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        request, hop = Request(scope), None
        subject, is_replaced = Subject(self._router, request), False

        async def send_unless_replaced(event: Any) -> None:
            nonlocal is_replaced
            if event["type"] == "http.response.start":
                try:
                    outcome: Turn | AgentEnvError | None = await self._after(request, subject, hop, event["status"])
                except AgentEnvError as error:
                    outcome = error
                if outcome:
                    is_replaced = True
                    await self._refuse(request, subject, send, outcome)
            if not is_replaced:
                await send(event)

        try:
            if HOP_HEADER in request.headers:
                hop = msgspec.json.decode(unmarked(self._trust, request.headers[HOP_HEADER]), type=Hop)
                scope["headers"] = [each for each in scope["headers"] if each[0] != HOP_HEADER]
                scope["client"] = (hop.client, 0)
                scope["scheme"] = ("ws" if request.is_websocket else "http") + "s" * hop.tls
                if subject.path == neighbours.PATH and not hop.client:
                    return await _reply(request, send, 200, await self._others.answer(await _message(receive)))
                if not hop.pinned and (turn := await self._direct(request, subject, hop)):
                    await _discard_body(request, receive)
                    return await self._refuse(request, subject, send, turn)
                if hop.probe:
                    return await _reply(request, send, 200, None)
            await self._before(request, subject, hop)
        except AgentEnvError as error:
            return await self._refuse(request, subject, send, error)
        return await self._app(scope, receive, send_unless_replaced)

    # Where a request belongs. None means here.

    async def _direct(self, request: Request, subject: Subject, hop: Hop) -> Turn | None:
        if not self._has_lease():
            return Turn(why=f"node {self._name!r} has no lease from a scheduler")
        if subject.sandbox_id:
            return await self._direct_sandbox(request, subject, subject.sandbox_id, take_over=hop.take_over)
        if subject.volume_id:
            return await self._direct_volume(request, subject)
        if subject.is_signed_url:
            place = await self._others.find(HasSigner(request.method, request.scope["query_string"]))
            return Turn(place) if place else None
        is_write = request.method != "GET"
        if _OF_BUILDS.fullmatch(subject.path):
            turn = await self._direct_team(request, "builds", appoint=is_write)
            if not turn and subject.path == "/images/imports":
                return await self._direct_team(request, "imports", appoint=is_write)
            return turn
        return await self._direct_team(request, "imports", appoint=False) if hop.from_image else None

    async def _direct_sandbox(
        self, request: Request, subject: Subject, sandbox_id: str, *, take_over: bool = False
    ) -> Turn | None:
        node = self._node
        record = node.records.table.get(sandbox_id)
        if not (record and is_ours_alone(record)) or record.ending:  # An Idempotency-Key can bring an id back.
            found = await self._schedulers.ask(LookUp(sandbox_id))
            if not (binding := found.binding):
                return None
            if binding.state == "lost":
                if subject.is_traffic or binding.team == self._team(request):
                    raise Ended(sandbox_id, lost_ending(binding.node))
                return None
            is_left = take_over or binding.node == self._name or not found.place or found.place.status == "draining"
            if is_free := binding.state == "paused" and is_left:
                await node.sandbox(sandbox_id).ask(sandbox.Follow())
            record = node.records.table.get(sandbox_id)
            if not (is_free and record and not record.ending):
                if found.place and (binding.node != self._name or has_moved(record)):
                    return Turn(found.place, why="the sandbox is moving between nodes")
                if binding.state == "paused" and not found.place:
                    raise Unavailable(f"the sandbox is paused on node {binding.node!r} alone, which is down")
        return await self._hand_over(record) if node.admission.is_draining else None

    async def _hand_over(self, record: Sandbox | None) -> Turn | None:
        if not (record and record.state == "paused"):
            return None
        if not (place := await self._others.spare_node()):
            return None
        with suppress(Conflict, NotFound):  # It has just been resumed, as the other node will find.
            await self._services.sharing.offer(record.id)
        return Turn(place, take_over=True, why="no node has room for the sandbox")

    async def _direct_team(self, request: Request, duty: Duty, *, appoint: bool) -> Turn | None:
        is_upload = request.scope["path"].startswith("/template-files/")  # Its URL is its authority.
        if not (team := request.query.get("team", "")[:100] if is_upload else self._team(request)):
            return None
        candidate = self._name if appoint and not is_upload else ""
        keeper = await self._schedulers.ask(FindKeeper(team, duty, candidate))
        return Turn(keeper) if keeper and keeper.id != self._name else None

    async def _direct_volume(self, request: Request, subject: Subject) -> Turn | None:
        volumes, is_content = self._node.volumes, subject.path.startswith("/volumecontent/")
        if not (is_content or request.method == "DELETE"):
            return None
        try:
            volume = volumes.find(subject.volume_id, None if is_content else self._team(request))
        except NotFound:
            return None
        if not volumes.is_here(volume.id):
            if volume.node != self._name:
                return Turn(await self._others.place_of(volume))
            if is_content:
                raise Damaged(f"node {self._name!r} has lost the volume's disk; delete the volume")
        return None

    def _team(self, request: Request) -> str:
        with suppress(Unauthenticated):
            return self._node.accounts.authenticate(request.header(b"x-api-key")).team
        return ""

    # What a fleet adds to a request that is served here

    async def _before(self, request: Request, subject: Subject, hop: Hop | None) -> None:
        if not self._has_lease() and (subject.path == "/health" or self._may_be_revoked(request, subject)):
            raise Unavailable(f"node {self._name!r} has no lease from a scheduler")
        if request.method == "DELETE" and subject.volume_id and subject.path.startswith("/volumes/"):
            await self._refuse_if_mounted(subject.volume_id, self._team(request))
        if hop and subject.path in _LISTINGS and not subject.is_create and self._team(request):
            await self._offers.since(trio.current_time)  # Or it would list a pause that another node has taken.
        elif subject.path and not subject.sandbox_id:
            with suppress(AgentEnvError):  # An outage of the repository need not stop every create.
                await self._templates.since(lambda: self._others.template_changes)

    def _may_be_revoked(self, request: Request, subject: Subject) -> bool:
        """A node that is cut off hears of no revocation, so it knows only the operator's key."""
        key = request.header(b"x-api-key")
        return bool(subject.path and key) and not self._node.accounts.is_operators(key)

    async def _refuse_if_mounted(self, volume_id: str, team: str) -> None:
        with suppress(NotFound):
            volume = self._node.volumes.find(volume_id, team)
            await self._offers.since(trio.current_time)
            if place := await self._others.find(MountsVolume(volume.id)):
                raise Conflict(f"volume {volume.name!r} is mounted in sandboxes on node {place.id!r}; kill them first")

    async def _after(self, request: Request, subject: Subject, hop: Hop | None, status: int) -> Turn | None:
        node = self._node
        record = node.records.table.get(subject.sandbox_id)
        if subject.path == "/admin/drain" and status < 300:
            with suppress(AgentEnvError):
                await self._report()
            if node.admission.is_draining:
                await self._others.move_drained(time.time())
        elif subject.path.endswith("/pause") and status in (204, 409) and record:
            if node.config.cluster.pause_waits_for_upload:  # On a 409 too, which clients read as "done already".
                with suppress(Conflict, NotFound):
                    await self._services.sharing.offer(record.id)
        elif not hop or hop.pinned or status < 400:
            pass
        elif has_moved(record) and status in (404, 502):  # Another node took it first.
            return await self._direct_sandbox(request, subject, subject.sandbox_id)
        elif status in (429, 507) and subject.path.endswith(("/connect", "/resume")) and not hop.take_over:
            return await self._hand_over(record)
        elif subject.is_create and status in (409, 429, 503) and (key := request.header(b"idempotency-key")):
            return await self._direct_sandbox(request, subject, node.keyed_id(self._team(request), key))
        return None

    async def _refuse(self, request: Request, subject: Subject, send: Send, outcome: Turn | AgentEnvError) -> None:
        if isinstance(outcome, Turn):
            return await _reply(request, send, MISDIRECTED, None, [(TURN_HEADER, marked(self._trust, outcome))])
        status, body = outcome.status, dict[str, object](message=str(outcome))
        if isinstance(outcome, Ended):
            status, body["ending"] = 502 if subject.is_traffic else status, shapes.ending(outcome.ending)
            if request.method == "GET" and subject.path.endswith("/ending"):
                return await _reply(request, send, 200, body["ending"])
        return await _reply(request, send, status, {"code": status} | body, [(b"retry-after", b"1")] * (status == 503))


async def _discard_body(request: Request, receive: Receive) -> None:
    """Hanging up with some of it unread would reset the connection, and could take the answer with it."""
    with trio.move_on_after(DISCARD_SECONDS):
        while not request.is_websocket and (await receive()).get("more_body"):
            pass


async def _message(receive: Receive) -> neighbours.Message:
    body = bytearray()
    while (event := await receive())["type"] == "http.request":
        body += event.get("body", b"")
        if not event.get("more_body"):
            break
    try:
        return msgspec.json.decode(body, type=neighbours.Message)
    except msgspec.DecodeError as error:
        raise Invalid(f"a neighbour's message is cut short or from another release: {error}") from None


async def _reply(request: Request, send: Send, status: int, value: object, headers: Sequence[object] = ()) -> None:
    kind, body = "websocket.http.response" if request.is_websocket else "http.response", msgspec.json.encode(value)
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body)), *headers]
    await send({"type": f"{kind}.start", "status": status, "headers": headers})
    await send({"type": f"{kind}.body", "body": body})
