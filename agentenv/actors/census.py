"""The actor that measures what the host holds for this node: each VM's memory, and the files on disk.

Both are slow to count, so it counts only when asked, and gives the same answer again while that is fresh.
"""

import math
import os
import re
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import assert_never

import trio
from msgspec import Struct

from agentenv.actors.node import Node
from agentenv.storage import cache
from agentenv.storage.objects import Directory
from agentenv.supervisor import Mailbox, Message
from agentenv.tasks import in_thread

MEMORY_FRESH_SECONDS = 2
FILES_FRESH_SECONDS = 30
BUSY_SHARE_MAX = 0.02  # Of one core, however many VMs and files there are, and however often it is asked.

_FIELD = re.compile(rb"^(Rss|Pss|Anonymous): +(\d+) kB", re.MULTILINE)


class Footprint(Struct, frozen=True, gc=False):
    """A VMM's resident memory, in bytes."""

    private: int  # What its guest has written, and the VMM's own heap.
    mapped: int  # Clean pages of its snapshot and of the VMM's program, which exist once for all who map them.
    share: int  # Its part of those: each page is divided among those who map it.

    @classmethod
    def sum(cls, footprints: Collection["Footprint"]) -> "Footprint":
        return cls(*(sum(getattr(each, field) for each in footprints) for field in cls.__struct_fields__))


class Files(Struct, frozen=True):
    count: int
    bytes: int


class CountMemory(Message["CensusMessage", dict[str, Footprint]], frozen=True):
    """By sandbox id, for those that have a VM."""


class CountFiles(Message["CensusMessage", dict[str, Files]], frozen=True):
    """By store. A shared repository is left out: it is not this node's, and listing it is not free."""


CensusMessage = CountMemory | CountFiles


class Census:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._answers: dict[CensusMessage, tuple[float, object]] = {}  # With the time until which each is fresh.
        self.address = node.supervisor.child("census", self._run)

    async def _run(self, mailbox: Mailbox[CensusMessage]) -> None:
        while True:
            await mailbox.answer_next(self._handle)

    async def _handle(self, message: CensusMessage) -> object:
        fresh_until, answer = self._answers.get(message, (-math.inf, None))
        if trio.current_time() < fresh_until:
            return answer
        count: Callable[[], object]
        match message:
            case CountMemory():
                pids = {each.id: each.vm.pid for each in self._node.records.table.all() if each.vm}
                count, seconds = partial(_footprints, pids), MEMORY_FRESH_SECONDS
            case CountFiles():
                count, seconds = partial(_files, self._stores()), FILES_FRESH_SECONDS
            case _:
                assert_never(message)
        answer, cpu_seconds = await in_thread(_with_cost, count)
        self._answers[message] = trio.current_time() + max(seconds, cpu_seconds / BUSY_SHARE_MAX), answer
        return answer

    def _stores(self) -> dict[str, Path]:
        node, objects = self._node, self._node.repository.objects
        stores = {"layer_cache": node.layers.directory, "block_cache": cache.directory_of(node.config.home)}
        if isinstance(objects, Directory) and not node.repository.shared:
            stores["repository"] = objects.root / "layers"
        return stores


def _with_cost(count: Callable[[], object]) -> tuple[object, float]:
    began = time.thread_time()
    return count(), time.thread_time() - began


def _footprints(pids: dict[str, int]) -> dict[str, Footprint]:
    found = {}
    for sandbox_id, pid in pids.items():
        with suppress(OSError, KeyError):  # It has just ended.
            rollup = Path(f"/proc/{pid}/smaps_rollup").read_bytes()
            size = {name: int(kib) << 10 for name, kib in _FIELD.findall(rollup)}
            private = size[b"Anonymous"]
            found[sandbox_id] = Footprint(private, size[b"Rss"] - private, max(0, size[b"Pss"] - private))
    return found


def _files(stores: dict[str, Path]) -> dict[str, Files]:
    found = {}
    for store, directory in stores.items():
        sizes = []
        with suppress(FileNotFoundError), os.scandir(directory) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    sizes.append(entry.stat().st_blocks * 512)
        found[store] = Files(len(sizes), sum(sizes))
    return found
