"""Guests' writes that wait for room on the host's disk.

An I/O error would be final: the guest's kernel drops the data, and nobody would know that the host was to blame.
"""

import errno
import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from agentenv import full_disk
from agentenv.storage.upper import LimitReached

RETRY_SECONDS = 0.25

log = logging.getLogger(__name__)

Done = Callable[[Exception | None], None]


class _Write(NamedTuple):
    owner: int
    attempt: Callable[[], None]
    done: Done


def is_worth_waiting(error: Exception) -> bool:
    """Freeing the host's space does nothing for a device's own limit, or for a file that can grow no larger."""
    is_for_good = isinstance(error, LimitReached) or getattr(error, "errno", None) == errno.EFBIG
    return full_disk.is_cause_of(error) and not is_for_good


class WaitingWrites:
    """Call `retry_at_intervals` while there are any. The guests' own queues bound their number."""

    def __init__(self) -> None:
        self._writes: list[_Write] = []
        self._next_round = 0.0

    def __len__(self) -> int:
        return len(self._writes)

    def add(self, owner: int, attempt: Callable[[], None], done: Done) -> None:
        if not self._writes:
            log.warning("the disk is full; guests' writes wait for room")
        self._writes.append(_Write(owner, attempt, done))

    def retry_at_intervals(self) -> None:
        if time.monotonic() < self._next_round:
            return
        self._next_round = time.monotonic() + RETRY_SECONDS
        while self._writes:
            failure = None
            try:
                self._writes[0].attempt()
            except Exception as error:
                if is_worth_waiting(error):
                    return
                failure = error
            self._writes.pop(0).done(failure)

    def abandon(self, owner: int) -> None:
        """A process cannot even die while it waits for a write."""
        abandoned = [write for write in self._writes if write.owner == owner]
        self._writes = [write for write in self._writes if write.owner != owner]
        for write in abandoned:
            write.done(OSError(errno.ENXIO, "the device was removed"))
