"""Time the control plane: calls that do not enter the guest, and listing and watching many paused sandboxes."""

import http.client
import json
import signal
import sqlite3
import statistics
import time
from contextlib import closing

import msgspec
import psutil
import trio
from e2b import Sandbox
from msgspec.structs import replace

from agentenv import logs
from agentenv.http.visits import observed
from agentenv.model import new_id
from benches.targets import at_most, under
from benches.timing import Samples
from tests.running_server import running_server

CALLS = 300
PAUSED = 10_000
OVERHEAD_MS_MAX = 3
RESTART_MS_MAX = 2000
EMPTY_REQUESTS = 20_000
POLLS = ("/metrics", "/overview", "/overview?search=job%3D42", "/overview?offset=900", "/sandbox-trees")
RESTART = "a restart of the server"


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
    """The rates at which the server would fill a core, however fast the guests were: its event loop, and all of it."""

    def cpu_seconds():
        loop = next(each for each in process.threads() if each.id == process.pid)
        return loop.user_time + loop.system_time, sum(process.cpu_times()[:2])

    def rate(job, count):
        before = cpu_seconds()
        for _ in range(count):
            job()
        return [round(count / (now - then)) for now, then in zip(cpu_seconds(), before, strict=True)]

    process = psutil.Process(server.process.pid)
    with Sandbox.create(timeout=3600) as sandbox:
        server.wait_for_pools()
        return {
            "API calls": rate(lambda: server.http.get(f"/sandboxes/{sandbox.sandbox_id}"), CALLS * 5),
            "commands": rate(lambda: sandbox.commands.run("true"), CALLS),
            "pauses and resumes": rate(lambda: sandbox.pause() and sandbox.connect(), CALLS // 3),
            "creates and kills": rate(lambda: Sandbox.create().kill(), CALLS // 10),
        }


def stop_and_fill(server, count=PAUSED):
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
            started_at=record.started_at - number * 7919 % count,  # Resuming leaves records out of order.
            settings=replace(record.settings, metadata={"bench": "listing", "job": str(number % 100)}),
        )
        for number in range(count)
    ]
    with closing(sqlite3.connect(server.home / "records.db")) as database, database:
        database.executemany("INSERT INTO sandboxes VALUES (?, ?)", [(c.id, msgspec.json.encode(c)) for c in copies])
    return original


def with_paused(server, count):
    """Milliseconds by case, and how many VMMs there are beside those of the pools."""
    original, once = stop_and_fill(server, count), Samples()
    with once.timing(RESTART):
        server.start()
    server.wait_for_pools()
    pooled = sum(pool["ready"] for name, pool in server.http.get("/admin/pools").json().items() if name != "slots")
    vmms = sum("-name" in each for each in server.processes().values()) - pooled
    token = server.http.get("/v2/sandboxes").headers["X-Next-Token"]
    calls = {
        "first page of 100": ("GET", "/v2/sandboxes", None),
        "next page": ("GET", f"/v2/sandboxes?nextToken={token}", None),
        "by metadata": ("GET", "/v2/sandboxes?metadata=job%3D7", None),
        "the running ones": ("GET", "/v2/sandboxes?state=running", None),
        "get": ("GET", f"/sandboxes/{original.sandbox_id}", None),
    }
    figures = timed(server, calls, 50) | timed(server, {f"`GET {path}`": ("GET", path, None) for path in POLLS}, 5)
    with once.timing("delete them all"):
        deleted = server.http.delete("/sandboxes?metadata=bench%3Dlisting", timeout=600).json()["deleted"]
    assert len(deleted) == count
    original.kill()
    return {case: ms for case, (ms, *_) in (figures | dict(once)).items()}, vmms


async def empty_request_microseconds(wrap):
    """Of CPU, with no socket."""

    async def answer(scope, receive, send):
        await send({"type": "http.response.start", "status": 204, "headers": []})

    async def send(event):
        pass

    app, began = wrap(answer), time.thread_time()
    for _ in range(EMPTY_REQUESTS):
        await app({"type": "http", "method": "GET", "headers": [(b"host", b"a")] * 8}, None, send)
    return (time.thread_time() - began) / EMPTY_REQUESTS * 1e6


def measure(_rounds):
    with running_server() as server:
        calls, rates = overhead(server), limits(server)
        (few, _), (many, vmms) = (with_paused(server, count) for count in (PAUSED // 10, PAUSED))
    logs.configure(logs.LogConfig(), {})
    watched, plain = (trio.run(empty_request_microseconds, wrap) for wrap in (observed, lambda app: app))

    targets = [
        under(f"{name}, ms", ms, OVERHEAD_MS_MAX, "the client's time included") for name, (ms, _) in calls.items()
    ]
    targets += [
        under(f"{PAUSED:,} paused: a restart, ms", many[RESTART], RESTART_MS_MAX, "2 s"),
        at_most(f"{PAUSED:,} paused: processes", vmms, 0, "none"),
    ]
    tables = {
        "Calls that do not enter the guest.": [
            ["Call", "Median round trip, ms", "The server's CPU, ms"],
            *([name, *each] for name, each in calls.items()),
        ],
        "How many fit in a second of CPU. The loop has one core; other threads can use more, unless they run Python.": [
            ["Operation", "The event loop's thread", "The server's whole process"],
            *([name, *each] for name, each in rates.items()),
        ],
        "With many paused sandboxes, in milliseconds. The last two are single runs, and the others medians.": [
            ["Case", f"{PAUSED // 10:,}", f"{PAUSED:,}"],
            *([case, few[case], many[case]] for case in many),
        ],
    }
    figures = {"a request's id and timing, µs of CPU": watched - plain}
    return {"tables": tables, "targets": targets, "figures": figures}
