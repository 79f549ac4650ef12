"""Keeps the fleet's bindings in step with this node's records. Every write of a record passes here.

A node binds only what it has to itself. Two bindings must be made before their record: `running` before a guest runs,
and `paused` before an offer. So a sandbox that is bound as running can be nowhere else. All others may come late.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakValueDictionary

import structlog
import trio
from msgspec.structs import replace

from agentenv.actors.node import Node
from agentenv.actors.quotas import check
from agentenv.actors.sandbox import Kill
from agentenv.actors.vm import host_name
from agentenv.cluster.protocol import Bind, Binding, Limits
from agentenv.cluster.rpc import Schedulers
from agentenv.errors import AgentEnvError, Conflict, NotFound, Unavailable
from agentenv.model import Ending, Sandbox
from agentenv.tasks import for_each
from agentenv.vmm import process

BINDS_AT_ONCE = 16
LATE_BIND_SECONDS = 2  # A pause or a kill waits no longer for its binding.
ENDINGS_REBOUND = 256  # The latest, whose bindings a crash may have cut off.

_WORDS = {
    "running_sandboxes": "sandboxes",
    "running_memory_mib": "MiB of sandbox memory",
    "sandboxes": "sandboxes, paused ones included",
}

log = structlog.get_logger()


def lost_ending(node: str) -> Ending:
    return Ending("node_lost", f"its node {node!r} was lost while it ran", time.time())


def has_moved(sandbox: Sandbox | None) -> bool:
    return bool(sandbox and sandbox.ending and sandbox.ending.reason == "moved")


def is_ours_alone(sandbox: Sandbox | None) -> bool:
    return bool(sandbox and not sandbox.offer and not has_moved(sandbox))


class Bindings:
    def __init__(self, node: Node, name: str, schedulers: Schedulers, has_lease: Callable[[], bool]) -> None:
        self._node, self._name, self._schedulers, self._has_lease = node, name, schedulers, has_lease
        self._unsure: dict[str, str] = {}  # The team of each sandbox whose binding may differ from its record.
        self._lost: set[str] = set()
        self._locks: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()
        self._epoch = 0
        self._lapses, self._lapses_settled = 0, -1

    @property
    def is_settled(self) -> bool:
        """Whether all that were called lost while the node had no lease have been ended."""
        return self._lapses == self._lapses_settled

    def note_lapse(self) -> None:
        self._lapses += 1

    async def write(self, new: Sandbox) -> None:
        records, team = self._node.records, new.settings.team
        new = replace(new, started_at=round(new.started_at, 6))  # As clients see it, since gateways page by that.
        if new.ending and new.id in self._lost:
            new = replace(new, ending=lost_ending(self._name))
        if not team:  # A builder, which no request can name.
            return await records.store(new)
        async with self._locks.setdefault(new.id, trio.Lock()):
            old = records.table.get(new.id)
            if new.state == "running" and not (old and old.state == "running"):
                return await self._claim(new, is_new=old is None)
            if old and new.instance != old.instance and new.is_awake:  # It wakes or is rolled back, on a new VM.
                self._check_lease()
            if new.offer == "begun" and (new.id in self._unsure or not self._has_lease()):
                await self._bind_first(new)
                self._unsure.pop(new.id, None)
            if rebinds := is_ours_alone(new) and not (old and is_ours_alone(old) and old.state == new.state):
                self._unsure[new.id] = team
            await records.store(new)
            # A pause that still has its VM was made and bound here, so taking it back need not wait for a binding.
            if rebinds and not (old and old.offer and new.vm and new.state == "paused"):
                await self._bind_late(new.id)
        return None

    async def settle(self) -> None:
        """Make the bindings that are late, and after a lapse of the lease all of them."""
        lapses, records = self._lapses, self._node.records.table.all()
        waiting = dict(self._unsure)
        if not self.is_settled:
            ended = sorted(
                (each for each in records if each.ending), key=lambda each: (each.ending and each.ending.at) or 0
            )
            chosen = (*(each for each in records if not each.ending), *ended[-ENDINGS_REBOUND:])
            waiting |= {each.id: each.settings.team for each in chosen if each.settings.team}

        async def bind(sandbox_id: str) -> None:
            async with self._locks.setdefault(sandbox_id, trio.Lock()):
                await self._bind_record(sandbox_id, waiting[sandbox_id])

        await for_each(waiting, bind, at_once=min(BINDS_AT_ONCE, len(waiting)))
        for sandbox_id in list(self._lost):
            await self._end_lost(sandbox_id)
        self._lapses_settled = lapses

    def _check_lease(self) -> None:
        if not self._has_lease():
            raise Unavailable(f"node {self._name!r} has no lease from a scheduler")

    async def _claim(self, sandbox: Sandbox, *, is_new: bool) -> None:
        team = self._unsure[sandbox.id] = sandbox.settings.team
        limits = None
        if quota := self._node.accounts.quotas.get(team):
            limits = Limits(quota.running_sandboxes, quota.running_memory_mib, quota.sandboxes if is_new else None)
        try:
            await self._bind_first(sandbox, is_new=is_new, limits=limits)
            await self._node.records.store(sandbox)
        except AgentEnvError:
            await self._bind_late(sandbox.id)
            raise
        self._unsure.pop(sandbox.id, None)

    async def _bind_first(self, sandbox: Sandbox, *, is_new: bool = False, limits: Limits | None = None) -> None:
        self._check_lease()
        binding = await self._bind(sandbox.id, sandbox.settings.team, sandbox, is_new=is_new, limits=limits)
        if is_new and (binding.node != self._name or binding.state == "lost"):
            raise Conflict("the sandbox that this Idempotency-Key made has ended; use a new key")
        if binding.state == "lost":
            raise NotFound(f"sandbox {sandbox.id!r} was not found: {lost_ending(binding.node).message}")

    async def _bind_late(self, sandbox_id: str) -> None:
        if self._has_lease():
            with trio.move_on_after(LATE_BIND_SECONDS), suppress(AgentEnvError):
                await self._bind_record(sandbox_id, self._unsure[sandbox_id])

    async def _bind_record(self, sandbox_id: str, team: str) -> None:
        sandbox = self._node.records.table.get(sandbox_id)
        if not sandbox or is_ours_alone(sandbox):
            # An old ending yields too: its Idempotency-Key may since have made a sandbox with that id elsewhere.
            yields = not sandbox or bool(sandbox.ending and sandbox_id not in self._unsure)
            await self._bind(sandbox_id, team, sandbox, is_new=yields)
        self._unsure.pop(sandbox_id, None)

    async def _bind(
        self, sandbox_id: str, team: str, sandbox: Sandbox | None, *, is_new: bool, limits: Limits | None = None
    ) -> Binding:
        state = sandbox.state if sandbox and sandbox.state != "starting" else "ended"
        memory_mib = sandbox.snapshot.machine.memory_mib if sandbox else 0
        while True:
            self._epoch = max(self._epoch + 1, time.time_ns())
            wanted = Binding(
                node=self._name, home=self._node.holdings.node_id, team=team, state=state, epoch=self._epoch
            )
            bound = await self._schedulers.ask(Bind(sandbox_id, wanted, memory_mib, is_new, limits))
            if bound.over:
                limit = getattr(limits, bound.over)
                check(team, _WORDS[bound.over], limit + 1, limit)
            if bound.binding.state == "lost" and state != "ended" and not is_new:
                self._lost.add(sandbox_id)
            if (
                bound.binding == wanted
                or bound.binding.state == "lost"
                or (is_new and bound.binding.node != self._name)
            ):
                return bound.binding
            self._epoch = max(self._epoch, bound.binding.epoch)  # The clock of its last node is ahead of ours.

    async def _end_lost(self, sandbox_id: str) -> None:
        if sandbox := self._node.records.sandboxes.get(sandbox_id):
            log.warning("ending a sandbox that was reported lost", sandbox=sandbox_id)
            if sandbox.vm:  # First, since its actor may be waiting for the stopped VMM to answer.
                await process.end(sandbox.vm.pid, f"{host_name(self._node.config.home)}-{sandbox.vm.id}")
            with suppress(NotFound):
                await self._node.sandbox(sandbox_id).ask(Kill())
        self._lost.discard(sandbox_id)
