"""The part of the home's disk that files which the node could do without may take."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agentenv.storage.database import free_bytes


class Room:
    def __init__(self, home: Path, free_bytes_min: int) -> None:
        self._home, self._free_bytes_min = home, free_bytes_min
        self._promised_bytes = 0

    @contextmanager
    def claim(self, size_bytes: int) -> Iterator[bool]:
        """Whether a file of that size fits. If so, no other claim gets its space while the block writes it."""
        fits = free_bytes(self._home) - self._promised_bytes - size_bytes >= self._free_bytes_min
        self._promised_bytes += size_bytes * fits
        try:
            yield fits
        finally:
            self._promised_bytes -= size_bytes * fits
