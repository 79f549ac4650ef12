"""When clients last used each sandbox that has a VM, and whether its guest is at work."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import trio

from agentenv.errors import AgentEnvError
from agentenv.guest import wire
from agentenv.vmm.channel import Channel

IDLE_ANSWER_SECONDS = 2  # An idle guest answers at once.
WATCH_SECONDS = 0.1


class Activity:
    def __init__(self) -> None:
        self._requests: Counter[str] = Counter()
        self._used_at: dict[str, float] = {}
        self._held_at: dict[str, float] = {}  # When the brake last had it stopped.

    def with_vms(self) -> list[str]:
        return list(self._used_at)

    def note(self, sandbox_id: str) -> None:
        self._used_at[sandbox_id] = trio.current_time()

    def forget(self, sandbox_id: str) -> None:
        self._used_at.pop(sandbox_id, None)
        self._held_at.pop(sandbox_id, None)

    def note_held(self, sandbox_id: str) -> None:
        self._held_at[sandbox_id] = trio.current_time()

    def was_held_since(self, sandbox_id: str, since: float) -> bool:
        return self._held_at.get(sandbox_id, -math.inf) >= since

    @contextmanager
    def using(self, sandbox_id: str) -> Iterator[None]:
        """For the whole of a request that talks to the guest, however quiet."""
        self._requests[sandbox_id] += 1
        try:
            yield
        finally:
            self._requests[sandbox_id] -= 1
            if not self._requests[sandbox_id]:
                del self._requests[sandbox_id]
            if sandbox_id in self._used_at:
                self.note(sandbox_id)

    def idle_seconds(self, sandbox_id: str) -> float:
        if sandbox_id in self._requests:
            return -math.inf
        return trio.current_time() - self._used_at.get(sandbox_id, math.inf)


async def is_at_rest(guest: Channel) -> bool:
    """Asks twice: the guest averages its CPU use since it was last asked, and that may be hours ago."""
    with trio.move_on_after(IDLE_ANSWER_SECONDS), suppress(AgentEnvError):
        await guest.call(wire.CheckIdle(), wire.Done)
        await trio.sleep(WATCH_SECONDS)
        await guest.call(wire.CheckIdle(), wire.Done)
        return True
    return False
