"""A disk whose changes go straight into a new sealed layer, with no device in between."""

from array import array
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from agentenv.images.geometry import GROUP_BYTES, GROUPS_MAX
from agentenv.storage import lsmt
from agentenv.storage.layers import Layer
from agentenv.storage.lsmt import BLOCK_BYTES, BLOCK_SECTORS, HEADER_BYTES, SECTOR_BYTES, Index
from agentenv.storage.stacks import Stack

USABLE_BLOCKS = (GROUPS_MAX - 1) * GROUP_BYTES // BLOCK_BYTES


class Disk:
    """Metadata is rewritten often, so it waits in memory. Files' content is written once, and never read back."""

    def __init__(self, lower: Sequence[Layer], output: BinaryIO) -> None:
        self._lower = Stack(lower, None)
        self._lower_bytes = max(layer.virtual_bytes for layer in lower)
        self._output = output
        self._metadata: dict[int, bytes] = {}
        self._extents = array("q")  # Start, end and source of each.
        self._tail = output.seek(HEADER_BYTES)

    def read_block(self, block: int) -> bytes:
        return self._metadata.get(block) or self._read_lower(block)

    def write_block(self, block: int, content: bytes) -> None:
        self._metadata[block] = content

    def append(self, block: int, content: bytes | memoryview) -> None:
        """Store whole blocks, beyond all that were appended before."""
        for each in range(block, block + len(content) // BLOCK_BYTES):
            self._metadata.pop(each, None)
        start = block * BLOCK_SECTORS
        self._extents.extend((start, start + len(content) // SECTOR_BYTES, self._tail // SECTOR_BYTES))
        self._tail += self._output.write(content)

    def seal(self) -> None:
        """The layer's size is that of the smallest disk that can hold it."""
        content = self._take_index()
        for block, new in sorted(self._metadata.items()):
            # A freed block of this layer's content may have become metadata, which must then cover it.
            row = np.searchsorted(content.end, block * BLOCK_SECTORS, "right")
            covers = row < len(content) and content.start[row] <= block * BLOCK_SECTORS
            if block < USABLE_BLOCKS and (covers or new != self._read_lower(block)):
                self.append(block, new)
        index = lsmt.stack([content, self._take_index()])
        size = max(self._lower_bytes, -(-int(index.end.max(initial=0)) * SECTOR_BYTES // GROUP_BYTES) * GROUP_BYTES)
        self._output.write(lsmt.encode_ending(index, size, self._tail))
        self._output.seek(0)
        self._output.write(lsmt.encode_header(lsmt.Header(lsmt.IS_HEADER | lsmt.IS_DATA | lsmt.IS_SEALED, size)))
        self._output.flush()

    def _take_index(self) -> Index:
        extents, self._extents = self._extents, array("q")
        return Index.of(*np.array(extents, np.int64).reshape(-1, 3).T).joined()

    def _read_lower(self, block: int) -> bytes:
        buffer = bytearray(BLOCK_BYTES)
        self._lower.read_into(memoryview(buffer), block * BLOCK_SECTORS)
        return bytes(buffer)
