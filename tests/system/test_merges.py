"""Layers are merged while their sandbox runs, and it never notices."""

import os

import pytest
from e2b import Sandbox

from agentenv.actors.storage.merger import DISK_DEPTH, MEMORY_DEPTH
from tests.guest_commands import DROP_CACHES, run
from tests.running_server import eventually, running_server


@pytest.fixture(scope="module")
def server():
    """Its own, since the tests look at all of its layers."""
    with running_server("orchestrator.frozen_secs = 0") as server:
        yield server


def wait_for_merges(server):
    def is_idle(actor):
        return all(map(is_idle, actor.get("children", ()))) and not (actor["name"] == "merger" and actor["mail"])

    eventually(lambda: all(map(is_idle, server.http.get("/admin/actors").json())))


def test_a_sandbox_that_is_paused_again_and_again_stays_shallow_and_whole(server, sandbox):
    rounds = range(DISK_DEPTH + 4)
    for number in rounds:
        run(sandbox, f"echo {number} | tee -a /dev/shm/log >> log; sync log")
        wait_for_merges(server)
        sandbox.pause()
        snapshot = server.record(sandbox).snapshot
        assert len(snapshot.disk) <= DISK_DEPTH + 2
        assert len(snapshot.memory) <= MEMORY_DEPTH + 2
        sandbox.connect()
    assert run(sandbox, f"{DROP_CACHES}; cat /dev/shm/log log").split() == [str(number) for number in rounds] * 2
    assert "a capture waits" not in server.log


def test_a_running_guest_carries_on_over_a_merge_that_frees_what_it_deleted(server):
    def fork_and_kill():
        sandbox.fork()[0].kill()

    layers = server.home / "layers"
    sandbox = Sandbox.create(timeout=600)
    before = set(os.listdir(layers))
    run(sandbox, "echo kept > kept; yes | head -c 64M | dd of=large bs=1M iflag=fullblock oflag=direct; sync")
    fork_and_kill()
    large = layers / server.record(sandbox).snapshot.disk[-1]
    assert large.stat().st_size >= 64 << 20
    run(sandbox, "rm large; sync; sudo fstrim /")
    fork_and_kill()
    wait_for_merges(server)
    fork_and_kill()
    eventually(lambda: not large.exists())
    assert run(sandbox, f"{DROP_CACHES}; cat kept; ls") == "kept\nkept"
    sandbox.kill()

    def is_swept():
        assert set(os.listdir(layers)) - before == set()

    eventually(is_swept)
