"""The parts of a writable layer's data file that no extent uses any more, on their way back to the host."""

import contextlib
from collections import deque
from functools import partial

from agentenv.storage import files
from agentenv.storage.files import Later
from agentenv.storage.lsmt import BLOCK_BYTES

DEAD_BYTES_KEPT = 8 << 20  # Most uppers are sealed before they have this much to reclaim, and never pay for it.
PUNCH_BYTES_MAX = 2 << 20  # Writes to the file wait for each punch.
PUNCHES_PER_CHANGE_MAX = 4


class DeadSpace:
    def __init__(self, later: Later) -> None:
        self._later = later
        self._ranges: list[tuple[int, int]] = []  # Of whole blocks.
        self._bytes = 0
        self._partly: dict[int, int] = {}  # The dead bytes in each block that is not wholly dead.
        self._leaving: deque[tuple[int, int]] = deque()  # Shared with the thread that runs `later`.

    def add(self, start: int, end: int) -> None:
        if start % BLOCK_BYTES:
            cut = min(end, start + -start % BLOCK_BYTES)
            self._add_part(start - start % BLOCK_BYTES, cut - start)
            start = cut
        if start < end and (part := end % BLOCK_BYTES):
            end -= part
            self._add_part(end, part)
        if start < end:
            self._ranges.append((start, end))
            self._bytes += end - start

    def reclaim_if_worthwhile(self, fd: int) -> None:
        if self._bytes <= DEAD_BYTES_KEPT:
            return
        is_behind = bool(self._leaving)
        if not is_behind or self._bytes > 2 * DEAD_BYTES_KEPT:
            self._release()
            self._later(partial(self._punch_all, fd))
        if is_behind:  # The writer must not outrun it.
            for _ in range(PUNCHES_PER_CHANGE_MAX):
                self._punch_next(fd)

    def reclaim_some_now(self, fd: int) -> bool:
        """False if there is nothing to reclaim."""
        self._release()
        if reclaimed := self._punch_next(fd):
            self._later(partial(self._punch_all, fd))
        return reclaimed

    def _punch_next(self, fd: int) -> bool:
        try:
            start, end = self._leaving.popleft()
        except IndexError:
            return False
        if end - start > PUNCH_BYTES_MAX:
            self._leaving.appendleft((start + PUNCH_BYTES_MAX, end))
        with contextlib.suppress(OSError):  # A file system that cannot punch only keeps the space.
            files.punch_hole(fd, start, min(end - start, PUNCH_BYTES_MAX))
        return True

    def _punch_all(self, fd: int) -> None:
        while self._punch_next(fd):
            pass

    def _release(self) -> None:
        joined: list[tuple[int, int]] = []
        for start, end in sorted(self._ranges):
            joined.append((joined.pop()[0] if joined and joined[-1][1] == start else start, end))
        self._leaving.extend(joined)
        self._ranges, self._bytes = [], 0

    def _add_part(self, block: int, size: int) -> None:
        if (dead := self._partly.pop(block, 0) + size) == BLOCK_BYTES:
            self.add(block, block + BLOCK_BYTES)
        else:
            self._partly[block] = dead
