"""Time the control plane: calls that do not enter the guest, and listing with many paused sandboxes."""

import http.client
import json
import signal
import sqlite3
import statistics
import time
from contextlib import closing

import msgspec
import psutil
from e2b import Sandbox
from msgspec.structs import replace

from agentenv.model import new_id
from tests.running_server import running_server

CALLS = 300
PAUSED = 10_000
OVERHEAD_MS_MAX = 3


def timed(server, calls, count=CALLS):
    """For each call, the median time with the standard library's client, and the server's mean CPU time, in ms."""
    figures, process = {}, psutil.Process(server.process.pid)
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        for name, (method, path, body) in calls.items():
            times, cpu_before = [], sum(process.cpu_times()[:2])
            for _ in range(count):
                began = time.perf_counter()
                connection.request(method, path, body and json.dumps(body).encode(), {"X-API-Key": server.api_key})
                reply = connection.getresponse()
                content = reply.read()
                times.append(time.perf_counter() - began)
                assert reply.status < 300, content
            cpu_seconds = sum(process.cpu_times()[:2]) - cpu_before
            figures[name] = round(statistics.median(times) * 1000, 2), round(cpu_seconds / count * 1000, 2)
    return figures


def overhead(server):
    with Sandbox.create(timeout=3600) as sandbox:
        server.wait_for_pools()
        path = f"/sandboxes/{sandbox.sandbox_id}"
        calls = {
            "health": ("GET", "/health", None),
            "get": ("GET", path, None),
            "list": ("GET", "/v2/sandboxes", None),
            "connect": ("POST", f"/v2{path}/connect", {"timeout": 60}),
            "set timeout, with its sync to disk": ("POST", f"{path}/timeout", {"timeout": 3600}),
            "logs": ("GET", f"/v2{path}/logs", None),
        }
        return timed(server, calls)


def limits(server):
    """The rates at which the server's own process would fill one core, however fast the guests were."""

    def rate(job, count):
        before = sum(process.cpu_times()[:2])
        for _ in range(count):
            job()
        return round(count / (sum(process.cpu_times()[:2]) - before))

    process = psutil.Process(server.process.pid)
    with Sandbox.create(timeout=3600) as sandbox:
        server.wait_for_pools()
        return {
            "commands": rate(lambda: sandbox.commands.run("true"), CALLS),
            "pauses and resumes": rate(lambda: sandbox.pause() and sandbox.connect(), CALLS // 3),
            "creates and kills": rate(lambda: Sandbox.create().kill(), CALLS // 10),
        }


def stop_and_fill(server):
    """Fills the server's records with copies of one paused sandbox's, and returns that sandbox."""
    original = Sandbox.create()
    original.pause()
    record = server.record(original)
    server.kill(signal.SIGTERM)
    copies = [
        replace(
            record,
            id=new_id(),
            vm=None,
            started_at=record.started_at - number * 7919 % PAUSED,  # Resuming leaves records out of order.
            settings=replace(record.settings, metadata={"bench": "listing", "job": str(number % 100)}),
        )
        for number in range(PAUSED)
    ]
    with closing(sqlite3.connect(server.home / "records.db")) as database, database:
        database.executemany("INSERT INTO sandboxes VALUES (?, ?)", [(c.id, msgspec.json.encode(c)) for c in copies])
    return original


def listing(server):
    original = stop_and_fill(server)
    server.start()
    server.wait_for_pools()
    token = server.http.get("/v2/sandboxes").headers["X-Next-Token"]
    calls = {
        "first page of 100": ("GET", "/v2/sandboxes", None),
        "next page": ("GET", f"/v2/sandboxes?nextToken={token}", None),
        "by metadata": ("GET", "/v2/sandboxes?metadata=job%3D7", None),
        "the running ones": ("GET", "/v2/sandboxes?state=running", None),
        "get": ("GET", f"/sandboxes/{original.sandbox_id}", None),
    }
    figures = timed(server, calls, 50)
    began = time.perf_counter()
    deleted = server.http.delete("/sandboxes?metadata=bench%3Dlisting", timeout=600).json()["deleted"]
    assert len(deleted) == PAUSED
    original.kill()
    return figures, round(time.perf_counter() - began, 1)


def measure(rounds):
    with running_server() as server:
        calls, rates = overhead(server), limits(server)
        lists, delete_seconds = listing(server)
    rule = "the client's time included"
    targets = [
        {"case": name, "kind": "API", "ours": ms, "bound": OVERHEAD_MS_MAX, "rule": rule, "met": ms < OVERHEAD_MS_MAX}
        for name, (ms, _) in calls.items()
    ]
    figures = {f"{name}: server CPU, ms": cpu_ms for name, (_, cpu_ms) in calls.items()}
    figures |= {f"{name} for a second of the server's CPU": rate for name, rate in rates.items()}
    figures |= {f"{PAUSED} paused, {name}: median, ms": ms for name, (ms, _) in lists.items()}
    return {"targets": targets, "figures": figures | {f"{PAUSED} paused, bulk delete, s": delete_seconds}}
