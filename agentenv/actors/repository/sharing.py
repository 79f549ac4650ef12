"""The actors that keep a node in step with a repository that it shares with others."""

import os
import re
from contextlib import suppress
from functools import partial

import structlog

from agentenv.actors import sandbox
from agentenv.actors.node import Node
from agentenv.actors.repository import catalog
from agentenv.actors.repository.peers import Peers
from agentenv.actors.repository.traces import Traces
from agentenv.actors.rounds import repeat
from agentenv.actors.storage.evictor import Evictor
from agentenv.errors import AgentEnvError, Conflict, Invalid, NotFound
from agentenv.model import Sandbox, Snapshot, Template
from agentenv.storage.repository import Custody, Known
from agentenv.tasks import for_each, in_thread

OFFERS_AT_ONCE = 4

log = structlog.get_logger()


class Sharing:
    """With a repository of the node's own there are no actors, and no call here makes a request."""

    def __init__(self, node: Node) -> None:
        self._node, self._shared = node, node.repository.shared
        self._custodies: dict[str, Known[Custody]] = {}
        self.peers = Peers(node)
        if self._shared and (seconds := node.config.snapshot.prefetch_record_secs):
            traces = Traces(node.repository, node.storage, node.layers, node.vms, seconds)
            node.restorer.traces = node.supervisor.child("traces", traces.run)
        if self._shared:
            cache_bytes_max = int(node.config.snapshot.local_cache_max_gb * 2**30)
            evictor = Evictor(node.records, node.layers, node.storage, node.repository, cache_bytes_max)
            # Apart, so that a long upload delays neither the news of other nodes nor the freeing of space.
            for name, job in (("follower", self.follow), ("uploader", self._upload), ("evictor", evictor.evict)):
                node.supervisor.child(name, partial(repeat, job, node.config.snapshot.sync_secs))

    async def find(self, sandbox_id: str, team: str) -> Sandbox:
        """As `Records.find`, but it knows of what another node did a moment ago."""
        known = self._node.records.sandboxes.get(sandbox_id)
        if self._shared and (not known or known.offer) and re.fullmatch("[a-z2-7]{20}", sandbox_id):
            await self._node.sandbox(sandbox_id).ask(sandbox.Follow())
        return self._node.records.find(sandbox_id, team)

    async def resolve(self, team: str, reference: str) -> tuple[Template, Snapshot]:
        """As `Catalog.resolve`, but it finds a template that another node made a moment ago."""
        if self._shared:
            with suppress(NotFound):
                return self._node.catalog.resolve(team, reference)
            await self._node.templates.ask(catalog.Refresh())
        return self._node.catalog.resolve(team, reference)

    async def snapshots_held(self) -> set[str]:
        """Of templates and paused sandboxes: those that this node has, or has opened, every layer of."""
        node = self._node
        present = set(await in_thread(os.listdir, node.layers.directory))
        paused = (each.snapshot for each in node.records.sandboxes.all() if each.state == "paused")
        return {each.id for each in (*node.catalog.snapshots.values(), *paused) if present.issuperset(each.layers)}

    async def offer(self, sandbox_id: str) -> None:
        """Returns once a paused sandbox is in the repository, for any node to resume."""
        node = self._node
        paused = node.records.find(sandbox_id)
        if paused.state != "paused":
            raise Conflict(f"sandbox {sandbox_id!r} is running; pause it first")
        if not self.may_leave(paused):
            raise Invalid(f"sandbox {sandbox_id!r} is paused, but stays on this node, which has its volumes")
        if self._shared and paused.offer != "made":
            with node.layers.lease(paused.snapshot.layers):
                await node.layers.publish(paused.snapshot.layers)
                await node.sandbox(sandbox_id).ask(sandbox.Offer(paused.snapshot.id))

    def may_leave(self, paused: Sandbox) -> bool:
        return not (self._shared and paused.settings.volumes) or self._node.volumes.are_shared

    async def _upload(self) -> None:
        async def upload(paused: Sandbox) -> None:
            try:
                await self.offer(paused.id)
            except (Conflict, NotFound):
                pass  # It has been resumed or killed meanwhile.
            except AgentEnvError as error:
                log.warning("cannot upload a paused sandbox yet", sandbox=paused.id, error=str(error))

        sandboxes = self._node.records.sandboxes.all()
        waiting = (each for each in sandboxes if each.state == "paused" and self.may_leave(each))
        await for_each(waiting, upload, at_once=OFFERS_AT_ONCE)

    async def follow(self) -> None:
        node = self._node
        await node.templates.ask(catalog.Refresh())
        self._custodies = await in_thread(node.repository.read_all, "sandboxes", Custody, self._custodies)
        theirs = {(offer.id, offer.offer_id) for each in self._custodies.values() if (offer := each.record.offer)}
        ours = {(each.id, each.offer_id) for each in node.records.sandboxes.all() if each.offer}
        for sandbox_id in {sandbox_id for sandbox_id, _ in theirs ^ ours}:
            await node.sandbox(sandbox_id).ask(sandbox.Follow())
        await node.holdings.announce()
