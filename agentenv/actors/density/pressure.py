"""The actor that makes room when memory is short, so that the host's OOM killer never has to.

It gives up what costs least first: pools and frozen VMs, then idle sandboxes, least lately used first. If working
guests still grow into the reserve, the largest are spilled: their memory becomes a file, which can be paged.
"""

import math
import os
from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple

import structlog
import trio

from agentenv.actors.node import Node
from agentenv.actors.sandbox import Sink
from agentenv.errors import AgentEnvError
from agentenv.model import Sandbox
from agentenv.supervisor import Mailbox
from agentenv.vmm.host_memory import private_mib

# As shares of the reserve.
COMFORT = 1.5  # Room is made up to this, so that most starts need not wait.
DANGER = 0.5

GROWTH_MIB_PER_SECOND = 1024 * (os.cpu_count() or 1)  # The fastest that guests can write to fresh pages.
ROUND_SECONDS_MIN, ROUND_SECONDS_MAX = 0.05, 1.0
PARKINGS_AT_ONCE = 4 * (os.cpu_count() or 1)
CALM_SECONDS = 30  # With no shortage for this long, pools may fill again.
# A guest or an actor that hangs must not keep the others from being asked.
COUNTED_SECONDS = 5
DISTRUST_SECONDS = 60  # After a failure, what it would give back is not counted on.
RETRY_SECONDS = 1  # Nor is it asked again sooner, even in danger.

log = structlog.get_logger()


class _Asking(NamedTuple):
    """The last time that a sandbox was asked for its memory, unless it gave it."""

    state: Literal["open", "refused", "failed"]
    since: float
    mib: int = 0  # That it is expected to give back.

    def is_within(self, state: str, seconds: float) -> bool:
        return self.state == state and trio.current_time() < self.since + seconds


_NEVER = _Asking("refused", -math.inf)


class Pressure:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._asked: dict[str, _Asking] = {}
        self.counts: Counter[str] = Counter()  # By "dropped", "parked" and "spilled".
        node.supervisor.child("pressure", self._run)

    async def _run(self, mailbox: Mailbox[None]) -> None:
        admission, restorer = self._node.admission, self._node.restorer
        calm_at = limits_at = 0.0
        self._asked.clear()
        mailbox.ready()
        async with trio.open_nursery() as self._nursery:
            while True:
                now, admission.has_to_wait = trio.current_time(), trio.Event()
                if now >= limits_at:
                    admission.memory.read_limits()
                    limits_at = now + ROUND_SECONDS_MAX
                memory = admission.let_in()
                available, reserve = memory.available_mib, admission.reserve_mib(memory)
                short = reserve * COMFORT + admission.promised_mib + admission.wanted_mib - available
                if short > 0:
                    calm_at = now + CALM_SECONDS
                    self._relieve(short, reserve - available if available < reserve * DANGER else 0)
                restorer.allow_pools(now >= calm_at and not admission.is_draining)
                await trio.sleep(ROUND_SECONDS_MIN)
                seconds = 0 if short > 0 else (available - reserve * DANGER) / GROWTH_MIB_PER_SECOND
                with trio.move_on_after(min(seconds, ROUND_SECONDS_MAX)):
                    await admission.has_to_wait.wait()

    def _relieve(self, short_mib: float, overdue_mib: float) -> None:
        node, idle_seconds_min = self._node, self._node.config.orchestrator.park_after_idle_secs
        self._forget_those_with_no_vm()
        records = (node.records.sandboxes.get(each) for each in node.activity.with_vms() if self._may_ask(each))
        with_vms = [each for each in records if each and each.vm]
        frozen = [each for each in with_vms if not each.is_awake]
        awake = [each for each in with_vms if each.is_awake]
        idle_for = {each.id: node.activity.idle_seconds(each.id) for each in awake if each.settings.team}
        idle = [each for each in awake if idle_for.get(each.id, -1) >= idle_seconds_min]
        idle.sort(key=lambda each: -idle_for[each.id])
        rested_since = trio.current_time() - max(RETRY_SECONDS, idle_seconds_min)
        if overdue_mib > self._expected_mib():  # Each is stopped first thing, so asking many at once ends their growth.
            self._sink(sorted(awake, key=_size_mib, reverse=True), overdue_mib, even_if_busy=True)
        if not node.restorer.has_pools:  # Those go first, and may be enough.
            willing = [each for each in (*frozen, *idle) if self._asked.get(each.id, _NEVER).since <= rested_since]
            turns = PARKINGS_AT_ONCE - sum(each.state == "open" for each in self._asked.values())
            self._sink(willing[: max(0, turns)], short_mib, even_if_busy=False)

    def _forget_those_with_no_vm(self) -> None:
        for sandbox_id in self._asked.keys() - self._node.activity.with_vms():
            if self._asked[sandbox_id].state != "open":
                del self._asked[sandbox_id]

    def _may_ask(self, sandbox_id: str) -> bool:
        last = self._asked.get(sandbox_id, _NEVER)
        return last.state != "open" and not last.is_within("failed", RETRY_SECONDS)

    def _expected_mib(self) -> int:
        return sum(each.mib for each in self._asked.values() if each.is_within("open", COUNTED_SECONDS))

    def _sink(self, sandboxes: Iterable[Sandbox], mib: float, *, even_if_busy: bool) -> None:
        mib -= self._expected_mib()
        for each in sandboxes:
            if mib <= 0:
                return
            expected = 0 if self._asked.get(each.id, _NEVER).is_within("failed", DISTRUST_SECONDS) else _size_mib(each)
            self._asked[each.id] = _Asking("open", trio.current_time(), expected)
            self._nursery.start_soon(self._ask, each.id, Sink(even_if_busy))
            mib -= expected

    async def _ask(self, sandbox_id: str, request: Sink) -> None:
        try:
            outcome = await self._node.sandbox(sandbox_id).ask(request)
        except AgentEnvError as error:
            log.warning("cannot free a sandbox's memory", sandbox=sandbox_id, error=str(error))
            self._asked[sandbox_id] = _Asking("failed", trio.current_time())
            return
        if outcome:
            self.counts[outcome] += 1
            del self._asked[sandbox_id]
        else:
            self._asked[sandbox_id] = _Asking("refused", trio.current_time())


def _size_mib(sandbox: Sandbox) -> int:
    return private_mib(sandbox.vm.pid) if sandbox.vm else 0
