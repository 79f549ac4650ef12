"""Metrics, logs and nodes."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from e2b import Sandbox

from agentenv.actors.monitoring import FRESH_SECONDS, ROUND_SECONDS
from tests.running_server import eventually
from tests.teams import new_team

MIB = 1 << 20


@pytest.fixture
def api(server):
    with new_team(server) as api:
        yield api


def test_a_busy_sandbox_has_a_history_and_an_idle_one_is_left_alone(api):
    idle, busy = Sandbox.create(timeout=600), Sandbox.create(timeout=600)
    busy.commands.run("while :; do :; done", background=True, timeout=0).disconnect()
    time.sleep(ROUND_SECONDS * 3)
    asked_at = time.time()
    unasked = [each for each in busy.get_metrics() if each.timestamp.timestamp() < asked_at]
    assert unasked[-1].cpu_used_pct > 90
    assert len([each for each in idle.get_metrics() if each.timestamp.timestamp() < asked_at]) < len(unasked)
    assert idle.get_metrics()[-1].cpu_used_pct < 90


def test_metrics_follow_the_guest_and_never_wake_it(server, api):
    sandbox = Sandbox.create(timeout=600, lifecycle={"on_timeout": "pause", "auto_resume": True})
    path = f"/sandboxes/{sandbox.sandbox_id}/metrics"
    before = eventually(sandbox.get_metrics)[-1]
    assert 0 < before.mem_used < before.mem_total <= 512 * MIB
    sandbox.commands.run("fallocate -l 100M big")
    eventually(lambda: sandbox.get_metrics()[-1].disk_used - before.disk_used >= 100 * MIB)

    first = api.get(path).json()[0]
    assert api.get(path, params={"end": first["timestampUnix"] - 1}).json() == []
    assert api.get(path, params=dict.fromkeys(("start", "end"), first["timestampUnix"])).json() == [first]
    many = {"sandbox_ids": f"{sandbox.sandbox_id},unknown"}
    assert list(api.get("/sandboxes/metrics", params=many).json()["sandboxes"]) == [sandbox.sandbox_id]
    assert server.http.get("/sandboxes/metrics", params=many).json() == {"sandboxes": {}}  # Another team.
    assert server.http.get(path).status_code == 404

    time.sleep(FRESH_SECONDS)
    with ThreadPoolExecutor() as threads:  # A reading that is asked for during the pause must not undo it.
        pausing = threads.submit(sandbox.pause)
        eventually(lambda: bool(sandbox.get_metrics()) and pausing.done())
    time.sleep(FRESH_SECONDS)
    assert sandbox.get_metrics() == sandbox.get_metrics() != []
    assert sandbox.get_info().state == "paused"


def test_the_log_tells_a_sandboxs_life_also_after_its_end(server, api):
    sandbox = Sandbox.create()
    sandbox.pause()
    sandbox.connect().kill()
    path = f"/sandboxes/{sandbox.sandbox_id}/logs"

    def told(**query):
        return [each["message"].split()[0] for each in api.get(f"/v2{path}", params=query).json()["logs"]]

    old = api.get(path).json()
    paused_ms = int(datetime.fromisoformat(old["logs"][1]["timestamp"]).timestamp() * 1000)
    assert old["logEntries"][-1]["fields"] == {"reason": "killed"}
    assert json.loads(old["logs"][-1]["line"]) == {
        "level": "info",
        "message": "ended: it was killed",
        "reason": "killed",
    }
    assert told() == ["started", "paused", "resumed", "ended:"]
    assert told(cursor=paused_ms, limit=2) == ["paused", "resumed"]
    assert told(cursor=paused_ms, direction="backward") == ["paused", "started"]
    assert (told(search="kill"), told(level="warn")) == (["ended:"], [])
    assert len(api.get(path, params={"start": paused_ms}).json()["logs"]) == 3
    assert server.http.get(path).status_code == 404  # Another team.


def test_nodes_count_what_they_hold(server, api):
    (before,) = server.http.get("/nodes").json()
    Sandbox.create()
    Sandbox.create().pause()
    after = server.http.get(f"/nodes/{before['id']}").json()
    grown = {name: after[name] - before[name] for name in ("sandboxCount", "sandboxPausedCount", "createSuccesses")}
    assert grown == {"sandboxCount": 1, "sandboxPausedCount": 1, "createSuccesses": 2}
    for name, size in ("allocatedCPU", 1), ("pausedAllocatedMemoryBytes", 512 * MIB):
        assert after["metrics"][name] - before["metrics"][name] == size
    disk = os.statvfs(server.home)
    assert [each["totalBytes"] for each in after["metrics"]["disks"]] == [disk.f_blocks * disk.f_frsize]
    assert server.http.get("/nodes?clusterID=other").json() == []
    assert (server.http.get("/nodes/other").status_code, api.get("/nodes").status_code) == (404, 403)
