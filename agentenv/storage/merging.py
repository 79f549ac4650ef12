"""Which of a stack's top layers to merge, so that it stays shallow and keeps little that was overwritten.

Two rules choose them. Both make what is copied small beside what was written, so a large old layer is not copied again
each time that small ones have piled up on it. The bottom layer is never merged: it is shared, and a VMM may map it.
"""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from agentenv.storage.layers import RemoteLayer, open_layers, stacked_index
from agentenv.storage.lsmt import RECORD_BYTES, SECTOR_BYTES, ZEROS

DEAD_BYTES_KEPT = 8 << 20  # Beyond as much as is live. Less does not repay a merge.
TIER_RATIO = 2


class Weight(msgspec.Struct, frozen=True):
    """A layer in its stack."""

    live_bytes: int  # What shows through the layers above, and so what a merge copies.
    dead_bytes: int  # The rest of its file, which a merge frees.
    is_remote: bool = False


def weigh(stack: Sequence[Path]) -> list[Weight]:
    """Blocks, but reads only indexes."""
    with open_layers(stack[1:]) as opened:
        index = stacked_index(opened)
    sizes = np.where(index.source == ZEROS, 0, index.end - index.start) * SECTOR_BYTES + RECORD_BYTES
    weights = [Weight(0, 0)]
    for path, layer, live in zip(stack[1:], opened, np.bincount(index.layer, sizes, len(opened)), strict=True):
        stat = path.stat()
        dead = min(stat.st_size, stat.st_blocks * 512) - int(live)
        weights.append(Weight(int(live), max(0, dead), isinstance(layer, RemoteLayer)))
    return weights


def depth_max(depth: int) -> int:
    """The most layers that a stack may have, if it is meant to have about `depth`."""
    return 2 * depth


def layers_to_keep(weights: Sequence[Weight], depth: int, taken: int = 1) -> int:
    """All above that many should be merged. The lowest `taken` layers are spared, since other merges have them."""
    count, deep = len(weights), depth + depth // 2
    # A remote layer would have to be downloaded, which is put off for as long as there is room above it.
    remote = max((number for number, each in enumerate(weights, 1) if each.is_remote), default=0)
    spared = max(taken, remote if remote <= deep else 0)
    if count > depth_max(depth):
        return _with_its_tier(weights, deep, spared)
    for kept in range(spared, count - 1):
        if sum(each.dead_bytes - each.live_bytes for each in weights[kept:]) > DEAD_BYTES_KEPT:
            return kept
    if count > max(depth, spared + 1, spared + depth // 4):
        return _with_its_tier(weights, count - 2, spared)
    return count


def _with_its_tier(weights: Sequence[Weight], kept: int, spared: int) -> int:
    """Add each layer below that is not much larger than those that are merged already."""
    while kept > spared and weights[kept - 1].live_bytes <= TIER_RATIO * sum(w.live_bytes for w in weights[kept:]):
        kept -= 1
    return kept
