"""Every ending has a typed reason, which says whose fault it was. A drain ends nothing."""

import os
import signal
import subprocess
import time

import pytest
from e2b import Sandbox

from tests.running_server import eventually, running_server
from tests.shared_repository import at, node, seeded_directory

OUT_OF_MEMORY = (
    'echo 2 > /proc/sys/vm/panic_on_oom; python3 -c \'b"x" * (470 << 20); [b"x" * 99999 for _ in range(9999)]\''
)
CAUSES = {
    "killed": ("user", lambda _, sandbox: sandbox.kill()),
    "deadline": ("user", lambda _, sandbox: sandbox.set_timeout(0)),
    "guest_shutdown": ("user", lambda _, sandbox: as_root(sandbox, "echo b > /proc/sysrq-trigger")),
    "guest_panic": ("user", lambda _, sandbox: as_root(sandbox, "echo c > /proc/sysrq-trigger")),
    "guest_out_of_memory": ("user", lambda _, sandbox: as_root(sandbox, OUT_OF_MEMORY)),
    "host_fault": ("host", lambda server, sandbox: os.kill(server.vmm_of(sandbox), signal.SIGKILL)),
}


def as_root(sandbox, command):
    sandbox.commands.run(f"read; {command}", user="root", background=True, stdin=True).send_stdin("\n")


@pytest.mark.parametrize("reason", CAUSES)
def test_an_ending_says_why_and_whose_fault_it_was(server, reason):
    fault, cause = CAUSES[reason]
    sandbox = Sandbox.create(lifecycle={"on_timeout": "kill"})
    path = f"/sandboxes/{sandbox.sandbox_id}"
    assert server.http.get(f"{path}/ending").json() is None
    server.http.delete(f"/admin/actors/sandboxes/{sandbox.sandbox_id}")  # An adopted VM tells as much.
    eventually(lambda: server.http.post(f"{path}/refreshes", json={}).is_success)
    cause(server, sandbox)
    eventually(lambda: server.http.get(path).status_code == 404, 120)
    ending = server.http.get(f"{path}/ending").json()
    assert (ending["reason"], ending["fault"]) == (reason, fault), ending
    assert server.http.post(f"{path}/pause", json={}).json()["ending"] == ending


def test_a_request_does_not_bring_back_a_sandbox_whose_time_is_over(server, sandbox):
    path = f"/sandboxes/{sandbox.sandbox_id}"
    sandbox.pause()
    assert server.http.put(f"{path}/paused-retention", json={"pausedRetentionSeconds": 1}).is_success
    time.sleep(1.1)
    assert server.http.post(f"{path}/connect", json={}).json()["ending"]["reason"] == "retention"


def test_a_drained_nodes_sandboxes_carry_on_at_their_next_request_on_any_node():
    with seeded_directory() as store:
        config = f'[snapshot]\nsync_secs = 0.2\n[backend.posix_fs]\nsnapshot_store = "{store}"\n'
        with node(config) as first, node(config) as second:
            moving, staying = (Sandbox.create(timeout=600, **at(first)) for _ in range(2))
            first.http.post("/volumes", json={"name": "local"}).raise_for_status()
            options = {"lifecycle": {"on_timeout": "kill"}, "volume_mounts": {"/mnt/local": "local"}}
            doomed = Sandbox.create(timeout=600, **options, **at(first))
            for each in (moving, staying):
                each.commands.run("echo kept > /dev/shm/a")
            deadline = moving.get_info().end_at
            drained = first.http.post("/admin/drain").json()
            everyone = sorted(each.sandbox_id for each in (moving, staying, doomed))
            assert (sorted(drained["paused"]), drained["failed"], drained["kept"]) == (
                everyone,
                {},
                [doomed.sandbox_id],
            )
            assert not [command for command in first.processes().values() if "-name" in command]
            assert first.http.get("/nodes").json()[0]["status"] == "draining"
            assert first.http.post("/v2/sandboxes", json={}).status_code == 503
            assert first.http.post(f"/v2/sandboxes/{staying.sandbox_id}/connect", json={}).status_code == 503

            moved = Sandbox.connect(moving.sandbox_id, timeout=1, **at(second))
            assert moved.commands.run("cat /dev/shm/a").stdout == "kept\n"
            assert 0 <= (moved.get_info().end_at - deadline).total_seconds() < 60

            first.http.delete("/admin/drain")
            assert staying.commands.run("cat /dev/shm/a").stdout == "kept\n"  # With no connect.
            assert doomed.pause()  # A pause that its client has asked for lasts.
            assert not doomed.is_running()


def test_a_backup_of_a_drained_home_runs_elsewhere(own_server):
    sandbox = Sandbox.create(timeout=600)
    sandbox.commands.run("echo kept | tee a > /dev/shm/a")
    assert own_server.http.post("/admin/drain").json() == {"paused": [sandbox.sandbox_id], "failed": {}, "kept": []}
    own_server.kill(signal.SIGTERM)
    with running_server() as other:
        other.kill(signal.SIGTERM)
        copy = 'rm -r "$1"/* && tar --sparse --one-file-system -C "$0" -cf - . | tar -C "$1" -xf -'
        subprocess.run(["bash", "-o", "pipefail", "-c", copy, own_server.home, other.home], check=True)
        other.start()
        assert Sandbox.connect(sandbox.sandbox_id).commands.run("cat a /dev/shm/a").stdout == "kept\nkept\n"
