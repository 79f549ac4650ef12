"""Several servers on one repository, and what a single one does as its disk fills or its things grow old."""

import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from datetime import datetime, timedelta
from itertools import islice

import pytest
from e2b import Sandbox

from agentenv.actors.capture import PRIVATE_BYTES_MAX
from agentenv.storage import cache, remote
from agentenv.storage.objects import Bucket, Directory
from agentenv.storage.repository import Address, Repository
from tests.guest_commands import DROP_CACHES
from tests.remote_layers import running_front
from tests.running_server import eventually, running_server
from tests.s3 import running_s3
from tests.shared_repository import NO_POOLS, at, empty_caches, node, on_s3, peers, seeded_bucket, seeded_directory

MIB = 1 << 20
SETTINGS = "sync_secs = 0.5\nlocal_cache_max_gb = 0\n"
REMEMBER = "echo on-disk > ~/disk; echo in-memory > /dev/shm/memory"
RECALL = "cat ~/disk /dev/shm/memory"


@pytest.fixture(scope="module")
def s3():
    with running_s3() as s3:
        yield s3


@pytest.fixture(scope="module")
def bucket(s3):
    return seeded_bucket(s3)


@pytest.fixture(scope="module")
def front(s3):
    with running_front(s3.endpoint.removeprefix("http://")) as front:
        yield front


@pytest.fixture(scope="module")
def fleet(s3, bucket, front):
    """Three peers. A start is recorded until its sandbox is killed."""
    with peers(on_s3(s3, "local_cache_max_gb = 0\nprefetch_record_secs = 600\n", front), 3) as servers:
        yield servers


@pytest.fixture(scope="module", params=["oss", "posix_fs"])
def nodes(request):
    with ExitStack() as stack:
        if request.param == "oss":
            s3 = request.getfixturevalue("s3")
            repository, config = request.getfixturevalue("bucket"), on_s3(s3, SETTINGS)
        else:
            root = stack.enter_context(seeded_directory())
            repository = Repository(Directory(root), root / "kits", shared=True)
            config = f'[snapshot]\n{SETTINGS}[backend.posix_fs]\nsnapshot_store = "{root}"\n'
        yield stack.enter_context(node(config)), stack.enter_context(node(config)), repository


def pause(server, sandbox):
    server.http.post(f"/sandboxes/{sandbox.sandbox_id}/pause", json={"waitForUpload": True}).raise_for_status()


def connect(server, sandbox):
    return server.http.post(f"/sandboxes/{sandbox.sandbox_id}/connect", json={"timeout": 600})


def snapshot(server, sandbox, name):
    server.http.post(f"/sandboxes/{sandbox.sandbox_id}/snapshots", json={"name": name}).raise_for_status()
    return server.record(sandbox).snapshot


def collect(server, **body):
    return server.http.post("/admin/repository/gc", json=body).raise_for_status().json()


def test_a_pause_is_resumed_elsewhere_and_only_once(nodes):
    first, second, _ = nodes
    sandbox = Sandbox.create(timeout=600, **at(first))
    sandbox.commands.run(REMEMBER)
    pause(first, sandbox)
    first.kill()  # It misses all that follows, and still has the pause on its disk.
    collect(second)
    moved = Sandbox.connect(sandbox.sandbox_id, timeout=600, **at(second))
    assert moved.commands.run(f"{RECALL}; echo later > ~/disk").stdout == "on-disk\nin-memory\n"
    first.start()
    refused = connect(first, sandbox)
    assert (refused.status_code, "another node" in refused.text) == (404, True)

    moved.pause()  # Uploaded in the background this time.
    eventually(lambda: first.record(sandbox).state == "paused", 120)
    with ThreadPoolExecutor() as threads:
        statuses = [each.status_code for each in threads.map(lambda each: connect(each, sandbox), (first, second))]
    assert sorted(statuses) == [201, 404]
    winner, loser = (first, second) if statuses[0] == 201 else (second, first)
    assert Sandbox.connect(sandbox.sandbox_id, **at(winner)).commands.run(RECALL).stdout == "later\nin-memory\n"

    pause(winner, sandbox)
    assert Sandbox.kill(sandbox.sandbox_id, **at(loser))
    assert connect(winner, sandbox).status_code == 404


def test_a_pause_with_volumes_stays_on_their_node(nodes):
    first, second, _ = nodes
    first.http.post("/volumes", json={"name": "local"}).raise_for_status()
    with Sandbox.create(timeout=600, volume_mounts={"/mnt/v": "local"}, **at(first)) as sandbox:
        reply = first.http.post(f"/sandboxes/{sandbox.sandbox_id}/pause", json={"waitForUpload": True})
        assert (reply.status_code, "stays on this node" in reply.text) == (400, True)
        assert [connect(each, sandbox).status_code for each in (second, first)] == [404, 201]


def test_a_snapshot_is_shared_and_collected_only_when_no_node_reads_it(nodes):
    first, second, repository = nodes
    is_packed = isinstance(repository.objects, Bucket)
    source = Sandbox.create(timeout=600, **at(first))
    expected = source.commands.run("head -c 3000000 /dev/urandom > ~/big; sync; sha256sum ~/big").stdout
    source.commands.run(DROP_CACHES)
    taken = snapshot(first, source, "kept")
    top = taken.disk[-1]
    source.kill()

    clone = Sandbox.create("kept", timeout=600, **at(second))
    if is_packed:
        assert remote.is_remote(second.home / "layers" / top)
        eventually(lambda: not (first.home / "layers" / top).exists())  # Evicted, since the repository has it.
        eventually(lambda: repository.objects.exists(f"traces/{taken.id}.json"), 60)
    first.http.delete("/templates/kept").raise_for_status()
    eventually(lambda: second.http.get("/snapshots").json() == [])
    collect(first)
    assert repository.has_layer(top)
    assert clone.commands.run("sha256sum ~/big").stdout == expected

    clone.kill()
    folder = "addresses" if is_packed else "layers"
    eventually(lambda: folder in collect(first, dryRun=True)["garbage"])
    assert repository.has_layer(top)
    eventually(lambda: collect(first) and not repository.has_layer(top))
    ids = {(each.home / "repository-node-id").read_text().strip() for each in (first, second)}
    assert ids <= first.http.get("/admin/repository").json()["nodes"].keys()


@pytest.mark.parametrize("nodes", ["oss"], indirect=True)
def test_a_pause_needs_no_repository_and_is_uploaded_once_that_is_back(nodes, s3):
    first, second, _ = nodes
    sandbox = Sandbox.create(timeout=600, **at(first))
    sandbox.commands.run(REMEMBER)
    s3.process.send_signal(signal.SIGSTOP)
    try:
        sandbox.pause()
        assert connect(first, sandbox).status_code == 201
        sandbox.pause()
    finally:
        s3.process.send_signal(signal.SIGCONT)
    first.http.post(f"/sandboxes/{sandbox.sandbox_id}/upload").raise_for_status()
    moved = Sandbox.connect(sandbox.sandbox_id, **at(second))
    assert moved.commands.run(RECALL).stdout == "on-disk\nin-memory\n"
    moved.kill()


@pytest.mark.parametrize("nodes", ["posix_fs"], indirect=True)
def test_an_offered_pause_outlasts_an_unmounted_or_changed_repository(nodes):
    first, second, repository = nodes
    sandbox = Sandbox.create(timeout=600, **at(first))
    sandbox.commands.run(REMEMBER)
    pause(first, sandbox)
    root, config = repository.objects.root, first.config
    away = root.rename(root.with_name("away"))
    root.mkdir()
    try:
        for reply in (connect(first, sandbox), first.http.delete(f"/sandboxes/{sandbox.sandbox_id}")):
            assert (reply.status_code, "unmounted" in reply.text) == (503, True)
        first.kill()
        for first.config in (config, NO_POOLS):
            with pytest.raises(RuntimeError, match=r"the one that this home has used.*\s*$"):
                first.start()
        assert list(root.iterdir()) == []
    finally:
        first.config = config
        shutil.rmtree(root)
        away.rename(root)
    first.start()
    with Sandbox.connect(sandbox.sandbox_id, **at(first)) as resumed:
        assert resumed.commands.run(RECALL).stdout == "on-disk\nin-memory\n"
    assert "Traceback" not in second.log


def test_three_peers_that_start_a_template_together_read_it_about_once(fleet, front):
    def start(server):
        with Sandbox.create(timeout=600, request_timeout=300, **at(server)) as sandbox:
            return sandbox.commands.run("python3 -c 'print(6 * 7)'", timeout=300).stdout

    empty_caches(*fleet)
    front.blob_reads.clear()
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(start, fleet)) == ["42\n"] * 3
    assert 4 * MIB < front.blob_bytes() < 1.3 * front.distinct_blob_bytes()


def test_what_one_start_touched_of_disk_and_memory_is_fetched_ahead_of_the_next(fleet, front, bucket):
    maker, recorder, later = fleet
    work = "dd if=file iflag=direct bs=1M status=none | cksum; head -c 24M /dev/shm/file | cksum"
    with Sandbox.create(timeout=600, **at(maker)) as source:
        source.commands.run("head -c 4M /dev/urandom > /dev/shm/piece; dd if=/dev/shm/piece of=file oflag=direct bs=1M")
        # Enough for its memory to be mapped and read on demand. Less is copied whole at the start.
        source.commands.run(
            f"for n in $(seq {PRIVATE_BYTES_MAX // (4 * MIB)}); do cat /dev/shm/piece; done > /dev/shm/file"
        )
        taken = snapshot(maker, source, "traced")
    blobs = [bucket.read(f"addresses/{layer}.json", Address).name for layer in (taken.disk[-1], taken.memory[0])]

    def fetched_for_the_work(server, is_ready):
        empty_caches(*fleet)
        front.blob_reads.clear()
        with Sandbox.create("traced", timeout=600, request_timeout=300, **at(server)) as sandbox:
            sandbox.commands.run("true", timeout=300)
            eventually(is_ready, 120)
            before = list(map(front.blob_bytes, blobs))
            sandbox.commands.run(work, timeout=300)
            return [front.blob_bytes(blob) - earlier for blob, earlier in zip(blobs, before, strict=True)]

    disk, memory = fetched_for_the_work(recorder, lambda: True)
    assert (disk > 3 * MIB, memory > 3 * MIB) == (True, True)
    eventually(lambda: bucket.objects.exists(f"traces/{taken.id}.json"), 60)
    totals = list(map(front.blob_bytes, blobs))

    def has_prefetched():
        count = len(front.blob_reads)
        time.sleep(0.5)
        most = all(
            front.blob_bytes(blob) > total - work / 2
            for blob, total, work in zip(blobs, totals, (disk, memory), strict=True)
        )
        return most and count == len(front.blob_reads)

    disk_again, memory_again = fetched_for_the_work(later, has_prefetched)
    assert disk_again < disk / 4
    assert memory_again < memory / 4


def test_sandboxes_run_images_that_total_ten_times_the_cache(s3, fleet):
    cache_mib, sums = 6, {}
    with Sandbox.create(timeout=600, **at(fleet[0])) as source:
        for name in ("one", "two", "three"):  # Each covers the last one's file with its own.
            write = "head -c 20M /dev/urandom | dd of=file oflag=direct iflag=fullblock bs=1M conv=notrunc; sync"
            sums[name] = source.commands.run(f"{write}; dd if=file iflag=direct bs=1M | cksum", timeout=300).stdout
            snapshot(fleet[0], source, name)
    assert len(set(sums.values())) == 3

    def run(name):
        with Sandbox.create(name, timeout=600, request_timeout=600, **at(small)) as sandbox:
            return sandbox.commands.run("dd if=file iflag=direct bs=1M | cksum", timeout=600).stdout

    def cached_bytes():
        with suppress(FileNotFoundError):  # A listing that meets an eviction may count both the old and the new.
            return sum(path.stat().st_blocks * 512 for path in list(cache.directory_of(small.home).glob("*")))
        return 0

    bound = f"[image.cache.remote_blocks]\nmax_size_gb = {cache_mib / 1024}\n"
    with node(on_s3(s3) + bound) as small, ThreadPoolExecutor() as threads:
        running, most = [threads.submit(run, name) for name in sums], 0
        while wait(running, 0.1).not_done:
            most = max(most, cached_bytes())
        assert [each.result() for each in running] == list(sums.values())
        assert cache_mib * MIB / 2 < most <= cache_mib * MIB
        assert sum(path.stat().st_blocks * 512 for path in small.home.glob("layers/*")) < cache_mib * MIB


def test_the_operators_limits():
    config = "[orchestrator]\nfrozen_secs = 0\n[snapshot]\npaused_expiry_secs = 1\nunnamed_expiry_secs = 1\n"
    with running_server(NO_POOLS + config) as server:
        sandbox = Sandbox.create(timeout=600)
        for body in ({}, {"name": "named"}):
            server.http.post(f"/sandboxes/{sandbox.sandbox_id}/snapshots", json=body).raise_for_status()
        sandbox.pause()
        eventually(lambda: "retention" in server.http.get(f"/sandboxes/{sandbox.sandbox_id}").text, 60)
        eventually(lambda: [each["names"] for each in server.http.get("/snapshots").json()] == [["named:default"]])

        kept = Sandbox.create(timeout=600)
        server.kill()
        server.config = NO_POOLS + "[snapshot]\npaused_expiry_secs = 3600\nmin_free_mb = 1_000_000_000\n"
        server.start()
        kept.pause()
        for shown in (
            server.http.get(f"/sandboxes/{kept.sandbox_id}").json(),
            *server.http.get("/v2/sandboxes").json(),
        ):
            paused_at, expires_at = (datetime.fromisoformat(shown[key]) for key in ("endAt", "expiresAt"))
            assert abs(expires_at - paused_at - timedelta(hours=1)) < timedelta(seconds=1)

        with server.http.stream("GET", "/snapshots/named/export") as export:
            assert next(islice(export.iter_bytes(MIB), 2, None))
            assert list(server.home.glob("scratch/*")) == []
        refused = server.http.post("/sandboxes", json={"templateID": "named"})
        assert (refused.status_code, "nearly full" in refused.text) == (507, True)
