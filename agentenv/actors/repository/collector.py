"""Garbage collection and deduplication of the repository, and the expiry of unnamed snapshots."""

import time
from contextlib import suppress
from functools import partial

import trio

from agentenv.actors.node import ROUND_SECONDS, Node
from agentenv.actors.repository import catalog
from agentenv.actors.rounds import repeat
from agentenv.errors import Conflict, NoSpace, NotFound
from agentenv.storage import garbage, kits
from agentenv.storage.objects import Directory
from agentenv.storage.twins import Twins
from agentenv.tasks import in_thread


class Collector:
    def __init__(self, node: Node) -> None:
        self._node, config = node, node.config.snapshot
        self._one_at_a_time = trio.Lock()
        node.holdings.kits |= {node.kit, *(each.snapshot.kit for each in node.records.sandboxes.all() if each.vm)}
        node.holdings.kits |= node.steps.trees.kits()
        if config.gc_interval_secs:
            node.supervisor.child("collector", partial(repeat, self.collect, config.gc_interval_secs))
        if seconds := config.unnamed_expiry_secs:
            node.supervisor.child("expiry", partial(repeat, self._expire, min(seconds, ROUND_SECONDS)))

    async def collect(self, *, dry_run: bool = False) -> garbage.Report:
        repository, holdings = self._node.repository, self._node.holdings
        async with self._one_at_a_time:
            if not dry_run:
                await self._join_twins()
            if not repository.shared:
                in_use = partial(trio.from_thread.run_sync, holdings.names)
                return await in_thread(partial(garbage.collect_own, repository, in_use, dry_run=dry_run))
            await holdings.announce()
            report = await in_thread(partial(garbage.collect, repository, dry_run=dry_run))
            if not dry_run:
                await in_thread(kits.drop_copies, repository, holdings.names())
            return report

    async def _join_twins(self) -> None:
        repository, layers = self._node.repository, self._node.layers
        if isinstance(repository.objects, Directory):
            twins = await in_thread(Twins, repository, repository.objects, layers.directory)
            with suppress(NoSpace):  # The collection that follows may make room.
                for layer in await in_thread(twins.candidates):
                    with layers.lease((layer,)):
                        await in_thread(twins.join, layer)

    async def forget(self, node_id: str) -> None:
        """Give up what a node that will never return has held."""
        objects, key = self._node.repository.objects, garbage.holding_key(node_id)
        if node_id == self._node.holdings.node_id:
            raise Conflict(f"node {node_id!r} is this one, which is running")
        if key not in await in_thread(objects.list, "nodes"):
            raise NotFound(f"the repository knows no node {node_id!r}")
        await in_thread(objects.delete, key)

    async def _expire(self) -> None:
        node = self._node
        before = time.time() - node.config.snapshot.unnamed_expiry_secs
        for each in list(node.catalog.templates.values()):
            if each.team and each.sandbox_id and not each.name and each.created_at < before:
                with suppress(NotFound):
                    await node.templates.ask(catalog.Delete(each.team, each.id))
