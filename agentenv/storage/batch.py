"""Reads of sealed layers that go to the host's disk together, through an io_uring.

That beats reading one by one only for many small reads that miss the page cache. For cached ones it costs the same.
"""

from pathlib import Path

from agentenv.storage.descriptor import OnMiss
from agentenv.storage.files import Later
from agentenv.storage.layers import Layer
from agentenv.storage.lsmt import SECTOR_BYTES
from agentenv.storage.ring import Ring
from agentenv.storage.stacks import Stacks


class Batch:
    """Between `begin` and `finish`, a read of a `BatchingStacks` layer returns at once and fills its buffer later."""

    def __init__(self) -> None:
        self.ring: Ring | None = None  # While one is open.
        self._sizes: list[int] = []

    def begin(self, ring: Ring) -> None:
        self.ring = ring

    def add(self, fd: int, buffer: memoryview, offset: int) -> None:
        assert self.ring
        self.ring.read(len(self._sizes), fd, buffer, offset)
        self._sizes.append(len(buffer))

    def finish(self) -> bool:
        """Wait for all. False if any has failed: repeating them singly then tells which, and why."""
        assert self.ring
        ring, sizes, self.ring, self._sizes = self.ring, self._sizes, None, []
        results: list[tuple[int, int]] = []
        while len(results) < len(sizes):
            results += ring.wait()
        return all(result == sizes[key] for key, result in results)


class _BatchedLayer(Layer):
    def __init__(self, layer: Layer, batch: Batch) -> None:
        super().__init__(layer.fd, layer.virtual_bytes, layer.index)
        self._batch = batch

    def read_into(self, buffer: memoryview, source: int) -> None:
        if self._batch.ring:
            self._batch.add(self.fd, buffer, source * SECTOR_BYTES)
        else:
            Layer.read_into(self, buffer, source)


class BatchingStacks(Stacks):
    def __init__(self, directory: Path, later: Later, on_miss: OnMiss, batch: Batch) -> None:
        super().__init__(directory, later, on_miss)
        self._batch = batch

    def adopt(self, name: str, layer: Layer) -> Layer:
        return super().adopt(name, _BatchedLayer(layer, self._batch) if type(layer) is Layer else layer)
