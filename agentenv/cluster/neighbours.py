"""What nodes ask of each other, by `POST /cluster`: how one asks, and how the other answers."""

from functools import partial
from typing import assert_never

import httpx
import msgspec
import structlog
import trio

from agentenv.actors.density.admission import CLONE_MIB
from agentenv.actors.sandbox import OpenGuest, Start
from agentenv.actors.services import Services
from agentenv.actors.volumes import Volume
from agentenv.cluster.accounts import SharedAccounts
from agentenv.cluster.hop import HOP_HEADER, QUOTA_WORDS, Hop, marked
from agentenv.cluster.protocol import ListNodes, Place, Schedule
from agentenv.cluster.rpc import Schedulers
from agentenv.cluster.trust import Trust
from agentenv.cluster.volumes import RemoteCallers
from agentenv.errors import AgentEnvError, Busy, OverQuota, Unavailable
from agentenv.http.traffic.access import Signature
from agentenv.http.traffic.request import Request
from agentenv.model import Sandbox
from agentenv.tasks import for_each, map_in_turns

PATH = "/cluster"
QUICK_SECONDS = 3
VOLUME_SECONDS = 60
START_SECONDS = 300
ASKED_AT_ONCE = 64
NODES_TRIED_MAX = 3
MOVES_AT_ONCE = 8

log = structlog.get_logger()


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class AccountsChanged(_Message, frozen=True):
    pass


class TemplatesChanged(_Message, frozen=True):
    pass


class MountsVolume(_Message, frozen=True):
    volume_id: str


class CallVolume(_Message, frozen=True):
    """An NFS call from a guest that has been given the volume."""

    volume_id: str
    caller: str
    record: bytes


class HasSigner(_Message, frozen=True):
    """Of a file URL that names no sandbox."""

    method: str
    query: bytes


class StartFork(_Message, frozen=True):
    """Its layers are published."""

    sandbox: Sandbox
    clones: int


class Wake(_Message, frozen=True):
    """A sandbox that a drain has paused and offered."""

    sandbox_id: str
    team: str


Message = AccountsChanged | TemplatesChanged | MountsVolume | CallVolume | HasSigner | StartFork | Wake


class _Refused(AgentEnvError):
    """It has certainly not been done."""


class Neighbours:
    def __init__(
        self, services: Services, name: str, schedulers: Schedulers, trust: Trust, http: httpx.AsyncClient
    ) -> None:
        self._services, self._node, self._name, self._schedulers = services, services.node, name, schedulers
        self._http, self._headers = http, {HOP_HEADER: marked(trust, Hop(pinned=True))}
        self._forks_starting = 0
        self._places: dict[str, Place] = {}
        self._callers = RemoteCallers(self._node.volumes)
        self.accounts = SharedAccounts(self._node.accounts, schedulers, trust, partial(self.tell, AccountsChanged()))
        self.template_changes = 0  # How many it has been told of.

    # Answering

    async def answer(self, message: Message) -> object:
        node = self._node
        match message:
            case AccountsChanged():
                await self.accounts.follow()
            case TemplatesChanged():
                self.template_changes += 1
            case MountsVolume(volume_id):
                return bool(node.volumes.users_of(volume_id))
            case CallVolume(volume_id, caller, record):
                return await self._callers.answer(volume_id, caller, record)
            case HasSigner(method, query):
                signature = Signature(Request({"type": "http", "method": method, "headers": (), "query_string": query}))
                return any(await map_in_turns(signature.is_from, node.records.sandboxes.all()))
            case StartFork(sandbox, clones):
                node.check_room()
                with node.layers.lease(sandbox.snapshot.layers):
                    async with node.holdings.pinned(sandbox.snapshot.layers):
                        return await node.start_fork(Start(sandbox, clones))
            case Wake(sandbox_id, team):
                await self._services.sharing.find(sandbox_id, team)
                await node.sandbox(sandbox_id).ask(OpenGuest())
            case _:
                assert_never(message)
        return None

    # Asking

    async def tell(self, message: AccountsChanged | TemplatesChanged) -> None:
        """So that a change holds everywhere by the time it is acknowledged. A node that misses it finds out soon."""
        try:
            await self._ask_all(message)
        except AgentEnvError as error:
            log.warning("not every node was told of a change", error=str(error))

    async def find(self, question: MountsVolume | HasSigner) -> Place | None:
        """The other node that says yes. None if this one does, or if all say no."""
        return None if await self.answer(question) else await self._ask_all(question)

    async def place_of(self, volume: Volume, *, afresh: bool = True) -> Place:
        if afresh or volume.node not in self._places:
            self._places = {each.id: each for each in await self._schedulers.ask(ListNodes())}
        if volume.node not in self._places:
            raise Unavailable(f"the volume is on node {volume.node!r}, which is down")
        return self._places[volume.node]

    async def call_volume(self, volume: Volume, caller: str, record: bytes) -> bytes:
        place = await self.place_of(volume, afresh=False)
        try:
            reply = await self._ask(place, CallVolume(volume.id, caller, record), VOLUME_SECONDS)
        except AgentEnvError:
            self._places.pop(place.id, None)  # It may be back at another address.
            raise
        return msgspec.json.decode(reply, type=bytes)

    async def spare_node(self, *avoid: str) -> Place | None:
        return await self._schedulers.ask(Schedule(avoid=(self._name, *avoid)))

    async def place_fork(self, request: Start) -> Sandbox:
        """Here if it fits without a wait, and otherwise on another node if one will have it."""
        node, sandbox = self._node, request.sandbox
        if node.admission.spare_mib() < CLONE_MIB * (self._forks_starting + 1):
            if await self.spare_node():
                await node.layers.publish(sandbox.snapshot.layers)
            if reply := await self._ask_a_spare(StartFork(sandbox, request.clones)):
                return msgspec.json.decode(reply, type=Sandbox)
        self._forks_starting += 1
        try:
            return await node.start_fork(request)
        finally:
            self._forks_starting -= 1

    async def move_drained(self, now: float) -> None:
        """Those that no node takes now still resume at their next request."""

        async def move(sandbox: Sandbox) -> None:
            try:
                await self._ask_a_spare(Wake(sandbox.id, sandbox.settings.team))
            except AgentEnvError as error:
                log.warning("cannot move a sandbox yet", sandbox=sandbox.id, error=str(error))

        drained = (each for each in self._node.records.sandboxes.all() if each.is_drained(now) and each.offer == "made")
        await for_each(drained, move, at_once=MOVES_AT_ONCE)

    async def _ask_a_spare(self, message: StartFork | Wake) -> bytes | None:
        tried: list[str] = []
        while len(tried) < NODES_TRIED_MAX and (place := await self.spare_node(*tried)):
            try:
                return await self._ask(place, message, START_SECONDS)
            except _Refused:
                tried.append(place.id)
        return None

    async def _ask_all(self, message: Message) -> Place | None:
        """The first that says yes. If none does and some did not answer, that is an error."""
        others = [each for each in await self._schedulers.ask(ListNodes()) if each.id != self._name]
        found: list[Place] = []
        failures: list[AgentEnvError] = []

        async def ask(place: Place) -> None:
            try:
                if await self._ask(place, message, QUICK_SECONDS) == b"true":
                    found.append(place)
                    asking.cancel()
            except AgentEnvError as error:
                failures.append(error)

        with trio.CancelScope() as asking:
            await for_each(others, ask, at_once=min(ASKED_AT_ONCE, len(others)))
        if failures and not found:
            raise Unavailable(str(failures[0]))
        return found[0] if found else None

    async def _ask(self, place: Place, message: Message, seconds: float) -> bytes:
        url, timeout = f"http://{place.endpoint}{PATH}", httpx.Timeout(seconds, connect=QUICK_SECONDS)
        try:
            reply = await self._http.post(
                url, content=msgspec.json.encode(message), headers=self._headers, timeout=timeout
            )
        except httpx.HTTPError as error:
            kind = _Refused if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout) else Unavailable
            raise kind(f"node {place.id!r} does not answer ({type(error).__name__})") from None
        if reply.is_success:
            return reply.content
        cause = f"node {place.id!r}: {reply.text[:1000]}"
        if reply.status_code == Busy.status and QUOTA_WORDS in reply.content:
            raise OverQuota(cause)
        raise _Refused(cause)
