"""Which layers are merged, and the actor that does it ahead of a capture. No VM and no daemon."""

import os
import threading
from contextlib import asynccontextmanager, nullcontext
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import trio

from agentenv import errors
from agentenv.actors.repository.catalog import Catalog
from agentenv.actors.storage import merger, room
from agentenv.actors.storage.evictor import Evictor
from agentenv.actors.storage.layer import Layers
from agentenv.actors.storage.sweeper import Sweeper
from agentenv.model import Context, Machine, Snapshot, new_id
from agentenv.storage import layers, merging
from agentenv.storage.lsmt import BLOCK_BYTES, Index
from agentenv.storage.merging import Weight, layers_to_keep
from agentenv.storage.stacks import Stack
from agentenv.supervisor import Supervisor
from agentenv.tasks import ungrouped

BLOCKS = 2048
DEAD_BYTES_KEPT = 256 << 10
DEPTH = 8
MIB = 1 << 20
MIN_FREE_MB = 100


@pytest.fixture(autouse=True)
def small_scale(monkeypatch):
    monkeypatch.setattr(merging, "DEAD_BYTES_KEPT", DEAD_BYTES_KEPT)
    monkeypatch.setattr(merger, "MEMORY_DEPTH", DEPTH)


def write_layer(directory, first, count, value):
    """Blocks that are filled with `value`; 0 discards them."""
    blocks = np.full((count, layers.BLOCK_WORDS), value, np.uint64)
    with layers.LayerWriter(path := directory / new_id(), BLOCKS * BLOCK_BYTES) as writer:
        writer.seal(Index.of_blocks(first + np.arange(count), writer.append_blocks(blocks, layers.nonzero(blocks))))
    return path


def values_in(stack):
    blocks = np.empty((BLOCKS, layers.BLOCK_WORDS), np.uint64)
    with layers.open_layers(stack) as opened:
        reader = Stack(opened, None)
        for first in range(0, BLOCKS, 256):
            reader.read_into(blocks[first : first + 256].data.cast("B"), first * 8)
    return blocks[:, 0].tolist()


def mixed(random, _):
    count = int(2 ** random.uniform(0, 9))
    return random.randrange(BLOCKS - count), count, random.random() < 0.8


WORKLOADS = {  # The first block and the count that each round changes, and whether it writes or discards them.
    "rewrites one file": lambda _, __: (0, 64, True),
    "appends": lambda _, number: (number * 8, 8, True),
    "goes round a journal": lambda _, number: (number * 16 % 512, 16, True),
    "makes and deletes a file": lambda _, number: (0, 400, number % 20 == 0),
    "writes much, then little": lambda _, number: (0, 1, True) if number else (0, BLOCKS, True),
    "mixed": mixed,
}


@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_stack_stays_shallow_and_within_twice_its_live_data_and_little_is_copied(tmp_path, workload):
    print("seed", seed := int(os.environ.get("SEED", "1")))
    random, stack, model = Random(seed), [write_layer(tmp_path, 0, BLOCKS, 7)], np.full(BLOCKS, 7)
    written = copied = 0
    for number in range(200):
        first, count, writes = WORKLOADS[workload](random, number)
        model[first : first + count] = value = (100 + number) * writes
        stack.append(write_layer(tmp_path, first, count, value))
        written += stack[-1].stat().st_size
        if (kept := layers_to_keep(merging.weigh(stack), DEPTH)) < len(stack):
            layers.merge(stack[kept:], merged := tmp_path / new_id())
            stack[kept:] = [merged]
            copied += merged.stat().st_size
        assert len(stack) <= DEPTH
        live = layers.stored_bytes(*stack[1:]) + 16 * BLOCKS  # With the largest index that it could have.
        assert sum(path.stat().st_size for path in stack[1:]) <= 2 * live + DEAD_BYTES_KEPT
    assert values_in(stack) == model.tolist()
    assert copied <= 4 * written


def test_remote_layers_are_spared_while_there_is_room_above_them():
    far, near = Weight(4096, 0, is_remote=True), Weight(4096, 0)
    assert layers_to_keep([far] * 12 + [near] * 2, DEPTH) == 14
    assert layers_to_keep([far] * 12 + [near] * 3, DEPTH) == 12
    assert layers_to_keep([far] * 13 + [near], DEPTH) == 1


class Rig:
    """A merger, and one sandbox's memory stack. Merges in the background stand still while `gate` is closed."""

    def __init__(self, home, monkeypatch):
        self.supervisor, self.templates = Supervisor(), {}
        self.repository = SimpleNamespace(objects=None, has_layer=lambda layer: layer in self.stack)
        self.repository.load = lambda _: ({}, self.templates)
        self.layers = Layers(self.supervisor, home, self.repository, lambda: None, MIN_FREE_MB)
        self.free_bytes = 1 << 40
        for module in (merger, room):
            monkeypatch.setattr(module, "free_bytes", lambda _: self.free_bytes)
        self.catalog = Catalog(self.repository, self.layers, quotas=None)
        self.merger = merger.Merger(self.supervisor, self.layers, self.catalog)
        self.stack, self.model = (), np.zeros(BLOCKS, int)
        self.gate, self.begun = threading.Event(), threading.Event()
        give_way = merger._give_way

        def wait_at_gate(writer):
            self.begun.set()
            while not self.gate.wait(0.01):
                give_way(writer)

        monkeypatch.setattr(merger, "_give_way", wait_at_gate)

    def snapshot(self):
        blank = {"id": "", "created_at": 0, "kit": "", "accelerator": "tcg", "context": Context(), "disk": ()}
        return Snapshot(machine=Machine(1, 128, 64), memory=self.stack, **blank)

    def write(self, first=0, count=1):
        self.model[first : first + count] = value = self.model.max() + 1
        self.stack += (write_layer(self.layers.directory, first, count, value).name,)

    async def capture(self):
        """Returns the depth."""
        with self.layers.lease(self.stack) as lease:
            self.stack = (await self.merger.take_up(self.snapshot(), [None], lease)).memory
        assert values_in(self.layers.paths(self.stack)) == self.model.tolist()
        return len(self.stack)

    async def begin_merge(self):
        self.begun.clear()
        self.merger.look_ahead(self.snapshot())
        assert await trio.to_thread.run_sync(self.begun.wait, 60)

    async def come_to_rest(self):
        with trio.fail_after(60):
            while any(each.mail for each in self.supervisor.tree()):  # noqa: ASYNC110
                await trio.sleep(0.01)

    async def finish_merges(self):
        self.gate.set()
        await self.come_to_rest()

    def extras(self):
        """The files that are not in the stack."""
        return set(os.listdir(self.layers.directory)) - set(self.stack)


@pytest.fixture
def deep_stack(tmp_path, monkeypatch):
    @asynccontextmanager
    async def running(depth=DEPTH + 1):
        rig = Rig(tmp_path, monkeypatch)
        for number in range(depth):
            rig.write(number)
        with ungrouped():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(rig.supervisor)
                yield rig
                nursery.cancel_scope.cancel()

    return running


async def test_a_capture_does_not_wait_for_a_merge_and_a_later_one_takes_it_up(deep_stack):
    async with deep_stack() as rig:
        await rig.begin_merge()
        rig.write()
        assert await rig.capture() == DEPTH + 2
        await rig.finish_merges()
        (merged,) = rig.extras()
        assert rig.layers.leases.held() == {merged}
        assert (await rig.capture(), rig.stack[1]) == (3, merged)


async def test_two_forks_take_up_one_merge(deep_stack):
    async with deep_stack() as rig:
        await rig.begin_merge()
        rig.merger.look_ahead(rig.snapshot())
        await rig.finish_merges()
        forked, model, (merged,) = rig.stack, rig.model, rig.extras()
        for block in (100, 101):
            rig.stack, rig.model = forked, model.copy()
            rig.write(block)
            assert (await rig.capture(), rig.stack[1]) == (3, merged)


async def test_what_piles_up_on_a_slow_merge_is_merged_beside_it(deep_stack):
    async with deep_stack() as rig:
        await rig.begin_merge()
        for _ in range(3):
            rig.write()
        await rig.begin_merge()
        await rig.finish_merges()
        assert await rig.capture() == 3


async def test_a_capture_merges_by_itself_only_at_the_limit_and_not_what_is_under_way(deep_stack):
    async with deep_stack() as rig:
        await rig.begin_merge()
        depths = []
        for _ in range(DEPTH):
            rig.write()
            depths.append(await rig.capture())
        assert depths == [*range(DEPTH + 2, 2 * DEPTH + 1), DEPTH + 2]
        await rig.finish_merges()
        assert await rig.capture() == 3


@pytest.mark.parametrize("ending", ["unwanted", "killed"])
async def test_a_merge_that_is_cut_short_leaves_nothing_and_can_begin_again(deep_stack, ending):
    async with deep_stack() as rig:
        await rig.begin_merge()
        if ending == "killed":
            rig.supervisor.kill("merger")
        else:
            rig.merger.retire_all_but(set(rig.stack[:-1]))
        await rig.come_to_rest()
        assert (rig.extras(), rig.layers.leases.held(), await rig.capture()) == (set(), set(), DEPTH + 1)
        await rig.begin_merge()
        await rig.finish_merges()
        assert await rig.capture() == 2


async def test_a_ready_merge_is_kept_only_while_a_sandbox_has_its_layers(deep_stack):
    async with deep_stack() as rig:
        await rig.begin_merge()
        await rig.finish_merges()
        rig.merger.retire_all_but(set(rig.stack))
        assert rig.layers.leases.held() == rig.extras() != set()
        rig.merger.retire_all_but(set(rig.stack[:-1]))
        assert (rig.layers.leases.held(), await rig.capture()) == (set(), DEPTH + 1)


async def test_a_ready_merge_is_evicted_with_the_paused_sandbox_that_it_is_for(deep_stack):
    async def no_devices():
        return {}

    async with deep_stack() as rig:
        await rig.begin_merge()
        await rig.finish_merges()
        paused = SimpleNamespace(snapshot=rig.snapshot(), vm=None)
        records = SimpleNamespace(sandboxes=SimpleNamespace(all=lambda: [paused]), running={})
        catalog, restorer = rig.catalog, SimpleNamespace(retire_all_but=lambda _: None)
        storage = SimpleNamespace(devices=no_devices)
        sweeper = Sweeper(records, catalog, rig.layers, restorer, storage, rig.repository, rig.merger)
        await sweeper._sweep()
        assert len(rig.extras()) == 1
        rig.layers.holdings = SimpleNamespace(pinned=lambda _: nullcontext())
        await Evictor(records, rig.layers, storage, rig.repository, 0).evict()
        await sweeper._sweep()
        assert os.listdir(rig.layers.directory) == []


@pytest.mark.parametrize(("is_template", "depth"), [(False, 2), (True, 5)])
async def test_overwritten_layers_are_merged_unless_a_template_would_keep_them(deep_stack, is_template, depth):
    async with deep_stack(1) as rig:
        for _ in range(3):
            rig.write(0, 100)
        if is_template:
            rig.templates["id"] = rig.snapshot()
        rig.write(0, 100)
        rig.merger.look_ahead(rig.snapshot())
        await rig.finish_merges()
        assert await rig.capture() == depth


@pytest.mark.parametrize("trouble", ["no room", "damage"])
async def test_a_merge_that_fails_harms_no_capture(deep_stack, monkeypatch, trouble):
    def fail(_):
        raise errors.Damaged("a layer is damaged")

    async with deep_stack() as rig:
        monkeypatch.setattr(merger, *(("free_bytes", lambda _: 4096) if trouble == "no room" else ("_give_way", fail)))
        rig.merger.look_ahead(rig.snapshot())
        await rig.finish_merges()
        assert (rig.extras(), await rig.capture()) == (set(), DEPTH + 1)
        assert [each.restarts for each in rig.supervisor.tree() if each.name == "merger"] == [0]


@pytest.mark.parametrize(("spare_bytes", "depth"), [(DEPTH * BLOCK_BYTES - 1, DEPTH + 1), (MIB, 2)])
async def test_a_merge_is_begun_only_if_it_leaves_what_new_sandboxes_need(deep_stack, spare_bytes, depth):
    async with deep_stack() as rig:
        rig.free_bytes = MIN_FREE_MB * MIB + spare_bytes
        rig.merger.look_ahead(rig.snapshot())
        await rig.finish_merges()
        assert await rig.capture() == depth


async def test_a_merge_and_the_copy_of_a_blob_do_not_count_on_the_same_room(deep_stack):
    async with deep_stack() as rig:
        rig.free_bytes = MIN_FREE_MB * MIB + (DEPTH + 1) * BLOCK_BYTES
        await rig.begin_merge()
        async with rig.layers.packer.packed(rig.layers.path(rig.stack[0])) as packed:
            assert not packed.copy
        await rig.finish_merges()
        async with rig.layers.packer.packed(rig.layers.path(rig.stack[0])) as packed:
            assert packed.copy


async def test_a_merge_gives_up_when_guests_fill_the_disk_meanwhile(deep_stack):
    async with deep_stack() as rig:
        await rig.begin_merge()
        rig.free_bytes = MIN_FREE_MB * MIB - 1
        await rig.finish_merges()
        assert (rig.extras(), await rig.capture()) == (set(), DEPTH + 1)


async def test_a_capture_with_no_room_to_merge_goes_on_until_the_stack_is_far_deeper(deep_stack, monkeypatch):
    monkeypatch.setattr(merger, "DEPTH_WITHOUT_ROOM", 2 * DEPTH + 1)
    async with deep_stack(2 * DEPTH + 1) as rig:
        rig.free_bytes = DEPTH * BLOCK_BYTES
        assert await rig.capture() == 2 * DEPTH + 1
        rig.write()
        assert await rig.capture() == 2
