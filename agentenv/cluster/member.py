"""A node's membership of a fleet: it keeps the lease, without which the node's guests may not run."""

import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

import httpx
import structlog
import trio

from agentenv.actors.rounds import Rounds, repeat
from agentenv.actors.services import Services
from agentenv.actors.vm import host_name
from agentenv.actors.volumes import Volume
from agentenv.cluster import watchdog
from agentenv.cluster.bindings import Bindings
from agentenv.cluster.neighbours import Neighbours, TemplatesChanged
from agentenv.cluster.protocol import Heartbeat, Leave, ListNodes, Member, Place, Status
from agentenv.cluster.rpc import CALL_SECONDS, Schedulers, open_schedulers
from agentenv.cluster.signpost import Signpost
from agentenv.cluster.trust import Trust
from agentenv.cluster.volumes import ForwardingGateway
from agentenv.errors import AgentEnvError, Invalid
from agentenv.http.visits import App
from agentenv.supervisor import Mailbox, Supervisor
from agentenv.tasks import in_thread, ungrouped

BEATS_PER_LEASE = 10
LEASE_SHARE = 0.8  # The rest is for the watchdog to act in, and for clocks that run at different rates.
RETRY_SECONDS = 0.25
PEERS_SECONDS = 2
TEMPLATES_REPORTED_MAX = 128

log = structlog.get_logger()


@asynccontextmanager
async def joined(services: Services) -> AsyncIterator["Membership"]:
    """Entered before any of the node's actors run, and left after they have stopped."""
    config = services.node.config
    if not services.node.repository.shared:
        raise Invalid("cluster.schedulers is set, so the repository must be a shared one; see [snapshot]")
    if not os.environ.get("AENV_API_KEY"):
        raise Invalid("cluster.schedulers is set, so AENV_API_KEY must be too, and the same on every node")
    trust, limits = Trust.load(config.cluster), httpx.Limits(max_connections=None)
    with ungrouped():
        async with (
            open_schedulers(config.cluster.schedulers, trust) as schedulers,
            httpx.AsyncClient(trust_env=False, verify=False, limits=limits) as http,  # It speaks no TLS.
            trio.open_nursery() as nursery,
        ):
            membership = Membership(services, schedulers, trust, http)
            nursery.start_soon(membership.supervisor)
            try:
                yield membership
            finally:
                nursery.cancel_scope.cancel()
                with trio.CancelScope(shield=True):
                    await membership.leave()


class Membership:
    def __init__(self, services: Services, schedulers: Schedulers, trust: Trust, http: httpx.AsyncClient) -> None:
        node = self._node = services.node
        self._services, self._schedulers, self._trust = services, schedulers, trust
        self._name = node.config.node_identity.node_id or socket.gethostname()
        self._bindings = Bindings(node, self._name, schedulers, self._has_lease)
        self._neighbours = Neighbours(services, self._name, schedulers, trust, http)
        self._leased_until = self._allowed_until = 0.0
        self._lease_id = 0
        self._beat_seconds = CALL_SECONDS / 2
        self._beating = trio.Lock()
        self._is_serving = self._has_left = False
        self._peers: list[str] = []

        node.id_seed = trust.derive("sandbox-ids").hex()
        node.records.write = self._bindings.write
        node.admission.guests_may_run = self._has_lease
        node.place_fork = self._neighbours.place_fork
        node.catalog.on_change = partial(self._neighbours.tell, TemplatesChanged())
        node.volumes.share(self._neighbours.accounts.table("volumes", Volume), self._name)
        node.volumes.gateway = partial(ForwardingGateway, node.volumes, self._neighbours.call_volume)
        node.supervisor.child("bindings", partial(repeat, self._settle, RETRY_SECONDS, at_once=True))
        self.supervisor = Supervisor()  # Apart from the node's, which starts later and may restart.
        self.supervisor.child("heartbeat", self._keep_lease)
        if node.config.p2p.enabled and not node.config.p2p.peers:
            services.sharing.peers.discover = lambda: self._peers
            self.supervisor.child("peers", partial(repeat, self._list_peers, PEERS_SECONDS))

    def front(self, app: App) -> App:
        self._is_serving = True
        parts = self._name, self._schedulers, self._trust, self._neighbours
        return Signpost(app, self._services, *parts, self._has_lease, self._beat)

    async def leave(self) -> None:
        """With sandboxes still running it stays a member, so that a server which returns in time costs nothing."""
        if any(each.state == "running" for each in self._node.records.sandboxes.all()):
            return
        async with self._beating:
            self._has_left = True
            await in_thread(watchdog.dismiss, self._node.config.home)
            if self._leased_until > watchdog.now():
                with suppress(AgentEnvError):
                    await self._schedulers.ask(Leave(self._name, self._lease_id))

    def _has_lease(self) -> bool:
        return watchdog.now() < self._allowed_until

    async def _keep_lease(self, _: Mailbox[None]) -> None:
        beats = Rounds(self._beat, "cannot renew the lease")
        while True:
            is_steady = await beats.try_one() and self._has_lease() and self._is_serving
            await trio.sleep(self._beat_seconds if is_steady else RETRY_SECONDS)

    async def _beat(self) -> None:
        home = self._node.config.home
        async with self._beating:
            if self._has_left:
                return
            heartbeat, sent_at = Heartbeat(await self._describe()), watchdog.now()
            lease = await self._schedulers.ask(heartbeat, min(CALL_SECONDS, 3 * self._beat_seconds))
            if watchdog.now() >= self._leased_until or lease.id != self._lease_id:
                log.info("has a new lease", node=self._name, seconds=lease.seconds)
                self._lease_id = lease.id
                self._bindings.note_lapse()
            self._leased_until, self._beat_seconds = (
                sent_at + lease.seconds * LEASE_SHARE,
                lease.seconds / BEATS_PER_LEASE,
            )
            if not self._has_lease() or lease.accounts_revision != self._neighbours.accounts.revision:
                await self._neighbours.accounts.follow()
            if self._bindings.is_settled:
                await in_thread(watchdog.allow_until, home, f"{host_name(home)}-", self._leased_until)
                self._allowed_until = self._leased_until

    async def _settle(self) -> None:
        if watchdog.now() < self._leased_until:
            await self._bindings.settle()

    async def _describe(self) -> Member:
        node, held = self._node, await self._services.sharing.snapshots_held()
        status: Status = "ready" if self._is_serving and self._bindings.is_settled else "closed"
        if node.admission.is_draining:
            status = "draining"
        elif not self._is_serving and not any(not each.offer for each in node.records.sandboxes.all()):
            status = "starting"
        templates = [each for each in node.catalog.templates.values() if not held.isdisjoint(each.tags.values())]
        templates.sort(key=lambda each: (each.team is not None, -each.created_at))
        names = {name for each in templates[:TEMPLATES_REPORTED_MAX] for name in (each.id, each.name) if name}
        place, available_mib = Place(self._name, "", status), node.admission.spare_mib()
        return Member(place=place, home=node.holdings.node_id, available_mib=available_mib, templates=tuple(names))

    async def _list_peers(self) -> None:
        port = self._node.config.p2p.listen_addr.rpartition(":")[2]
        self._peers = [f"{each.endpoint.rpartition(':')[0]}:{port}" for each in await self._schedulers.ask(ListNodes())]
