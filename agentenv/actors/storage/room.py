"""The part of the home's disk that files which the node could do without may take."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agentenv.storage.cache import headroom_bytes
from agentenv.storage.database import free_bytes


class Room:
    def __init__(self, home: Path, free_bytes_min: int) -> None:
        self._home, self._free_bytes_min = home, free_bytes_min
        self._promised_bytes = 0

    def is_used_up(self) -> bool:
        return free_bytes(self._home) < self._free_bytes_min

    def missing_bytes(self) -> int:
        """How much caches should give up, so that they are not why new sandboxes are refused. It may be negative."""
        return self._free_bytes_min + headroom_bytes(os.statvfs(self._home)) - free_bytes(self._home)

    @contextmanager
    def claim(self, size_bytes: int) -> Iterator[bool]:
        """Whether a file of that size fits. If so, no other claim gets its space while the block writes it."""
        fits = free_bytes(self._home) - self._promised_bytes - size_bytes >= self._free_bytes_min
        self._promised_bytes += size_bytes * fits
        try:
            yield fits
        finally:
            self._promised_bytes -= size_bytes * fits
