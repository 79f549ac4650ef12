"""A node's layer files and caches when its disk is full or its repository is slow. No VM and no daemon."""

import os
import threading
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace
from unittest import mock

import pytest
import trio

from agentenv import files, linux
from agentenv.actors.repository import opening
from agentenv.actors.repository.holdings import Holdings
from agentenv.actors.storage.evictor import Evictor
from agentenv.actors.storage.layer import Layers
from agentenv.actors.storage.sweeper import Sweeper
from agentenv.config import Config, SnapshotConfig
from agentenv.model import new_id
from agentenv.storage import cache
from agentenv.storage.database import free_bytes
from agentenv.storage.objects import Directory
from agentenv.storage.repository import Repository
from agentenv.supervisor import Supervisor
from agentenv.tasks import alongside
from tests.chaos.disk import new_disk

MIB = 1 << 20
DISK_MIB = 16
UNBOUNDED = 1 << 40


@pytest.fixture
def home(tmp_path):
    """A small disk of its own."""
    (home := tmp_path / "home").mkdir()
    linux.mount("tmpfs", str(home), "tmpfs", options=f"size={DISK_MIB}m")
    yield home
    linux.detach_mount(str(home))


class Rig:
    """A node with a shared repository, which is on another disk."""

    def __init__(self, home, min_free_mb):
        (root := home.with_name("repository")).mkdir()
        self.supervisor, self.repository = Supervisor(), Repository(Directory(root), root / "kits", shared=True)
        self.layers = Layers(self.supervisor, home, self.repository, lambda: None, min_free_mb)
        self.layers.holdings = Holdings(self.repository, "node", self.layers.leases.held)
        self.storage = SimpleNamespace(devices=mock.AsyncMock(return_value={}), shrink_cache=mock.AsyncMock())
        self.sandboxes = []
        self.records = SimpleNamespace(sandboxes=SimpleNamespace(all=lambda: self.sandboxes), running={})

    async def new_layer(self, size_bytes=MIB, *, published=False, running=False):
        """The only layer of a new sandbox."""
        self.layers.path(layer := new_id()).write_bytes(b"x" * size_bytes)
        os.utime(self.layers.path(layer), (len(self.sandboxes),) * 2)
        vm = SimpleNamespace(devices=()) if running else None
        self.sandboxes.append(SimpleNamespace(snapshot=SimpleNamespace(layers=(layer,)), vm=vm))
        if running:
            self.records.running[layer] = self.sandboxes[-1]
        if published:
            with self.layers.lease((layer,)):
                await self.layers.publish((layer,))
        return layer

    async def sweep(self):
        """Returns what is left."""
        catalog, other = SimpleNamespace(named_layers=set), mock.Mock()
        await Sweeper(self.records, catalog, self.layers, other, self.storage, self.repository, other)._sweep()
        return set(os.listdir(self.layers.directory))

    async def evict(self, bytes_max):
        await Evictor(self.records, self.layers, self.storage, self.repository, bytes_max).evict()
        return await self.sweep()


@asynccontextmanager
async def running(home, min_free_mb=0):
    rig = Rig(home, min_free_mb)
    async with alongside(rig.supervisor):
        yield rig


@pytest.mark.parametrize("why", ["killed", "evicted"])
async def test_layers_are_freed_on_a_disk_that_has_no_room_even_for_a_name(tmp_path, why):
    with new_disk(tmp_path / "home", DISK_MIB) as disk:
        async with running(disk.path) as rig:
            doomed, kept = await rig.new_layer(published=True), await rig.new_layer()
            disk.fill()
            with suppress(OSError):
                while True:
                    await rig.new_layer(0)
            if why == "killed":
                del rig.sandboxes[0]
            left = await (rig.sweep() if why == "killed" else rig.evict(0))
            assert {doomed, f"{doomed}.swept", kept} & left == {kept}


async def test_a_nearly_full_disk_evicts_the_oldest_that_the_repository_has_until_sandboxes_fit(home):
    async with running(home, min_free_mb=DISK_MIB - 5) as rig:
        only_copy = await rig.new_layer()
        spare = [await rig.new_layer(published=True) for _ in range(5)]
        assert await rig.evict(UNBOUNDED) == {only_copy, *spare[2:]}
        rig.storage.shrink_cache.assert_not_called()
        (home / "guests").write_bytes(bytes(8 * MIB))
        assert await rig.evict(UNBOUNDED) == {only_copy}
        rig.storage.shrink_cache.assert_called_once()


async def test_a_running_sandbox_keeps_its_layers_while_its_actor_is_down(home):
    async with running(home) as rig:
        await rig.new_layer(published=True)
        needed = await rig.new_layer(published=True, running=True)
        assert await rig.evict(0) == {needed}


async def test_a_pause_does_not_wait_for_the_upload_of_one_of_its_layers(home, monkeypatch):
    asked, back = threading.Event(), threading.Event()

    def hang(_):
        asked.set()
        return not back.wait()

    async with running(home) as rig, trio.open_nursery() as nursery:
        stack = (await rig.new_layer(),)
        monkeypatch.setattr(rig.repository, "has_layer", hang)
        monkeypatch.setattr(files, "sync", sync := mock.Mock(wraps=files.sync))
        rig.layers.leases.hold("sandbox", stack)
        nursery.start_soon(rig.layers.publish, stack)
        try:
            with trio.fail_after(60):
                await trio.to_thread.run_sync(asked.wait, 60)
                async with trio.open_nursery() as pauses:
                    for _ in range(3):
                        pauses.start_soon(rig.layers.sync, stack)
        finally:
            back.set()
    assert sync.call_args_list.count(mock.call(rig.layers.path(stack[0]))) == 1


def test_the_block_cache_leaves_what_new_sandboxes_need_but_keeps_enough_to_work(home, monkeypatch):
    def cached_bytes():
        return sum(path.stat().st_size for path in cache.directory_of(home).iterdir())

    monkeypatch.setattr(cache, "WORKING_BYTES", MIB)
    blocks, settings = cache.Cache(home), opening.sources(Config(snapshot=SnapshotConfig(min_free_mb=10)))
    for number in range(DISK_MIB * 4):
        blocks.store(str(cache.directory_of(home) / str(number)), bytes(MIB // 4), settings)
    assert (cached_bytes(), free_bytes(home)) == (5 * MIB, 11 * MIB)
    (home / "guests").write_bytes(bytes(8 * MIB))
    blocks.shrink(settings)
    assert cached_bytes() == blocks.room_bytes == MIB
