"""Metrics as Prometheus reads them, and the log as a collector does."""

import json
import re
import socket

import httpx
import pytest
from e2b import Sandbox
from prometheus_client.parser import text_string_to_metric_families

from tests.prepared import ROOT
from tests.running_server import eventually
from tests.teams import new_team

REQUESTS = "agentenv_http_request_duration_seconds_count"


class Scrape:
    def __init__(self, server):
        reply = httpx.get(f"{server.url}/metrics", timeout=60).raise_for_status()
        assert reply.headers["Content-Type"].startswith("text/plain; version=0.0.4")
        self.text = reply.text
        self.families = list(text_string_to_metric_families(reply.text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        return sum(each.value for each in self.samples if each.name == name and labels.items() <= each.labels.items())


def lines(server, **wanted):
    """Every whole line must be JSON."""
    parsed = [json.loads(line) for line in server.log.split("\n")[:-1]]
    return [line for line in parsed if wanted.items() <= line.items()]


def test_metrics_follow_a_sandbox_through_its_life(server):
    def grew(name, **labels):
        return now(name, **labels) - before(name, **labels)

    before = Scrape(server)
    sandbox = Sandbox.create()
    sandbox.commands.run("true")
    server.http.delete(f"/admin/actors/sandboxes/{sandbox.sandbox_id}").raise_for_status()
    eventually(lambda: Scrape(server)("agentenv_sandbox_memory_bytes", kind="private") > 1 << 20)
    now = Scrape(server)
    assert now("agentenv_sandboxes", state="running") >= 1
    assert now("agentenv_allocated_memory_bytes") >= 512 << 20
    assert grew("agentenv_sandbox_starts_total", status="ok") == 1
    assert grew("agentenv_pool_takes_total", pool="warm") == 1
    assert grew("agentenv_actor_restarts_total", actor="sandboxes") == 1
    assert grew(REQUESTS, route="/process.Process/Start", route_source="proxy_header", status="2xx") == 1
    assert now("agentenv_store_bytes", store="repository") > 0
    assert sandbox.sandbox_id not in now.text

    sandbox.pause()
    assert Scrape(server)("agentenv_sandboxes", state="paused") >= 1
    sandbox.kill()
    now = Scrape(server)
    assert grew(REQUESTS, method="POST", route="/sandboxes/{sandbox_id}/pause", route_source="control_plane") == 1
    assert grew("agentenv_sandbox_endings_total", reason="killed") == 1


def test_clients_cannot_make_up_labels(server):
    for number in range(3):
        word = f"madeup{number}"
        server.http.get(f"/{word}")
        server.http.get(f"/sandboxes/{word}")
        server.http.request(word.upper(), "/health")
        for port in (49983, 1000 + number):
            server.http.get(f"/{word}", headers={"E2b-Sandbox-Id": word, "E2b-Sandbox-Port": str(port)})
    now = Scrape(server)
    assert "madeup" not in now.text.lower()
    assert now(REQUESTS, method="OTHER") >= 3
    assert now(REQUESTS, route="/proxy/*", status="5xx") >= 3


def test_the_manual_lists_every_metric(server):
    served = set(re.findall(r"^# TYPE (agentenv_\w+)", Scrape(server).text, re.MULTILINE))
    assert served == set(re.findall(r"^\| `(agentenv_\w+)", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE))


def test_a_line_from_an_actor_names_the_request_that_caused_it(server):
    sandbox_id = server.http.post("/sandboxes", json={}).json()["sandboxID"]
    request = server.http.delete(f"/sandboxes/{sandbox_id}").headers["X-Request-Id"]
    events = [line["event"] for line in lines(server, request=request, sandbox=sandbox_id)]
    assert events == ["ended", "request"]


def test_what_an_actor_does_later_names_no_request(server):
    sandbox_id = server.http.post("/sandboxes", json={"timeout": 1, "autoPause": False}).json()["sandboxID"]
    (line,) = eventually(lambda: lines(server, event="ended", sandbox=sandbox_id))
    assert "request" not in line
    assert lines(server, event="request", sandbox=sandbox_id, route="/sandboxes", status=201)


def test_every_reply_has_an_id_and_a_plain_one_of_the_clients_is_kept(server):
    def id_of(path, **headers):
        return httpx.get(server.url + path, headers=headers).headers["X-Request-Id"]

    assert len({id_of("/health"), id_of("/sandboxes"), id_of("/nowhere"), id_of("/proxy/x")}) == 4
    assert id_of("/health", **{"X-Request-Id": "episode-7.step_2"}) == "episode-7.step_2"
    for odd in ('a"b', "x" * 65):
        assert re.fullmatch("[0-9a-f]{16}", id_of("/health", **{"X-Request-Id": odd}))


@pytest.mark.config('[metrics]\naccess = "admin"\n[log]\nlevel = "debug"\n[pool]\nlow_watermark = 0')
def test_metrics_behind_a_key_and_a_log_of_every_request(own_server):
    url, key = f"{own_server.url}/metrics", own_server.api_key
    assert httpx.get(url).status_code == 401
    assert httpx.get(url, headers={"Authorization": f"Bearer {key}"}).status_code == 200
    with new_team(own_server) as team:
        assert team.get("/metrics").status_code == 403
    own_server.http.get(f"/sandboxes/{key}?signature={key}")
    with socket.create_connection(("127.0.0.1", own_server.port)) as connection:
        connection.sendall(f"not http {key}\r\n\r\n".encode())
        connection.recv(1000)
    assert [line["status"] for line in lines(own_server, route="/metrics")] == [401, 200, 403]
    assert key not in own_server.log
