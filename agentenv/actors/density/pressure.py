"""The actor that makes room when memory is short, so that the host's OOM killer never has to.

It gives up what costs least first: pools and frozen VMs, then idle sandboxes, least lately used first. If working
guests still grow into the reserve, the largest are spilled: their memory becomes a file, which can be paged.
That takes seconds, in which the `brake` keeps the others from growing.
"""

import math
import os
from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple

import structlog
import trio

from agentenv.actors.density.brake import Brake
from agentenv.actors.node import Node
from agentenv.actors.sandbox import Sink
from agentenv.errors import AgentEnvError
from agentenv.model import Sandbox
from agentenv.supervisor import Mailbox
from agentenv.vmm.host_memory import private_mib

# As shares of the reserve.
COMFORT = 1.5  # Room is made up to this, so that most starts need not wait.
DANGER = 0.5
LAST = 0.125  # Below this not even a guest that is to be spilled may grow: it may never come to rest.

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
        self._asked.clear()
        self._brake = Brake(self._node)
        mailbox.ready()
        try:
            async with trio.open_nursery() as self._nursery:
                await self._keep_room()
        finally:
            self._brake.release_all()

    async def _keep_room(self) -> None:
        admission, restorer = self._node.admission, self._node.restorer
        calm_at = limits_at = 0.0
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
            self._curb_growth(available, reserve)
            restorer.allow_pools(now >= calm_at and not admission.is_draining)
            await trio.sleep(ROUND_SECONDS_MIN)
            seconds = 0 if short > 0 else (available - reserve * DANGER) / GROWTH_MIB_PER_SECOND
            with trio.move_on_after(min(seconds, ROUND_SECONDS_MAX)):
                await admission.has_to_wait.wait()

    def _relieve(self, short_mib: float, overdue_mib: float) -> None:
        node, idle_seconds_min = self._node, self._node.config.orchestrator.park_after_idle_secs
        self._forget_those_with_no_vm()
        with_vms = [each for each in self._with_vms() if self._may_ask(each.id)]
        frozen = [each for each in with_vms if not each.is_awake]
        awake = [each for each in with_vms if each.is_awake]
        idle_for = {each.id: node.activity.idle_seconds(each.id) for each in awake if each.settings.team}
        idle = [each for each in awake if idle_for.get(each.id, -1) >= idle_seconds_min]
        idle.sort(key=lambda each: -idle_for[each.id])
        rested_since = trio.current_time() - max(RETRY_SECONDS, idle_seconds_min)
        if overdue_mib > self._expected_mib():  # Each is stopped first thing, so asking many at once ends their growth.
            self._sink(sorted(awake, key=_size_mib, reverse=True), overdue_mib, even_if_busy=True)
        if not node.restorer.has_pools:  # Those go first, and may be enough.
            rested = (each for each in (*frozen, *idle) if self._asked.get(each.id, _NEVER).since <= rested_since)
            willing = [each for each in rested if not self._brake.holds(each.id)]
            turns = PARKINGS_AT_ONCE - sum(each.state == "open" for each in self._asked.values())
            self._sink(willing[: max(0, turns)], short_mib, even_if_busy=False)

    def _curb_growth(self, available_mib: int, reserve_mib: int) -> None:
        is_in_danger = available_mib < reserve_mib * DANGER
        awake = [each for each in self._with_vms() if each.is_awake] if available_mib < reserve_mib else []
        if is_in_danger:  # One that is asked for its memory must run, to bring its guest to rest.
            is_last = available_mib < reserve_mib * LAST
            self._brake.hold_those_that_grow(each for each in awake if is_last or not self._is_open(each.id))
        else:
            self._brake.watch(awake)
        self._brake.release_all(only_overdue=is_in_danger)

    def _with_vms(self) -> list[Sandbox]:
        records = map(self._node.records.sandboxes.get, self._node.activity.with_vms())
        return [each for each in records if each and each.vm]

    def _forget_those_with_no_vm(self) -> None:
        for sandbox_id in self._asked.keys() - self._node.activity.with_vms():
            if not self._is_open(sandbox_id):
                del self._asked[sandbox_id]

    def _is_open(self, sandbox_id: str) -> bool:
        return self._asked.get(sandbox_id, _NEVER).state == "open"

    def _may_ask(self, sandbox_id: str) -> bool:
        has_just_failed = self._asked.get(sandbox_id, _NEVER).is_within("failed", RETRY_SECONDS)
        return not self._is_open(sandbox_id) and not has_just_failed

    def _expected_mib(self) -> int:
        return sum(each.mib for each in self._asked.values() if each.is_within("open", COUNTED_SECONDS))

    def _sink(self, sandboxes: Iterable[Sandbox], mib: float, *, even_if_busy: bool) -> None:
        mib -= self._expected_mib()
        for each in sandboxes:
            if mib <= 0:
                return
            expected = 0 if self._asked.get(each.id, _NEVER).is_within("failed", DISTRUST_SECONDS) else _size_mib(each)
            self._asked[each.id] = _Asking("open", trio.current_time(), expected)
            self._brake.release(each.id)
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
