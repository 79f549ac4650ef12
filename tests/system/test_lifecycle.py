"""Create, fork, pause, resume, snapshot and kill, as a stock client sees them."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import Sandbox, SandboxNotFoundException

from agentenv.model import TRANSITIONS
from tests.guest_commands import DROP_CACHES, run
from tests.running_server import eventually


def state_of(server, sandbox_id):
    reply = server.http.get(f"/sandboxes/{sandbox_id}")
    return reply.json()["state"] if reply.is_success else "ended"


def test_the_base_template_has_what_clients_expect(sandbox):
    assert run(sandbox, "whoami; pwd; sudo whoami; . /etc/os-release; echo $VERSION_ID") == "user\n/home/user\nroot\n13"
    run(sandbox, "which bash python3 git curl ps ip && TERM=xterm-256color tput colors")
    assert int(run(sandbox, "grep -c BEGIN /etc/ssl/certs/ca-certificates.crt")) > 100
    assert sandbox.get_info().memory_mb == 512


def test_parent_and_siblings_never_see_each_others_writes(sandbox):
    places = "/dev/shm/in-memory ~/unsynced ~/synced"
    write = f"echo $E2B_SANDBOX_ID | tee -a {places}; sync ~/synced"
    run(sandbox, write)
    children = sandbox.fork(count=3, timeout=600)
    for each in [*children, sandbox]:
        run(each, write)
    for each in [*children, sandbox]:
        seen = run(each, f"cat {places}; {DROP_CACHES}; cat {places}")
        assert seen.split() == [sandbox.sandbox_id, each.sandbox_id] * 6
    for child in children:
        child.kill()


def test_a_fork_has_its_own_token_and_its_parents_settings(server):
    parent = Sandbox.create(metadata={"task": "7"}, envs={"COLOUR": "green"})
    (child,) = parent.fork()
    assert child.get_info().metadata == {"task": "7"}
    assert run(child, "echo $COLOUR $HOSTNAME") == f"green {child.sandbox_id}"
    tokens = [server.http.get(f"/sandboxes/{each.sandbox_id}").json()["envdAccessToken"] for each in (parent, child)]
    route = {"E2b-Sandbox-Id": child.sandbox_id, "E2b-Sandbox-Port": "49983"}
    replies = [httpx.get(f"{server.url}/files?path=/etc/hosts", headers=route | {"X-Access-Token": t}) for t in tokens]
    assert [reply.status_code for reply in replies] == [401, 200]
    parent.kill()
    child.kill()


def test_a_fork_of_a_fork_works_50_deep(server):
    sandbox = Sandbox.create(timeout=600)
    for depth in range(50):
        run(sandbox, f"echo {depth} >> /dev/shm/log; echo {depth} >> log; sync log")
        (child,) = sandbox.fork(timeout=600)
        sandbox.kill()
        sandbox = child
    seen = run(sandbox, f"{DROP_CACHES}; cat /dev/shm/log log")
    assert seen.split() == [str(depth) for depth in range(50)] * 2
    sandbox.kill()


@pytest.mark.timeout(900)
def test_a_fork_of_100_gives_100_that_answer_with_the_right_time(server, sandbox):
    def skew(child):
        before = time.time()
        guest = float(child.commands.run("echo $EPOCHREALTIME", timeout=600, request_timeout=600).stdout)
        return max(before - guest, guest - time.time())

    reply = server.http.post(f"/sandboxes/{sandbox.sandbox_id}/fork", json={"count": 100, "timeout": 900}, timeout=600)
    children = [Sandbox.connect(each["sandbox"]["sandboxID"]) for each in reply.json()]
    with ThreadPoolExecutor(4) as threads:
        assert max(threads.map(skew, children)) < 1
        assert list(threads.map(lambda child: child.kill(), children)) == [True] * 100


@pytest.mark.parametrize(
    "frozen_secs",
    [pytest.param(secs, marks=pytest.mark.config(f"orchestrator.frozen_secs = {secs}")) for secs in (0, 60)],
)
def test_20_rounds_of_write_pause_and_resume_lose_nothing(own_server, frozen_secs):
    sandbox = Sandbox.create(timeout=600)
    counter = sandbox.commands.run(
        "while read n; do all+=$n,; echo $all > seen; done", background=True, stdin=True, timeout=0
    )
    counter.disconnect()
    vmms = set()
    for number in range(20):
        sandbox.commands.send_stdin(counter.pid, f"{number}\n")
        run(sandbox, f"echo {number} >> log" + "; sync" * (number % 2))
        vmms.add(own_server.vmm_of(sandbox))
        assert sandbox.pause()
        assert not sandbox.is_running()
        eventually(lambda: bool(frozen_secs) == bool(own_server.record(sandbox).vm))
        sandbox.connect()
    assert len(vmms) == (1 if frozen_secs else 20)
    assert run(sandbox, "cat log").split() == [str(number) for number in range(20)]
    eventually(lambda: sandbox.files.read("seen") == "".join(f"{number}," for number in range(20)) + "\n")


def test_a_snapshot_starts_copies_and_outlives_its_sandbox(sandbox):
    run(sandbox, "echo before > /dev/shm/note")
    snapshot = sandbox.create_snapshot(name="Checkpoint")
    run(sandbox, "echo after > /dev/shm/note")
    sandbox.kill()
    copy = Sandbox.create("checkpoint")
    assert Sandbox.delete_snapshot(snapshot.snapshot_id)
    assert run(copy, "cat /dev/shm/note") == "before"
    copy.kill()


@pytest.mark.parametrize(
    ("options", "state"), [({}, "paused"), ({"autoPause": True}, "paused"), ({"autoPause": False}, "ended")]
)
def test_at_its_deadline_a_sandbox_pauses_unless_it_asked_to_be_killed(server, options, state):
    sandbox_id = server.http.post("/sandboxes", json={"templateID": "base", "timeout": 1, **options}).json()[
        "sandboxID"
    ]
    eventually(lambda: state_of(server, sandbox_id) == state)
    reply = server.http.delete(f"/sandboxes/{sandbox_id}")
    assert reply.status_code == 204 if state == "paused" else "its timeout ran out" in reply.json()["message"]


def test_connect_only_moves_the_deadline_later_and_timeout_moves_it_either_way(sandbox):
    def seconds_left():
        return round(sandbox.get_info().end_at.timestamp() - time.time(), -2)

    sandbox.connect(timeout=100)
    assert seconds_left() == 600
    sandbox.connect(timeout=900)
    assert seconds_left() == 900
    sandbox.set_timeout(200)
    assert seconds_left() == 200


def test_a_guest_that_reboots_ends_its_sandbox_with_that_reason(server, sandbox):
    sandbox.commands.run("sleep 0.5; /run/agentenv/usr/bin/busybox reboot -f", user="root", background=True)
    eventually(lambda: state_of(server, sandbox.sandbox_id) == "ended")
    assert "its guest rebooted or powered off" in server.http.get(f"/sandboxes/{sandbox.sandbox_id}").json()["message"]


REQUESTS = {
    "pause": ("POST", "/pause", {}),
    "resume": ("POST", "/connect", {}),
    "capture": ("POST", "/snapshots", {"name": "random-walk"}),
    "update": ("POST", "/timeout", {"timeout": 600}),
}


@pytest.mark.parametrize("seed", [1])
def test_a_random_walk_makes_exactly_the_moves_of_the_table(server, sandbox, seed):
    state, chance = "running", random.Random(seed)
    for event in chance.choices(list(REQUESTS), k=40):
        method, path, body = REQUESTS[event]
        reply = server.http.request(method, f"/sandboxes/{sandbox.sandbox_id}{path}", json=body)
        allowed = event in TRANSITIONS[state] or event == "resume"  # Connecting to a running sandbox is no move.
        assert reply.is_success if allowed else reply.status_code == 409, (state, event, reply.text)
        state = TRANSITIONS[state].get(event, state)
        assert state_of(server, sandbox.sandbox_id) == state
    sandbox.kill()
    for method, path, body in REQUESTS.values():
        assert server.http.request(method, f"/sandboxes/{sandbox.sandbox_id}{path}", json=body).status_code == 404
    Sandbox.delete_snapshot("random-walk")


def test_requests_that_come_at_once_are_served_in_turn_or_get_a_409(server, sandbox):
    def send(event):
        method, path, body = REQUESTS[event]
        return server.http.request(method, f"/sandboxes/{sandbox.sandbox_id}{path}", json=body)

    run(sandbox, "echo kept > /dev/shm/note")
    with ThreadPoolExecutor(12) as threads:
        for reply in threads.map(send, list(REQUESTS) * 9):
            assert reply.is_success or (reply.status_code == 409 and "paused" in reply.json()["message"])
    assert run(sandbox.connect(), "cat /dev/shm/note") == "kept"
    Sandbox.delete_snapshot("random-walk")


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/v2/sandboxes", '{"templateID": "nope"}', 404, "template 'nope' does not exist"),
        ("/v2/sandboxes", '{"templateID": "base:nope"}', 404, "tag 'nope'"),
        ("/v2/sandboxes", '{"templateID": ', 400, "truncated"),
        ("/v2/sandboxes", b"\xff\xfe", 400, "malformed"),
        ("/v2/sandboxes", '{"timeout": -1}', 400, "timeout"),
        ("/v2/sandboxes", '{"envVars": {"A=B": "c"}}', 400, "envVars"),
        ("/v2/sandboxes", '{"memoryMB": 1024}', 400, "its size is fixed"),
        ("/v2/sandboxes", " " * 5_000_000, 413, "over the limit"),
        ("/sandboxes/nope/pause", "", 404, "sandbox 'nope' was not found"),
        ("/sandboxes/{id}/fork", '{"count": 0}', 400, "count"),
        ("/sandboxes/{id}/fork", '{"count": 101}', 400, "<= 100"),
        ("/sandboxes/{id}/timeout", "{}", 400, "timeout"),
        ("/sandboxes/{id}/snapshots", '{"name": "a b"}', 400, "'a b' is no name"),
        ("/nowhere", "", 404, "/nowhere"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_gets_the_right_status_and_its_cause(server, sandbox, path, body, status, cause):
    reply = server.http.post(path.format(id=sandbox.sandbox_id), content=body)
    assert (reply.status_code, reply.json()["code"]) == (status, status)
    assert cause in reply.json()["message"]


def test_variables_cannot_pile_up_past_their_limit_through_snapshots(server):
    def large(name):
        return {f"{name}{number}": "x" * 100_000 for number in range(2)}

    with Sandbox.create(envs=large("A")) as first:
        first.create_snapshot(name="piled")
    with Sandbox.create("piled", envs=large("B")) as second:
        second.create_snapshot(name="piled")
    reply = server.http.post("/v2/sandboxes", json={"templateID": "piled", "envVars": large("C")})
    assert (reply.status_code, "the limit is" in reply.text) == (400, True)
    Sandbox.delete_snapshot("piled")


def test_a_killed_sandbox_is_gone(sandbox):
    assert sandbox.kill()
    assert not sandbox.kill()
    assert not sandbox.is_running()
    with pytest.raises(SandboxNotFoundException):
        sandbox.connect()
