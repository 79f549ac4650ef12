"""The repository's promises under races, on a directory and on a real S3 server."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio
from msgspec.structs import replace

from agentenv.actors.holdings import Holdings
from agentenv.errors import Damaged, Invalid
from agentenv.model import Template, new_id
from agentenv.storage import garbage, layers
from agentenv.storage.objects import PART_BYTES_MIN, Bucket, Directory
from agentenv.storage.repository import Changed, Repository, pack
from tests.s3 import running_s3

RACERS = 4


@pytest.fixture(scope="module")
def s3():
    with running_s3() as s3:
        yield s3


@pytest.fixture(params=["directory", "bucket"])
def opened(request, tmp_path):
    """Each call gives another node's view of the same repository."""
    if request.param == "directory":
        return lambda: Repository(Directory(tmp_path), tmp_path, shared=True)
    config = request.getfixturevalue("s3").config(prefix=new_id())
    return lambda: Repository(Bucket(config), tmp_path, shared=True)


def published(repository, tmp_path, content):
    raw, layer, packed = (tmp_path / new_id() for _ in range(3))
    raw.write_bytes(content)
    layers.import_raw(raw, layer)
    repository.put_packed(layer.name, address := pack(layer, packed), packed)
    return layer.name, address


def test_of_many_conditional_writes_at_once_exactly_one_happens(opened):
    stores, together = [opened().objects for _ in range(RACERS)], threading.Barrier(RACERS)

    def race(store):
        content = new_id().encode()
        together.wait()
        return store.swap("sandboxes/one.json", content, version) and content

    version = None
    with ThreadPoolExecutor(RACERS) as threads:
        for _ in range(2):
            (winner,) = filter(None, threads.map(race, stores))
            content, version = stores[0].get("sandboxes/one.json")
            assert content == winner


def test_a_store_that_ignores_conditions_is_refused(opened):
    repository = opened()
    repository.check_conditional_writes()
    repository.objects.swap = lambda key, content, _: repository.objects.put(key, content) or True
    with pytest.raises(Invalid, match="If-Match"):
        repository.check_conditional_writes()


def test_two_nodes_cannot_both_make_a_name(opened):
    template = Template(id=new_id(), team="one", name="same", created_at=0, tags={"default": "a"})
    opened().put_template(template)
    with pytest.raises(Changed):
        opened().put_template(replace(template, id=new_id()))


def test_equal_layers_share_a_blob_which_lasts_until_the_last_is_gone(opened, tmp_path):
    repository, content = opened(), os.urandom(PART_BYTES_MIN + (1 << 20))
    (kept, address), (dropped, _) = (published(repository, tmp_path, content) for _ in range(2))
    ((key, listed),) = repository.objects.list("blobs").items()
    assert key == f"blobs/{address.name}"
    assert isinstance(repository.objects, Directory) or listed.stamp.strip('"').endswith("-2")  # S3's count of parts.

    repository.write("nodes/other.json", garbage.Holding(at=0, names=frozenset([kept])))
    assert set(garbage.collect(repository, dry_run=True).garbage) == {"addresses"}
    assert repository.has_layer(dropped)
    garbage.collect(repository, dry_run=False)
    assert (repository.has_layer(kept), repository.has_layer(dropped)) == (True, False)
    assert repository.objects.exists(key)
    repository.objects.delete("nodes/other.json")
    assert garbage.collect(repository, dry_run=False).garbage["blobs"].objects == 1
    assert not repository.objects.exists(key)


def test_nothing_is_collected_while_a_record_cannot_be_read(opened, tmp_path):
    repository = opened()
    layer, _ = published(repository, tmp_path, os.urandom(4096))
    repository.objects.put("templates/newer.json", b'{"version": 2}')
    with pytest.raises(Damaged, match=r"templates/newer\.json"):
        garbage.collect(repository, dry_run=False)
    assert repository.has_layer(layer)


def test_what_a_node_takes_up_after_it_was_found_to_be_garbage_is_spared(opened, tmp_path):
    collector, other = opened(), opened()
    layer, _ = published(other, tmp_path, os.urandom(4096))
    write = collector.write

    def taken_up_first(key, record):
        other.write("nodes/other.json", garbage.Holding(at=0, names=frozenset([layer])))
        write(key, record)

    collector.write = taken_up_first
    assert garbage.collect(collector, dry_run=False).garbage == {}
    assert other.has_layer(layer)


async def test_a_publisher_that_comes_too_late_waits_and_sees_that_the_blob_is_gone(opened, tmp_path):
    collector, other = opened(), opened()
    _, address = published(other, tmp_path, os.urandom(4096))
    deleting, may_delete, delete = threading.Event(), threading.Event(), collector.objects.delete

    def held_up(key):
        deleting.set()
        may_delete.wait(60)
        delete(key)

    collector.objects.delete = held_up
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.to_thread.run_sync, lambda: garbage.collect(collector, dry_run=False))
        await trio.to_thread.run_sync(deleting.wait, 60)
        threading.Timer(0.5, may_delete.set).start()
        async with Holdings(other, "other", set).pinned([address.name]):
            assert not other.objects.exists(f"blobs/{address.name}")
