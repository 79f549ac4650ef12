"""Read-only stacks of sealed layers, shared among devices: each layer is opened once, each stack merged once."""

import os
import weakref
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

from agentenv import errors
from agentenv.storage import lsmt
from agentenv.storage.descriptor import OnMiss
from agentenv.storage.files import Later
from agentenv.storage.layers import Layer
from agentenv.storage.lsmt import SECTOR_BYTES, ZEROS

READ_BYTES_MAX = 1 << 20

_ZERO_BYTES = memoryview(bytes(READ_BYTES_MAX))


def fill_zeros(buffer: memoryview) -> None:
    buffer[:] = _ZERO_BYTES[: len(buffer)]


class Stack:
    def __init__(self, layers: Sequence[Layer], prefix: "Stack | None") -> None:
        """`prefix` is a stack of the lowest layers, whose merged index spares work."""
        self._layers = layers
        self._merged: lsmt.Index = prefix._merged if prefix else lsmt.EMPTY
        self._merged_depth: int = prefix._merged_depth if prefix else 0

    @cached_property
    def _columns(self) -> tuple[memoryview, ...]:
        """The merged index, in a form that is quick to search. It waits for the first read, to keep seals short."""
        rest = range(self._merged_depth, len(self._layers))
        index = lsmt.stack([self._merged, *(self._layers[number].index.in_layer(number) for number in rest)])
        self._merged, self._merged_depth = index, len(self._layers)
        return index.start.data, index.end.data, index.source.data, index.layer.data

    def read_into(self, buffer: memoryview, start: int) -> None:
        """Fill `buffer` from virtual sector `start`."""
        starts, ends, sources, layers = self._columns
        end = start + len(buffer) // SECTOR_BYTES
        filled = 0
        for row in range(bisect_right(ends, start), len(starts)):
            if starts[row] >= end:
                break
            if sources[row] == ZEROS:
                continue
            first = max(start, starts[row])
            offset = (first - start) * SECTOR_BYTES
            if filled < offset:
                fill_zeros(buffer[filled:offset])
            filled = (min(end, ends[row]) - start) * SECTOR_BYTES
            self._layers[layers[row]].read_into(buffer[offset:filled], sources[row] + first - starts[row])
        if filled < len(buffer):
            fill_zeros(buffer[filled:])


class Stacks:
    """The open layers and stacks of one directory. Each lasts as long as something refers to it."""

    def __init__(self, directory: Path, later: Later, on_miss: OnMiss | None = None) -> None:
        self.directory = directory
        self.later = later
        self._on_miss = on_miss
        self._layers = weakref.WeakValueDictionary[str, Layer]()
        self._stacks = weakref.WeakValueDictionary[tuple[str, ...], Stack]()

    def open(self, names: tuple[str, ...], size_bytes: int) -> Stack:
        """The stack of the named layers, bottom first, for a device of `size_bytes`."""
        if len(names) > lsmt.LAYERS_MAX:
            raise errors.TooLarge(f"a stack of {len(names)} layers is past the limit of {lsmt.LAYERS_MAX}; merge some")
        layers = [self._layers.get(name) or self._open_layer(name) for name in names]
        for name, layer in zip(names, layers, strict=True):
            if layer.virtual_bytes > size_bytes:
                raise errors.Invalid(f"layer {name} has {layer.virtual_bytes} bytes, and the device only {size_bytes}")
        if (stack := self._stacks.get(names)) is None:
            prefixes = (self._stacks.get(names[:depth]) for depth in range(len(names) - 1, 0, -1))
            stack = self._stacks[names] = Stack(layers, next(filter(None, prefixes), None))
        return stack

    def adopt(self, name: str, layer: Layer) -> Layer:
        """Share an open layer, and close it when its last user is gone."""
        self._layers[name] = layer
        weakref.finalize(layer, self.close, layer.fd)
        return layer

    def close(self, fd: int) -> None:
        self.later(partial(os.close, fd))

    def _open_layer(self, name: str) -> Layer:
        return self.adopt(name, Layer.open(self.directory / name, self._on_miss))
