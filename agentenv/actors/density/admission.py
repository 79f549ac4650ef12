"""The queue for memory. Every new VM passes it; `pressure` makes room for those that wait."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import trio

from agentenv.config import OrchestratorConfig
from agentenv.errors import Busy, Unavailable
from agentenv.model import Snapshot
from agentenv.vmm.host_memory import HostMemory, Memory

CLONE_MIB = 64  # What a restored VM will have taken after its first command.
BOOT_MIB = 256
RESERVE_SHARE = 0.04  # Of the node's memory, since a larger node has more guests that can grow at once.
WAKE_RESERVE_SHARE = 0.75  # Of the reserve, that a sandbox whose client thinks it is running must leave.
WAKE_SECONDS_MAX = 55  # Just under the stock clients' own limit.


class NoMemory(Busy):
    pass


class _Ticket:
    def __init__(self, mib: int, *, is_new: bool) -> None:
        self.mib, self.is_new = mib, is_new
        self.granted = trio.Event()


class Admission:
    def __init__(self, config: OrchestratorConfig, memory: HostMemory) -> None:
        self._config, self.memory = config, memory
        self._queue: list[_Ticket] = []
        self.promised_mib = 0  # To VMs that are starting, and so do not show in a measurement yet.
        self.has_to_wait = trio.Event()  # `pressure` replaces it.
        self.is_draining = False
        self.guests_may_run: Callable[[], bool] = lambda: True  # A fleet stops them while the node has no lease.
        self.refusals = 0
        self._measured = memory.measure()

    @property
    def waiting(self) -> int:
        return len(self._queue)

    @property
    def wanted_mib(self) -> int:
        return sum(ticket.mib for ticket in self._queue)

    def reserve_mib(self, memory: Memory) -> int:
        return max(self._config.min_available_memory_mib, int(memory.total_mib * RESERVE_SHARE))

    def spare_mib(self) -> int:
        """Measured now, less the reserve and what those in the queue want."""
        memory = self.memory.measure()
        return memory.available_mib - self.reserve_mib(memory) - self.wanted_mib

    def check_open(self) -> None:
        if self.is_draining:
            raise Unavailable("this node is draining, and starts no sandbox")

    @property
    def could_wake_one(self) -> bool:
        """Without waiting, by the last measurement."""
        return self._fits(_Ticket(CLONE_MIB, is_new=False))

    @asynccontextmanager
    async def room_for(self, snapshot: Snapshot, *, is_new: bool, may_wait: bool = True) -> AsyncIterator[None]:
        """Wait for memory. One that is not new is running as its client sees it, and goes first."""
        ticket = _Ticket(CLONE_MIB if snapshot.memory else BOOT_MIB, is_new=is_new)
        self._queue.append(ticket)
        try:
            self.let_in()
            if not ticket.granted.is_set():
                if not may_wait:
                    raise self._refusal("none came free for the request before this one")
                await self._wait(ticket)
            yield
        finally:
            if ticket.granted.is_set():
                self.promised_mib -= ticket.mib
            else:
                self._queue.remove(ticket)

    def let_in(self) -> Memory:
        """As many as now fit, in order."""
        self._measured = self.memory.measure()
        self._queue.sort(key=lambda ticket: ticket.is_new)
        while self._queue and self._fits(self._queue[0]):
            first = self._queue.pop(0)
            self.promised_mib += first.mib
            first.granted.set()
        return self._measured

    def _fits(self, ticket: _Ticket) -> bool:
        left = self._measured.available_mib - self.promised_mib - ticket.mib
        return left >= self.reserve_mib(self._measured) * (1 if ticket.is_new else WAKE_RESERVE_SHARE)

    async def _wait(self, ticket: _Ticket) -> None:
        self.has_to_wait.set()
        if ticket.is_new and self.waiting > self._config.admission_queue_max:
            raise self._refusal(f"{self._config.admission_queue_max} sandboxes are already waiting for it")
        seconds = self._config.admission_wait_secs if ticket.is_new else WAKE_SECONDS_MAX
        with trio.move_on_after(seconds):
            await ticket.granted.wait()
        if not ticket.granted.is_set():
            raise self._refusal(f"none came free in {seconds:g} s")

    def _refusal(self, why: str) -> NoMemory:
        self.refusals += 1
        return NoMemory(
            f"the node has no memory to spare, and {why} (see orchestrator.min_available_memory_mib); "
            "retry, or pause or kill some sandboxes"
        )
