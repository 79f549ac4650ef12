"""The agent's one thread: descriptors, timers, and long jobs cut into steps."""

import bisect
import itertools
import select
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NoReturn

from agentenv.guest.failures import report

SLICE_SECONDS = 0.005  # How long a job may keep everything else waiting.
_EVENTS_MAX = 64
_SLEEP_SECONDS_MAX = 7 * 24 * 3600  # epoll takes milliseconds in 32 bits.

Timer = tuple[float, int, Callable[[], None]]
Job = Iterator[None]  # Yields wherever it can be interrupted.


class Loop:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._callbacks: dict[int, Callable[[int], None]] = {}
        self._timers: list[Timer] = []  # Soonest first.
        self._timer_ids = itertools.count()
        self._jobs: deque[Job] = deque()

    def watch(self, fd: int, events: int, callback: Callable[[int], None]) -> None:
        """The callback must bear a false alarm: its number may be reused while an event is on its way."""
        if fd in self._callbacks:
            self._epoll.modify(fd, events)
        else:
            self._epoll.register(fd, events)
        self._callbacks[fd] = callback

    def unwatch(self, fd: int) -> None:
        if self._callbacks.pop(fd, None):
            self._epoll.unregister(fd)

    def call_later(self, seconds: float, callback: Callable[[], None]) -> Timer:
        timer = (time.monotonic() + seconds, next(self._timer_ids), callback)
        bisect.insort(self._timers, timer)
        return timer

    def cancel(self, timer: Timer) -> None:
        index = bisect.bisect_left(self._timers, timer)
        if index < len(self._timers) and self._timers[index] is timer:
            del self._timers[index]

    def start(self, job: Job) -> None:
        """Run the first slice now, so that a short job is over before the next request is looked at."""
        end = time.monotonic() + SLICE_SECONDS
        for _ in job:
            if time.monotonic() > end:
                self._jobs.append(job)
                return

    def run(self, before_waiting: Callable[[], None]) -> NoReturn:
        while True:
            try:
                before_waiting()
                self.turn()
            except Exception as error:  # The kernel panics if PID 1 ends.
                report(error)

    def turn(self) -> None:
        timers, seconds = self._timers, None
        if self._jobs:
            seconds = 0.0
        elif timers:
            seconds = min(max(timers[0][0] - time.monotonic(), 0.0), _SLEEP_SECONDS_MAX)
        for fd, events in self._epoll.poll(seconds, _EVENTS_MAX):
            if callback := self._callbacks.get(fd):
                try:
                    callback(events)
                except Exception as error:  # The other events of this turn must not be lost.
                    report(error)
        while timers and timers[0][0] <= time.monotonic():
            timers.pop(0)[2]()
        if self._jobs:
            self.start(self._jobs.popleft())
