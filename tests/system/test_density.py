"""A node that is short of memory queues, parks and spills, and loses nothing."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from e2b import Sandbox

from agentenv.vmm.host_memory import private_mib
from tests.guest_commands import run
from tests.held_node import held_server, memory
from tests.running_server import eventually, stalled

# Never enough to be comfortable, but enough to start: whatever may be parked is.
ALWAYS_SHORT = "[orchestrator]\nmin_available_memory_mib = 3000\npark_after_idle_secs = 1\n"
HOLD = """python3 -c '
import hashlib, os
data = os.urandom(1 << 20) * {mib}
before = hashlib.md5(data[::4093]).digest()
print("holding", flush=True)
input()
print(hashlib.md5(data[::4093]).digest() == before)'"""


@pytest.fixture(scope="module")
def server():
    with held_server(4400, ALWAYS_SHORT) as server:
        yield server


def parked(server, sandbox):
    eventually(lambda: (record := server.record(sandbox)).parked == "parked" and not record.vm, 120)
    return sandbox


def vmms(server):
    return [pid for pid, command in server.processes().items() if "-name" in command]


def test_a_parked_sandbox_is_running_as_its_client_sees_it(server, sandbox):
    run(sandbox, "echo memory > /dev/shm/a; echo disk > b")
    before = sandbox.get_info()
    after = parked(server, sandbox).get_info()
    assert (after.state, after.started_at, after.end_at) == ("running", before.started_at, before.end_at)
    eventually(lambda: not vmms(server))  # The pools have gone too.

    sandbox.set_timeout(900)
    assert sandbox.connect(timeout=10).sandbox_id == sandbox.sandbox_id
    (child,) = sandbox.fork()
    assert server.record(sandbox).parked  # None of that needed the guest.
    assert run(child, "cat /dev/shm/a b; echo child > b") == "memory\ndisk"
    child.kill()

    began = time.time()
    assert began - 1 < float(run(sandbox, "date +%s.%N")) < time.time() + 1
    assert sandbox.files.read("b") == "disk\n"
    assert sandbox.get_info().started_at == before.started_at


def test_a_parked_sandbox_outlasts_the_server_and_keeps_its_deadline(server):
    kept, doomed, pausing = (
        Sandbox.create(timeout=600, lifecycle={"on_timeout": end}) for end in ("kill", "kill", "pause")
    )
    for each in (kept, doomed, pausing):
        run(each, "echo kept > /dev/shm/a")
    for each in (kept, doomed, pausing):
        parked(server, each)
    doomed.set_timeout(2)
    pausing.set_timeout(2)
    server.kill(signal.SIGKILL)
    server.start()
    eventually(lambda: (server.record(doomed).state, server.record(pausing).state) == ("ended", "paused"))
    assert server.record(doomed).ending.reason == "deadline"
    assert run(kept, "cat /dev/shm/a") == run(pausing.connect(), "cat /dev/shm/a") == "kept"
    server.kill_sandboxes()


def test_nothing_that_is_doing_work_is_parked(server):
    commanding, detached, watched, idle = (Sandbox.create(timeout=600) for _ in range(4))
    commanding.commands.run("sleep 600", background=True, timeout=0).disconnect()
    run(detached, "setsid sleep 600 >/dev/null 2>&1 &")
    watched.files.make_dir("d")
    watching = {"json": {"path": "d"}, "headers": {"E2b-Sandbox-Id": watched.sandbox_id, "E2b-Sandbox-Port": "49983"}}
    watching["headers"] |= {"X-Access-Token": server.record(watched).envd_token}
    watching["headers"] |= {"Content-Type": "application/connect+json"}
    frame = b'\0\0\0\0\x0c{"path":"d"}'
    with server.http.stream(
        "POST", "/filesystem.Filesystem/WatchDir", content=frame, headers=watching["headers"]
    ) as reply:
        chunks = reply.iter_bytes()
        assert b"start" in next(chunks)
        instances = [server.record(each).instance for each in (commanding, detached, watched)]
        for _ in range(2):  # The others have been idle for longer, so they were asked first.
            run(idle, "true")
            parked(server, idle)
        records = [server.record(each) for each in (commanding, detached, watched)]
        assert [(each.instance, each.parked) for each in records] == [(each, None) for each in instances]
    run(detached, "kill $(grep -l ^sleep /proc/[0-9]*/comm | cut -d/ -f3)")
    parked(server, detached)
    parked(server, watched)
    server.kill_sandboxes()


def test_more_sandboxes_than_fit_all_keep_their_state():
    with held_server(900, "orchestrator.min_available_memory_mib = 256\n") as server, ThreadPoolExecutor(3) as threads:

        def start(number):
            sandbox = Sandbox.create(timeout=900)
            run(sandbox, f"echo {number} > /dev/shm/number; head -c 24M /dev/zero | tr '\\0' x > /dev/shm/filler")
            return sandbox

        sandboxes = list(threads.map(start, range(14)))
        assert memory(server)["parked"] > 0
        numbers = threads.map(lambda each: int(run(each, "cat /dev/shm/number")), sandboxes)
        assert list(numbers) == list(range(14))


def start_to_hold(sandbox, mib):
    return sandbox.commands.run(HOLD.format(mib=mib), background=True, stdin=True, timeout=0)


def wait_until_it_holds(command):
    next(output for output, _, _ in command if output and "holding" in output)


def still_holds_the_same(server, sandbox, command):
    eventually(lambda: server.record(sandbox).is_awake, 200)
    sandbox.commands.send_stdin(command.pid, "\n")
    return command.wait().stdout.split() == ["holding", "True"]


def test_guests_that_outgrow_the_node_are_spilled_and_finish_their_work():
    with held_server(1000, "orchestrator.min_available_memory_mib = 256\n") as server:
        sandboxes = [Sandbox.create(timeout=900) for _ in range(3)]
        commands = [start_to_hold(each, 300) for each in sandboxes]

        def finish(sandbox, command):
            wait_until_it_holds(command)
            eventually(lambda: memory(server)["sunk"].get("spilled", 0), 200)
            return still_holds_the_same(server, sandbox, command)

        with ThreadPoolExecutor(3) as threads:
            assert list(threads.map(finish, sandboxes, commands)) == [True] * 3


def test_a_guest_that_grows_while_a_spill_is_slow_gets_nobody_killed():
    with held_server(900, "orchestrator = { min_available_memory_mib = 256, park_after_idle_secs = 900 }\n") as server:
        largest, growing = Sandbox.create(timeout=900), Sandbox.create(timeout=900)
        wait_until_it_holds(first := start_to_hold(largest, 350))
        with stalled(server.vmm_of(largest)):
            second = start_to_hold(growing, 380)
            eventually(lambda: memory(server)["sunk"].get("spilled", 0) or server.record(largest).ending, 200)
        assert not server.record(largest).ending
        wait_until_it_holds(second)
        assert still_holds_the_same(server, growing, second)
        growing.kill()
        assert still_holds_the_same(server, largest, first)


def test_a_start_waits_in_a_bounded_queue_and_is_then_refused(own_server):
    paused = Sandbox.create()
    paused.pause()
    own_server.kill()
    own_server.config = """
    orchestrator = { min_available_memory_mib = 100_000_000, admission_wait_secs = 3, admission_queue_max = 2 }
    """
    own_server.start()
    paths = ["/v2/sandboxes", "/v2/sandboxes", f"/v2/sandboxes/{paused.sandbox_id}/connect"]
    with ThreadPoolExecutor(3) as threads:
        replies = list(threads.map(lambda path: own_server.http.post(path, json={}), paths))
    assert {(reply.status_code, reply.headers["Retry-After"]) for reply in replies} == {(429, "1")}
    assert sorted("none came free in 3 s" in reply.text for reply in replies) == [False, True, True]
    assert sum("2 sandboxes are already waiting" in reply.text for reply in replies) == 1
    assert (own_server.record(paused).state, memory(own_server)["waiting"]) == ("paused", 0)

    with ThreadPoolExecutor(3) as threads:  # Those for one sandbox do not each wait their full time.
        replies = list(threads.map(lambda path: own_server.http.post(path, json={}), paths[2:] * 3))
    assert sorted("the request before this one" in reply.text for reply in replies) == [False, True, True]


def test_a_spilled_sandbox_with_no_room_can_end_and_otherwise_carries_on_unasked(own_server):
    killed, late, working = (Sandbox.create(timeout=600, lifecycle={"on_timeout": "kill"}) for _ in range(3))
    run(working, "echo kept > /dev/shm/a")
    own_server.kill()
    own_server.config = "orchestrator.min_available_memory_mib = 100_000_000\n"
    own_server.start()
    eventually(lambda: all(own_server.record(each).parked == "spilled" for each in (killed, late, working)), 120)
    assert killed.kill()
    late.set_timeout(1)
    eventually(lambda: own_server.record(late).state == "ended")
    assert own_server.record(late).ending.fault == "host"
    assert memory(own_server)["waiting"] == 0

    own_server.kill()
    own_server.config = ""
    own_server.start()
    eventually(lambda: own_server.record(working).is_awake, 120)
    assert run(working, "cat /dev/shm/a") == "kept"


def test_memory_that_a_guest_has_freed_is_not_kept(server, sandbox):
    script = (
        "head -c 20M /dev/urandom | tee /dev/shm/kept | md5sum; python3 -c 'b\"x\" * (250 << 20)'; sleep 600 >&- 2>&- &"
    )
    digest = run(sandbox, script)
    assert private_mib(server.vmm_of(sandbox)) > 250
    before = set(server.record(sandbox).snapshot.memory)
    run(sandbox, "kill $(grep -l ^sleep /proc/[0-9]*/comm | cut -d/ -f3)")
    layers = set(server.record(parked(server, sandbox)).snapshot.memory) - before
    assert 20 < sum(Path(server.home, "layers", each).stat().st_blocks for each in layers) >> 11 < 64
    # What was left out is used again here.
    assert run(sandbox, "python3 -c 'assert not any(bytearray(250 << 20)[::512])'; md5sum < /dev/shm/kept") == digest


def test_a_guest_with_memory_above_the_gap_loses_only_free_pages(own_server):
    small = Sandbox.create(timeout=600)
    disk = own_server.http.post(f"/sandboxes/{small.sandbox_id}/snapshots", json={"memory": False}).json()["snapshotID"]
    small.kill()
    made = own_server.http.post("/v2/sandboxes", json={"templateID": disk, "memoryMB": 3328}, timeout=280).json()
    sandbox = Sandbox.connect(made["sandboxID"], timeout=600)
    # The kernel takes from the 256 MiB above the gap first, and then from below it.
    fill = "for n in $(seq 8); do for f in kept freed; do for m in $(seq 16); do cat one; done >> $f; done; done"
    digest = run(sandbox, f"cd /dev/shm; head -c 1M /dev/urandom > one; {fill}; rm freed; cksum < kept")
    written_mib = private_mib(own_server.vmm_of(sandbox))
    (child,) = sandbox.fork()
    (layer,) = own_server.record(child).snapshot.memory
    assert 128 < Path(own_server.home, "layers", layer).stat().st_blocks >> 11 < written_mib - 128
    assert run(child, "cd /dev/shm; cp kept again; cksum < kept; cksum < again").splitlines() == [digest] * 2
