"""E2B's options for making, pausing and keeping sandboxes, as its clients use them."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from e2b import Sandbox, SandboxException, SandboxNotFoundException

from tests.running_server import eventually
from tests.teams import new_team


@pytest.fixture
def api(server):
    with new_team(server) as api:
        yield api


def boot_id(sandbox):
    return sandbox.files.read("/proc/sys/kernel/random/boot_id")


def test_an_idempotency_key_makes_one_sandbox_for_its_team(server, api):
    with ThreadPoolExecutor() as threads:
        (made,) = set(threads.map(lambda _: Sandbox.create(idempotency_key="once").sandbox_id, range(3)))
    assert len(api.get("/v2/sandboxes").json()) == 1
    with pytest.raises(SandboxException, match="different request"):
        Sandbox.create(idempotency_key="once", metadata={"other": "request"})
    with new_team(server):
        assert Sandbox.create(idempotency_key="once").sandbox_id != made
    Sandbox.kill(made)
    with pytest.raises(SandboxException, match="has ended"):
        Sandbox.create(idempotency_key="once")


def test_a_repeated_fork_or_snapshot_makes_nothing_new(api):
    def post(what, key, **body):
        reply = api.post(f"/sandboxes/{parent.sandbox_id}/{what}", json=body, headers={"Idempotency-Key": key})
        assert reply.status_code == 201, reply.text
        return reply.json()

    parent = Sandbox.create(idempotency_key="same")
    with ThreadPoolExecutor() as threads:
        forks = list(threads.map(lambda _: post("fork", "same", count=2), range(2)))
        snapshots = list(threads.map(lambda _: post("snapshots", "same"), range(3)))
    assert forks == [post("fork", "same", count=2)] * 2
    assert snapshots == [post("snapshots", "same")] * 3
    assert (len(api.get("/v2/sandboxes").json()), len(api.get("/snapshots").json())) == (3, 1)
    assert post("snapshots", "other") != snapshots[0]
    path, headers = f"/sandboxes/{parent.sandbox_id}/snapshots", {"Idempotency-Key": "same"}
    assert api.post(path, json={"memory": False}, headers=headers).status_code == 409

    Sandbox.kill(forks[0][0]["sandbox"]["sandboxID"])
    ended, kept = post("fork", "same", count=2)
    assert (ended["error"]["code"], kept) == (409, forks[0][1])
    assert "sandbox" in post("fork", "other")[0]


def test_a_key_does_not_give_the_forks_of_another_step_or_seed(api):
    def fork(**body):
        return api.post(f"{path}/fork", json=body, headers={"Idempotency-Key": "same"})

    path = f"/sandboxes/{Sandbox.create().sandbox_id}"
    first, second = (api.post(f"{path}/steps").json()["step"] for _ in range(2))
    made = fork(step=first).json()
    assert fork(step=first).json() == made
    assert [fork(step=second).status_code, fork(step=first, seed=1).status_code] == [409, 409]


def test_traffic_wakes_only_a_sandbox_that_asked_for_it_and_only_with_its_token(server, api):
    waking, sleeping = Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True}), Sandbox.create()
    waking.set_timeout(0)
    eventually(lambda: waking.get_info().state == "paused")
    sleeping.pause()

    no_token = {"E2b-Sandbox-Id": waking.sandbox_id, "E2b-Sandbox-Port": "49983"}
    assert api.get("/files?path=/etc/hostname", headers=no_token).status_code == 401
    assert waking.get_info().state == "paused"
    assert waking.commands.run("echo awake").stdout == "awake\n"
    assert waking.get_info().end_at > datetime.now(UTC) + timedelta(seconds=60)
    with pytest.raises(SandboxException, match="was not found"):
        sleeping.commands.run("true")
    assert sleeping.get_info().state == "paused"


def test_a_filesystem_only_pause_or_snapshot_keeps_files_and_boots_afresh(api):
    sandbox = Sandbox.create(timeout=600, envs={"KEPT": "too"})
    first_boot = boot_id(sandbox)
    sandbox.files.write("unflushed", "before the snapshot")
    snapshot = sandbox.create_snapshot(mode="filesystem").snapshot_id
    assert boot_id(sandbox) == first_boot
    sandbox.files.write("unflushed", "before the pause")
    sandbox.commands.run("sleep 600", background=True).disconnect()
    sandbox.pause(mode="filesystem")
    assert api.get(f"/sandboxes/{sandbox.sandbox_id}").json()["pauseMode"] == "filesystem"

    with ThreadPoolExecutor() as threads:
        booting = threads.submit(Sandbox.create, snapshot, request_timeout=240)
        sandbox.connect(request_timeout=240)
        child = booting.result()
    assert len({first_boot, boot_id(sandbox), boot_id(child)}) == 3
    assert sandbox.commands.list() == []
    assert sandbox.commands.run("cat unflushed; echo , $KEPT").stdout == "before the pause, too\n"
    assert child.files.read("unflushed") == "before the snapshot"
    assert Sandbox.delete_snapshot(snapshot)


def test_connecting_without_memory_reboots_only_a_paused_sandbox(sandbox):
    first_boot = sandbox.commands.run("echo kept > file; sync; cat /proc/sys/kernel/random/boot_id").stdout
    assert boot_id(sandbox.connect(on_resume="reboot")) == first_boot
    sandbox.pause()
    sandbox.connect(on_resume="reboot", request_timeout=240)
    assert (boot_id(sandbox) == first_boot, sandbox.files.read("file")) == (False, "kept\n")


def test_retention_ends_a_sandbox_that_stays_paused(server, api):
    def look_now():  # The actor looks once a minute, and when it starts.
        server.http.delete("/admin/actors/caretaker").raise_for_status()

    brief, spared = (Sandbox.create(lifecycle={"on_timeout": "pause", "paused_retention": 1}) for _ in range(2))
    assert api.get(f"/sandboxes/{brief.sandbox_id}").json()["expiresAt"] is None
    spared.set_paused_retention(None)
    brief.set_paused_retention(3600)
    for each in spared, brief:
        each.pause()
    detail = api.get(f"/sandboxes/{brief.sandbox_id}").json()
    assert datetime.fromisoformat(detail["expiresAt"]) - datetime.fromisoformat(detail["endAt"]) == timedelta(hours=1)

    called_at = datetime.now(UTC)
    brief.set_paused_retention(7200)
    expires_at = datetime.fromisoformat(api.get(f"/sandboxes/{brief.sandbox_id}").json()["expiresAt"])
    assert expires_at >= called_at + timedelta(hours=2)  # The clock starts again.

    brief.set_paused_retention(1)
    over_at = datetime.now(UTC) + timedelta(seconds=1)
    eventually(lambda: datetime.now(UTC) > over_at)
    look_now()
    eventually(lambda: "retention" in api.get(f"/sandboxes/{brief.sandbox_id}").json().get("message", ""))
    with pytest.raises(SandboxNotFoundException):
        brief.connect()
    assert spared.get_info().state == "paused"


def test_the_v1_routes_and_refreshes(api):
    made = api.post("/sandboxes", json={"templateID": "base", "timeout": 600, "secure": False})
    assert (made.status_code, bool(made.json()["envdAccessToken"])) == (201, True)
    path = f"/sandboxes/{made.json()['sandboxID']}"

    def lasts_longer_after(action, **body):
        before = api.get(path).json()["endAt"]
        api.post(f"{path}/{action}", json=body or None).raise_for_status()
        after = api.get(path).json()["endAt"]
        assert datetime.fromisoformat(after) >= datetime.fromisoformat(before)
        return after != before

    assert not lasts_longer_after("refreshes")
    assert lasts_longer_after("refreshes", duration=900)
    assert not lasts_longer_after("connect", timeout=10)
    assert lasts_longer_after("connect", timeout=1200)
    steps = ["connect", "pause", "pause", "refreshes", "connect", "pause", "resume"]
    assert [api.post(f"{path}/{step}").status_code for step in steps] == [200, 204, 409, 409, 201, 204, 201]
    assert [api.delete(path).status_code for _ in range(2)] == [204, 404]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"network": {"exposeLocalhostPorts": False}}, "exposeLocalhostPorts"),
        ({"network": {"egressProxy": {"address": "127.0.0.1:1"}}}, "egressProxy"),
        ({"network": {"denyOutt": ["0.0.0.0/0"]}}, "denyOutt"),
        ({"iam": {"tokens": {"a": {}}}}, "iam"),
        ({"autoPauseMemory": False, "autoResume": {"enabled": True}}, "autoResume"),
        ({"customExtensionParams": {"a": 1}}, "custom_extension.url"),
        ({"cpuCount": 7}, "size is fixed"),
        ({"timeout": -1}, "timeout"),
    ],
)
def test_what_would_not_be_honoured_is_refused(server, body, cause):
    reply = server.http.post("/v2/sandboxes", json=body)
    assert (reply.status_code, reply.json()["code"]) == (400, 400)
    assert cause in reply.json()["message"]
