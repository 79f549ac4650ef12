"""The repository's promises under races, on a directory and on a real S3 server."""

import http.client
import json
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import pytest
import trio
from msgspec.structs import replace

from agentenv.actors.records import Records
from agentenv.actors.repository import opening
from agentenv.actors.repository.collector import Collector
from agentenv.actors.repository.holdings import Holdings
from agentenv.actors.trajectory.trees import Step, Trees
from agentenv.config import Config
from agentenv.errors import Damaged, Invalid, Unavailable
from agentenv.model import Context, Machine, Snapshot, Template, new_id
from agentenv.storage import garbage, kits, layers
from agentenv.storage.database import Table, open_database
from agentenv.storage.fetching import Blob
from agentenv.storage.objects import PART_BYTES_MIN, Bucket, Directory
from agentenv.storage.packing import pack
from agentenv.storage.repository import Changed, Repository, snapshot_key
from agentenv.storage.sources import Reader
from agentenv.storage.twins import Twins
from tests.remote_layers import running_front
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
        return lambda: Repository(Directory(tmp_path), tmp_path / "kits", shared=True)
    config = request.getfixturevalue("s3").config(prefix=new_id())
    return lambda: Repository(Bucket(config), tmp_path / "kits", shared=True)


def layer_of(directory, content):
    raw, layer = directory / new_id(), directory / new_id()
    raw.write_bytes(content)
    layers.import_raw(raw, layer)
    raw.unlink()
    return layer


def published(repository, tmp_path, content):
    layer = layer_of(tmp_path, content)
    repository.put_packed(layer.name, packed := pack(layer, tmp_path / new_id()))
    return layer.name, packed


def named_snapshot(repository, kit="0" * 32):
    machine, context = Machine(1, 128, 1024), Context("user", "/work", {"A": "b"})
    snapshot = Snapshot(
        id=new_id(), created_at=0, kit=kit, accelerator="tcg", machine=machine, context=context, disk=("a",)
    )
    repository.put_snapshot(snapshot)
    repository.put_template(
        Template(id=new_id(), team="one", name=new_id(), created_at=0, tags={"default": snapshot.id})
    )
    return snapshot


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


@pytest.mark.parametrize("earlier_lists", [0, 1])
async def test_a_list_of_holdings_that_arrives_late_does_not_replace_a_newer_one(s3, tmp_path, earlier_lists):
    def keep_back(request):
        if request.command != "PUT":
            return None
        late.append((request.path, request.rfile.read(int(request.headers["Content-Length"])), request.headers))
        return 504, {}, b""

    with running_front(s3.endpoint.removeprefix("http://")) as front:
        bucket = Bucket(s3.config(endpoint=f"http://{front.host}", prefix=new_id()))
        repository, in_use, late = Repository(bucket, tmp_path, shared=True), set(), []
        holdings = Holdings(repository, "node", lambda: in_use)
        for _ in range(earlier_lists):
            await holdings.announce()
        in_use.add("old")
        with mock.patch.object(front, "intercept", keep_back), pytest.raises(Unavailable):
            await holdings.announce()
        in_use.add("needed")
        await holdings.announce()
        path, body, headers = late[0]
        with closing(http.client.HTTPConnection(front.upstream)) as connection:
            connection.request("PUT", path, body, dict(headers))
            status = connection.getresponse().status
        assert (repository.read(garbage.holding_key("node"), garbage.Holding).names, status) == (in_use, 412)


def test_a_start_removes_what_a_crash_left_of_snapshots_that_have_no_name(tmp_path):
    config = Config(home_path=str(tmp_path))
    with opening.open_repository(config) as repository:
        named, snapshots = named_snapshot(repository), repository.objects.root / "snapshots"
        repository.put_snapshot(replace(named, id=new_id()))
        (snapshots / "emptied").mkdir()
    with opening.open_repository(config) as repository:
        assert (os.listdir(snapshots), repository.get_snapshot(named.id)) == ([named.id], named)


def test_a_snapshot_is_two_files_and_one_that_is_a_single_file_still_opens(opened):
    repository = opened()
    new, old = named_snapshot(repository), named_snapshot(repository)
    repository.delete_snapshot(old.id)
    repository.write(snapshot_key(old.id), old)
    assert opened().load({})[1] == {new.id: new, old.id: old}
    stored = {
        key.rpartition("/")[2]: json.loads(repository.objects.get(key).content)
        for key in repository.objects.list(f"snapshots/{new.id}")
    }
    assert {"context", "disk"} <= stored["snapshot.json"].keys() - stored["launch.json"].keys()
    assert {"kit", "machine"} <= stored["launch.json"].keys() - stored["snapshot.json"].keys()

    repository.objects.put(
        f"snapshots/{new.id}/launch.json", json.dumps(stored["launch.json"] | {"version": 9}).encode()
    )
    with pytest.raises(Damaged, match="newer release"):
        opened().load({})


def test_a_repository_that_has_gone_is_an_outage_and_not_an_empty_one(opened):
    repository = opened()
    assert repository.identify() == opened().identify()
    assert repository.change_custody("some", lambda _: None) is None
    opened().objects.delete("repository.json")
    for _ in ("missing", "another's"):
        with pytest.raises(Unavailable, match="unmounted or replaced"):
            repository.change_custody("some", lambda _: None)
        opened().identify()


def test_a_blob_in_an_unmounted_directory_is_awaited_and_one_that_is_deleted_is_not(tmp_path):
    read, blob = Reader(tmp_path, None).read, Blob(Directory(tmp_path).place("blobs/one"), "", 1)
    with pytest.raises(Unavailable, match="not mounted"):
        read(blob, 0, 1)
    (tmp_path / "blobs").mkdir()
    with pytest.raises(Damaged):
        read(blob, 0, 1)


def test_kits_are_collected_once_no_snapshot_or_node_needs_them(opened, monkeypatch):
    repository = opened()
    of_snapshot, of_node, unused = all_kits = [digit * 32 for digit in "123"]
    for kit in all_kits:
        (repository.kits / kit).mkdir(parents=True)
        if isinstance(repository.objects, Bucket):
            kits.put(repository, kit[0], kit)
        else:
            (repository.kits / f"for-{kit[0]}").symlink_to(kit)
    named_snapshot(repository, of_snapshot)
    garbage.hold_at_start(repository, "other", of_node)
    assert "kits" not in garbage.collect(repository, dry_run=False).garbage  # All are new.

    monkeypatch.setattr(kits, "NEW_SECONDS", -60)
    assert garbage.collect(repository, dry_run=False).garbage["kits"].objects == 1
    kits.drop_copies(repository, ())
    assert set(kits.stored(repository)) == {f"kits/{of_snapshot}", f"kits/{of_node}"}
    assert not (repository.kits / unused).exists()
    assert not os.path.lexists(repository.kits / "for-3") and not repository.objects.exists("kits/for-3")
    assert garbage.collect_own(repository, lambda: {of_node}, dry_run=False).garbage["kits"].objects == 1
    assert set(kits.stored(repository)) == {f"kits/{of_node}"}


async def test_a_kit_that_only_a_checkpoint_needs_is_kept_after_a_restart(tmp_path, monkeypatch):
    repository = Repository(Directory(tmp_path), tmp_path / "kits", shared=False)
    of_step, unused = "1" * 32, "2" * 32
    for kit in of_step, unused:
        (repository.kits / kit).mkdir(parents=True)
    monkeypatch.setattr(kits, "NEW_SECONDS", -60)
    place = {"parent": None, "root": "one", "sandbox_id": "one", "origin": None}
    step = Step(id="step", kind="manual", created_at=0, snapshot=named_snapshot(repository, of_step), **place)
    with open_database(tmp_path / "records.db", may_create=True) as database:
        await Table(database, "steps", Step).put(step.id, step)
        node = mock.Mock(config=Config(), repository=repository, records=Records(database), kit="0" * 32)
        node.holdings, node.layers.directory = Holdings(repository, "node", set), tmp_path
        node.steps.trees = Trees(database, node.records, node.layers)
        await Collector(node).collect()
    assert set(kits.stored(repository)) == {f"kits/{of_step}"}


def test_a_releases_kit_is_named_with_a_version_or_as_it_used_to_be(tmp_path):
    repository, kit = Repository(Directory(tmp_path), tmp_path, shared=True), "a" * 32
    (tmp_path / kit).mkdir()
    kits.put(repository, "new", kit)
    repository.objects.put("kits/for-old", kit.encode())
    assert json.loads((tmp_path / "kits/for-new").read_text()) == {"version": 1, "kit": kit}
    assert (kits.for_recipe(repository, "new"), kits.for_recipe(repository, "old")) == (kit, kit)


def test_equal_linked_layers_become_one_file_unless_the_first_has_rotted(tmp_path):
    repository = Repository(Directory(tmp_path / "store"), tmp_path, shared=False)
    for directory in (local := tmp_path / "layers", tmp_path / "store"):
        directory.mkdir()

    def publish_and_join(content):
        repository.link_layer(layer := layer_of(local, content))
        twins = Twins(repository, repository.objects, local)
        for each in twins.candidates():
            twins.join(each)
        assert layer.samefile(tmp_path / "store/layers" / layer.name)
        return layer

    same, other = os.urandom(1 << 20), os.urandom(1 << 20)
    first, second, different = map(publish_and_join, (same, same, other))
    assert (first.samefile(second), first.samefile(different)) == (True, False)
    usage = garbage.collect_own(repository, set, dry_run=True).usage["layers"]
    assert (usage.objects, usage.bytes >> 20) == (3, 2)
    different.write_bytes(different.read_bytes().replace(other[:64], bytes(64)))
    assert other in publish_and_join(other).read_bytes()


@pytest.mark.parametrize("has_copy", [True, False])
def test_an_interrupted_part_of_an_upload_is_sent_again_and_no_other(s3, tmp_path, has_copy):
    layer, parts = layer_of(tmp_path, os.urandom(PART_BYTES_MIN + (2 << 20))), []
    packed = pack(layer, tmp_path / "copy" if has_copy else None)

    def interrupt(request):
        if part := re.search(r"partNumber=(\d+)", request.path):
            parts.append(part[1])
            if part[1] == "1" and parts.count("1") == 1:
                request.rfile.read(1 << 20)
                raise ConnectionAbortedError  # The front hangs up in the middle of the body.
            if part[1] == "1" and parts.count("1") == 2:
                request.rfile.read(int(request.headers["Content-Length"]))
                return 503, {}, b""
        return None

    with running_front(s3.endpoint.removeprefix("http://")) as front:
        front.intercept = interrupt
        objects = Bucket(s3.config(endpoint=f"http://{front.host}", prefix=new_id()))
        Repository(objects, tmp_path, shared=True).put_packed(layer.name, packed)
        assert objects.get(f"blobs/{packed.name}").content == b"".join(packed.pieces())
    assert sorted(parts) == ["1", "1", "1", "2"]


def test_an_upload_whose_source_fails_leaves_nothing(opened):
    def pieces():
        yield bytes(PART_BYTES_MIN + 1)
        raise Damaged("the source")

    objects = opened().objects
    with pytest.raises(Damaged, match="the source"):
        objects.upload_pieces("blobs/cut", pieces(), 2 * PART_BYTES_MIN)
    assert not objects.exists("blobs/cut")
