"""What watching a node costs: on each request, and for a scrape or the dashboard's polls over many sandboxes."""

import time

import trio

from agentenv import logs
from agentenv.http.visits import observed
from benches import api
from benches.timing import Samples
from tests.running_server import running_server

REQUESTS = 20_000
POLLS = ("/metrics", "/overview", "/overview?search=job%3D42", "/overview?offset=9000", "/sandbox-trees")


async def microseconds(wrap):
    """Of a request that does nothing, with no socket."""

    async def answer(scope, receive, send):
        await send({"type": "http.response.start", "status": 204, "headers": []})

    async def send(event):
        pass

    app, began = wrap(answer), time.thread_time()
    for _ in range(REQUESTS):
        await app({"type": "http", "method": "GET", "headers": [(b"host", b"a")] * 8}, None, send)
    return (time.thread_time() - began) / REQUESTS * 1e6


def measure(rounds):
    logs.configure(logs.LogConfig(), {})
    added = trio.run(microseconds, observed) - trio.run(microseconds, lambda app: app)
    samples = Samples()
    with running_server() as server:
        api.stop_and_fill(server)
        server.start()
        server.wait_for_pools()
        for _ in range(rounds):
            for path in POLLS:
                with samples.timing(f"{api.PAUSED} paused: GET {path}"):
                    server.http.get(path).raise_for_status()
        server.http.delete("/sandboxes?metadata=bench%3Dlisting", timeout=600)
    return {"times": samples.summary(), "figures": {"a request's id and timing, µs of CPU": added}}
