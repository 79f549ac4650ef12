"""When clients last used each sandbox that has a VM."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import trio


class Activity:
    def __init__(self) -> None:
        self._requests: Counter[str] = Counter()
        self._used_at: dict[str, float] = {}

    def note(self, sandbox_id: str) -> None:
        self._used_at[sandbox_id] = trio.current_time()

    def forget(self, sandbox_id: str) -> None:
        self._used_at.pop(sandbox_id, None)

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
