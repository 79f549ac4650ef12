"""A command's output, addressed by offset. No I/O happens here."""

from bisect import bisect_right

from agentenv.guest import wire

CHUNK_OVERHEAD_BYTES = 160  # What a chunk costs beyond its data, so that many tiny ones are bounded too.
_JOINED_BYTES_MAX = 4096


class OutputLog:
    def __init__(self) -> None:
        self._chunks: list[tuple[wire.Stream, bytes]] = []
        self._offsets = [0]  # Where each chunk starts, and then where the last one ends.
        self.cost = 0  # In bytes of memory.

    @property
    def start(self) -> int:
        return self._offsets[0]

    @property
    def end(self) -> int:
        return self._offsets[-1]

    def append(self, stream: wire.Stream, data: bytes) -> None:
        chunks, size = self._chunks, len(data)
        self.cost += size
        if chunks and chunks[-1][0] == stream and len(chunks[-1][1]) + size <= _JOINED_BYTES_MAX:
            chunks[-1] = (stream, chunks[-1][1] + data)
            self._offsets[-1] += size
        else:
            chunks.append((stream, data))
            self._offsets.append(self._offsets[-1] + size)
            self.cost += CHUNK_OVERHEAD_BYTES

    def read(self, offset: int, cost_max: int) -> tuple[int, int, list[tuple[wire.Stream, bytes]]]:
        """Return the start, end and chunks of a run from `offset`, or from the oldest byte kept if that is later."""
        start = end = max(offset, self._offsets[0])
        index = bisect_right(self._offsets, start) - 1
        run = []
        while index < len(self._chunks) and cost_max > 0:
            stream, data = self._chunks[index]
            skipped = end - self._offsets[index]
            data = data[skipped : skipped + cost_max]
            run.append((stream, data))
            end += len(data)
            cost_max -= len(data) + CHUNK_OVERHEAD_BYTES
            index += 1
        return start, end, run

    def shed(self, cost_max: int, keep_from: int) -> None:
        """Drop the oldest chunks until the rest cost at most `cost_max`, but no byte at or after `keep_from`."""
        count = 0
        while self.cost > cost_max and count < len(self._chunks) and self._offsets[count + 1] <= keep_from:
            self.cost -= len(self._chunks[count][1]) + CHUNK_OVERHEAD_BYTES
            count += 1
        del self._chunks[:count], self._offsets[:count]
        if self.cost > cost_max and (size := keep_from - self.start) > 0:
            stream, data = self._chunks[0]
            self._chunks[0] = (stream, data[size:])
            self._offsets[0] = keep_from
            self.cost -= size
