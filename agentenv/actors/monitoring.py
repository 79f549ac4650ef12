"""The actor that keeps each sandbox's recent use of CPU, memory and disk.

Asking a guest wakes it, so one that is idle is left alone unless somebody wants its figures. Whether it is idle shows
in its VMM's CPU time, which the host knows.
"""

import time
from collections import deque
from contextlib import suppress
from functools import partial

import psutil
import trio
from msgspec import Struct

from agentenv.actors.node import Node
from agentenv.actors.sandbox import OpenGuest
from agentenv.errors import AgentEnvError
from agentenv.guest import wire
from agentenv.supervisor import Mailbox, Message
from agentenv.tasks import gather, in_thread
from agentenv.vmm.channel import Pending

ROUND_SECONDS = 5
BUSY_CORES = 0.05  # A VMM that used more than this over a round is busy.
FRESH_SECONDS = 1  # A reader gets no new sample while the last is younger.
FIRST_SPAN_SECONDS = 0.25  # CPU use is a difference, so a first sample takes two readings.
ANSWER_SECONDS_MAX = 5
SAMPLES_MAX = 720
SAMPLE_SECONDS_KEPT = 3600


class Sample(Struct, frozen=True, gc=False):
    at: float
    cpu_percent: float  # Of all its CPUs, since the sample before.
    usage: wire.Usage


class Read(Message["Read", list[Sample]], frozen=True):
    """Oldest first. A running sandbox is measured now, if it answers in time. A paused one stays paused."""

    sandbox_id: str


class Monitoring:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._meters: dict[str, _Meter] = {}
        self.host_cpu_percent = 0.0  # Over the last round.
        self.address = node.supervisor.child("monitoring", self._run)

    async def _run(self, mailbox: Mailbox[Read]) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._sample_the_busy)
            await mailbox.answer_concurrently(self._read)

    async def _read(self, request: Read) -> list[Sample]:
        meter = self._meter(request.sandbox_id)
        await meter.sample()
        return list(meter.samples)

    def _meter(self, sandbox_id: str) -> "_Meter":
        if sandbox_id not in self._meters:
            self._meters[sandbox_id] = _Meter(self._node, sandbox_id)
        return self._meters[sandbox_id]

    async def _sample_the_busy(self) -> None:
        before: dict[int, float] = {}
        were_busy: set[str] = set()
        while True:
            self.host_cpu_percent = psutil.cpu_percent()
            running = {each.vm.pid: each.id for each in self._node.records.table.all() if each.vm and each.is_awake}
            now = await in_thread(_cpu_seconds, list(running))
            busy = {running[pid] for pid in now.keys() & before if now[pid] - before[pid] > BUSY_CORES * ROUND_SECONDS}
            # One sample more after the work ends, so that the history shows the fall.
            await gather(partial(trio.sleep, ROUND_SECONDS), *(self._meter(each).sample for each in busy | were_busy))
            before, were_busy = now, busy
            self._forget_the_old()

    def _forget_the_old(self) -> None:
        oldest = time.time() - SAMPLE_SECONDS_KEPT
        for sandbox_id, meter in list(self._meters.items()):
            while meter.samples and meter.samples[0].at < oldest:
                meter.samples.popleft()
            sandbox = self._node.records.sandboxes.get(sandbox_id)
            if sandbox is None or (sandbox.state == "paused" and not meter.samples):
                del self._meters[sandbox_id]


class _Meter:
    def __init__(self, node: Node, sandbox_id: str) -> None:
        self._node, self._id = node, sandbox_id
        self.samples: deque[Sample] = deque(maxlen=SAMPLES_MAX)
        self._last: tuple[str, wire.Usage] | None = None  # With the instance, since a reboot resets the counters.
        self._unanswered: Pending[wire.Usage] | None = None
        self._sampling: trio.Event | None = None

    async def sample(self) -> None:
        """Add a sample if one is due and can be had. Those who come meanwhile share it."""
        sandbox = self._node.records.sandboxes.get(self._id)
        is_fresh = self.samples and 0 <= time.time() - self.samples[-1].at < FRESH_SECONDS
        if self._sampling:
            await self._sampling.wait()
        elif sandbox and sandbox.is_awake and not is_fresh:
            self._sampling = done = trio.Event()
            try:
                with trio.move_on_after(ANSWER_SECONDS_MAX), suppress(AgentEnvError):
                    await self._add(sandbox.instance)
            finally:
                self._sampling = None
                done.set()

    async def _add(self, instance: str) -> None:
        if self._last and self._last[0] == instance:
            before = self._last[1]
        else:
            before = await self._measure()
            await trio.sleep(FIRST_SPAN_SECONDS)
        usage = await self._measure()
        share = (usage.cpu_busy - before.cpu_busy) / max(1, usage.cpu_total - before.cpu_total)
        self.samples.append(Sample(time.time(), round(100 * min(1, max(0, share)), 2), usage))
        self._last = instance, usage

    async def _measure(self) -> wire.Usage:
        if self._unanswered:  # One at a time, or a silent guest's channel would fill up with these.
            with suppress(AgentEnvError):
                await self._unanswered.answer()
        channel = await self._node.sandbox(self._id).ask(OpenGuest(may_resume=False), seconds=ANSWER_SECONDS_MAX / 2)
        self._unanswered = channel.ask(wire.Measure(), wire.Usage)
        return await self._unanswered.answer()


def _cpu_seconds(pids: list[int]) -> dict[int, float]:
    seconds = {}
    for pid in pids:
        with suppress(psutil.Error):
            times = psutil.Process(pid).cpu_times()
            seconds[pid] = times.user + times.system
    return seconds
