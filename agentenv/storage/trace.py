"""Which parts of a device are read, in the order of their first use."""

from agentenv.storage.protocol import Trace

GRAIN_BYTES = 32 << 10
GRAINS_MAX = 1 << 16  # Later ones are left out.


class Recording:
    def __init__(self) -> None:
        self._grains: dict[int, None] = {}

    def note(self, offset: int, size: int) -> None:
        if len(self._grains) < GRAINS_MAX:
            self._grains.update(dict.fromkeys(range(offset // GRAIN_BYTES, -(-(offset + size) // GRAIN_BYTES))))

    def trace(self) -> Trace:
        ranges: list[tuple[int, int]] = []
        for grain in self._grains:
            if ranges and sum(ranges[-1]) == grain * GRAIN_BYTES:
                ranges[-1] = ranges[-1][0], ranges[-1][1] + GRAIN_BYTES
            else:
                ranges.append((grain * GRAIN_BYTES, GRAIN_BYTES))
        return tuple(ranges)
