"""The block engine: a stack of sealed layers under one writable layer. It knows no transport."""

import errno
from bisect import bisect_right
from collections.abc import Callable
from pathlib import Path

from agentenv import errors
from agentenv.storage import lsmt
from agentenv.storage.layers import require_unused
from agentenv.storage.lsmt import SECTOR_BYTES, ZEROS
from agentenv.storage.stacks import READ_BYTES_MAX, Stacks, fill_zeros
from agentenv.storage.upper import Upper


class Image:
    """Reads, writes and discards take bytes in whole sectors. They refuse with OSError, as a disk would."""

    def __init__(
        self, stacks: Stacks, size_bytes: int, layers: tuple[str, ...], upper: Path, upper_bytes_max: int | None = None
    ) -> None:
        self._stacks = stacks
        self._size_bytes = size_bytes
        self._upper_bytes_max = upper_bytes_max
        self.layers = layers
        self._lower = stacks.open(layers, size_bytes)
        self._upper = self._open_upper(upper)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        start, end = self._sectors(offset, len(buffer), READ_BYTES_MAX)
        upper = self._upper
        filled = 0
        for row in range(bisect_right(upper.end, start), len(upper.start)):
            first = max(start, upper.start[row])
            if first >= end:
                break
            position = (first - start) * SECTOR_BYTES
            if filled < position:
                self._lower.read_into(buffer[filled:position], start + filled // SECTOR_BYTES)
            filled = (min(end, upper.end[row]) - start) * SECTOR_BYTES
            if upper.source[row] == ZEROS:
                fill_zeros(buffer[position:filled])
            else:
                upper.read_into(buffer[position:filled], upper.source[row] + first - upper.start[row])
        if filled < len(buffer):
            self._lower.read_into(buffer[filled:], start + filled // SECTOR_BYTES)

    def write(self, data: memoryview, offset: int) -> None:
        start, _ = self._sectors(offset, len(data), lsmt.RECORD_SECTORS_MAX * SECTOR_BYTES)
        self._upper.write(start, data)

    def discard(self, offset: int, size: int) -> None:
        self._upper.discard(*self._sectors(offset, size, self._size_bytes))

    def rebase(self, layers: tuple[str, ...], commit: Callable[[], None]) -> None:
        """Replace the lower stack. `commit` is called once nothing else can fail."""
        lower = self._stacks.open(layers, self._size_bytes)
        commit()
        self.layers, self._lower = layers, lower

    def seal(self, name: str, next_upper: Path, commit: Callable[[], None]) -> bool:
        """Make the upper a lower layer, unless it is empty. `commit` is called just before its file is moved."""
        if not self._upper.start:
            return False
        if len(self.layers) == lsmt.LAYERS_MAX:
            raise errors.TooLarge(f"the stack already has {lsmt.LAYERS_MAX} layers; merge some before sealing another")
        target = self._stacks.directory / name
        require_unused(target)
        upper = self._open_upper(next_upper)
        layer = self._stacks.adopt(name, self._upper.seal(target, commit))
        self.layers += (name,)
        self._lower, self._upper = self._stacks.open(self.layers, layer.virtual_bytes), upper
        return True

    def close(self) -> None:
        self._upper.close()

    def _open_upper(self, path: Path) -> Upper:
        return Upper(path, self._size_bytes, self._upper_bytes_max, self._stacks.later)

    def _sectors(self, offset: int, size: int, size_max: int) -> tuple[int, int]:
        if (offset | size) % SECTOR_BYTES or not 0 < size <= size_max or not 0 <= offset <= self._size_bytes - size:
            raise OSError(errno.EINVAL, f"{size} bytes at {offset} are not whole sectors of the device, or too many")
        return offset // SECTOR_BYTES, (offset + size) // SECTOR_BYTES
