"""Two servers on one repository, and what a single one does as its disk fills or its things grow old."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from e2b import Sandbox

from agentenv.storage import remote
from agentenv.storage.objects import Bucket, Directory
from agentenv.storage.repository import Repository
from tests.running_server import eventually, running_server
from tests.s3 import running_s3
from tests.shared_repository import NO_POOLS, at, node, on_s3, seeded_bucket, seeded_directory

SETTINGS = "sync_secs = 0.5\nlocal_cache_max_gb = 0\n"
REMEMBER = "echo on-disk > ~/disk; echo in-memory > /dev/shm/memory"
RECALL = "cat ~/disk /dev/shm/memory"


@pytest.fixture(scope="module")
def s3():
    with running_s3() as s3:
        yield s3


@pytest.fixture(scope="module", params=["oss", "posix_fs"])
def nodes(request):
    with ExitStack() as stack:
        if request.param == "oss":
            s3 = request.getfixturevalue("s3")
            repository, config = seeded_bucket(s3), on_s3(s3, SETTINGS)
        else:
            root = stack.enter_context(seeded_directory())
            repository = Repository(Directory(root), root / "kits", shared=True)
            config = f'[snapshot]\n{SETTINGS}[backend.posix_fs]\nsnapshot_store = "{root}"\n'
        yield stack.enter_context(node(config)), stack.enter_context(node(config)), repository


def pause(server, sandbox):
    server.http.post(f"/sandboxes/{sandbox.sandbox_id}/pause", json={"waitForUpload": True}).raise_for_status()


def connect(server, sandbox):
    return server.http.post(f"/sandboxes/{sandbox.sandbox_id}/connect", json={"timeout": 600})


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
    source.commands.run("sudo sh -c 'echo 3 > /proc/sys/vm/drop_caches'")
    first.http.post(f"/sandboxes/{source.sandbox_id}/snapshots", json={"name": "kept"}).raise_for_status()
    taken = first.record(source).snapshot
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
    assert len(first.http.get("/admin/repository").json()["nodes"]) == 2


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


def test_the_operators_limits():
    config = "[orchestrator]\nfrozen_secs = 0\n[snapshot]\npaused_expiry_secs = 1\nunnamed_expiry_secs = 1\n"
    with running_server(NO_POOLS + config) as server:
        sandbox = Sandbox.create(timeout=600)
        for body in ({}, {"name": "named"}):
            server.http.post(f"/sandboxes/{sandbox.sandbox_id}/snapshots", json=body).raise_for_status()
        sandbox.pause()
        eventually(lambda: "retention" in server.http.get(f"/sandboxes/{sandbox.sandbox_id}").text, 60)
        eventually(lambda: [each["names"] for each in server.http.get("/snapshots").json()] == [["named:default"]])

        server.kill()
        server.config += "min_free_mb = 1_000_000_000\n"
        server.start()
        refused = server.http.post("/sandboxes", json={"templateID": "named"})
        assert (refused.status_code, "nearly full" in refused.text) == (507, True)
