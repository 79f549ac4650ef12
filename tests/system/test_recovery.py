"""Killing any part of the server loses no sandbox, and killing the sandboxes leaves nothing behind."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import httpx
import psutil
import pytest
from e2b import Sandbox

from agentenv.actors.vm import host_name
from tests.chaos import leaks
from tests.guest_commands import DROP_CACHES, run
from tests.running_server import eventually, running_server, stalled

CHECK_DISK = f"{DROP_CACHES}; cmp data /dev/shm/data && echo whole"


@pytest.fixture(scope="module")
def server():
    with running_server() as server:
        yield server


def actors(server):
    def paths(listing, prefix):
        return [
            path
            for each in listing
            for path in (prefix + each["name"], *paths(each.get("children", []), f"{prefix}{each['name']}/"))
        ]

    return paths(server.http.get("/admin/actors").json(), "")


def kill_actors(server, prefix):
    doomed = [path for path in actors(server) if path.startswith(prefix)]
    assert doomed
    for path in doomed:
        server.http.delete(f"/admin/actors/{path}")


def kill_storage_daemon(server):
    (pid,) = (pid for pid, command in server.processes().items() if "agentenv.storage.daemon" in command)
    os.kill(pid, signal.SIGKILL)


def restart(server, how):
    server.kill(how)
    server.start()


FAULTS = {
    "sandbox actors": lambda server: kill_actors(server, "sandboxes/"),
    "storage actors": lambda server: kill_actors(server, "storage/"),
    "every actor": lambda server: kill_actors(server, ""),
    "storage daemon": kill_storage_daemon,
    "server killed": lambda server: restart(server, signal.SIGKILL),
    "server stopped": lambda server: restart(server, signal.SIGTERM),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_running_sandbox_is_adopted_and_a_paused_one_resumes(server, fault):
    running = Sandbox.create(timeout=600)
    run(running, "head -c 1M /dev/urandom | tee /dev/shm/data > data; sync")
    (paused,) = running.fork(timeout=600)
    paused.pause()
    writes = (
        "until read -t 0; do dd if=/dev/shm/data of=data bs=64k oflag=direct conv=notrunc status=none || exit; done"
    )
    writer = running.commands.run(writes, background=True, stdin=True, timeout=0)
    writer.disconnect()
    vmm = server.vmm_of(running)

    FAULTS[fault](server)

    eventually(lambda: server.http.post(f"/v2/sandboxes/{paused.sandbox_id}/connect", json={}).is_success)
    running.commands.send_stdin(writer.pid, "\n")
    assert running.commands.connect(writer.pid).wait().exit_code == 0
    assert server.vmm_of(running) == vmm
    (child,) = running.fork()
    for each in (running, paused, child):
        assert run(each, CHECK_DISK) == "whole"
        each.kill()


@pytest.mark.parametrize("fault", ["sandbox actors", "server killed"])
def test_a_fault_at_any_moment_of_pausing_forking_and_resuming_loses_nothing(server, fault):
    sandbox = Sandbox.create(timeout=600)
    run(sandbox, "head -c 1M /dev/urandom | tee /dev/shm/data > data")
    path = f"/sandboxes/{sandbox.sandbox_id}"

    def churn():
        with suppress(httpx.TransportError):
            for step in ("pause", "connect", "fork", "pause", "connect"):
                server.http.post(f"{path}/{step}", json={})

    for delay_ms in (3, 8, 15, 25, 40, 70):
        client = threading.Thread(target=churn)
        client.start()
        time.sleep(delay_ms / 1000)
        FAULTS[fault](server)
        client.join()
        eventually(lambda: server.http.post(f"{path}/connect", json={}).is_success)
        assert run(sandbox, CHECK_DISK) == "whole"
    server.kill_sandboxes()


def test_a_deadline_fires_after_a_restart(server):
    sandbox = Sandbox.create(timeout=3)
    restart(server, signal.SIGKILL)
    eventually(lambda: server.record(sandbox).state == "paused")
    sandbox.kill()


@pytest.mark.config("orchestrator.guest_answer_secs = 2")
def test_a_sandbox_whose_vmm_stalls_carries_on_afterwards_or_can_be_killed_meanwhile(own_server):
    returning, stuck = Sandbox.create(), Sandbox.create()
    vmms = [own_server.vmm_of(each) for each in (returning, stuck)]
    with stalled(vmms[0]), stalled(vmms[1]):
        assert own_server.http.post(f"/sandboxes/{returning.sandbox_id}/pause").status_code == 503
        restart(own_server, signal.SIGKILL)
        assert stuck.kill()
        eventually(lambda: vmms[1] not in own_server.processes())
    eventually(
        lambda: own_server.http.post(f"/sandboxes/{returning.sandbox_id}/timeout", json={"timeout": 60}).is_success
    )
    assert run(returning, "echo back") == "back"


def test_a_guest_that_was_held_when_the_server_died_goes_on(server, sandbox):
    os.kill(server.vmm_of(sandbox), signal.SIGSTOP)
    restart(server, signal.SIGKILL)
    assert run(sandbox, "echo back") == "back"


def test_a_process_that_only_calls_itself_a_vm_is_left_alone(server):
    names = [f"{host_name(server.home)}-{rest}" for rest in ("../layers", "a" * 20)]
    sleeper = ["sh", "-c", "read line", "-name"]
    with (
        subprocess.Popen([*sleeper, names[0]], stdin=subprocess.PIPE) as with_a_path,
        subprocess.Popen([*sleeper, names[1]], stdin=subprocess.PIPE, user="nobody") as another_users,
    ):
        restart(server, signal.SIGKILL)
        assert (with_a_path.poll(), another_users.poll()) == (None, None)
    assert os.listdir(server.home / "layers")


def holdings(server):
    return leaks.holdings(server) | {
        "published": sorted(os.listdir(server.home / "snapshot-store/layers")),
        "actors": sorted(path.partition("-")[0] for path in actors(server) if "/layer-" not in path),
    }


@pytest.mark.config("pool.high_watermark = 2")
def test_after_all_sandboxes_are_killed_nothing_is_left_over(own_server):
    server = own_server
    server.wait_for_pools()
    before = holdings(server)
    parent = Sandbox.create()
    run(parent, "head -c 100M /dev/zero | tr '\\0' x | tee /dev/shm/data > data; sync")
    children = parent.fork(count=3)
    snapshot = children[0].create_snapshot().snapshot_id
    Sandbox.create(snapshot).pause()
    children[1].pause()
    assert holdings(server) != before
    server.kill_sandboxes()
    Sandbox.delete_snapshot(snapshot)

    def back_to_the_start():
        with suppress(FileNotFoundError, psutil.NoSuchProcess):  # It went while it was being looked at.
            assert holdings(server) == before
            return True
        return False

    eventually(back_to_the_start, 60)
    assert server.kill(signal.SIGTERM) == 0
    assert (server.processes(), leaks.cgroups_of(server), leaks.links_of(server)) == ({}, [], [])


def test_a_second_server_is_kept_out_of_a_home_in_use(server):
    variables = {"AENV_HOME_PATH": str(server.home)}
    command = [sys.executable, "-m", "agentenv.server", "--setup-only"]
    second = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert second.returncode == 1
    assert second.stderr.startswith(f"aenv-server: another server is using {server.home}")
