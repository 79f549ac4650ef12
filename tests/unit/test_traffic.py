"""Sandbox traffic against a scripted agent, for what a real one does not do on request."""

import gzip
import tracemalloc
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx
import pytest
import trio

from agentenv.guest import wire
from agentenv.http.traffic import Traffic, filesystem
from agentenv.vmm.channel import Channel
from tests.envd_client import STREAMING, bash, frame, messages, output

HEADERS = {"E2b-Sandbox-Id": "abc", "E2b-Sandbox-Port": "49983", "X-Access-Token": "token"}
GZIPPED = {"Content-Type": "application/octet-stream", "Content-Encoding": "gzip"}
HANG_UP = object()


def entry(path="/file", size=0, modified_ns=0):
    return wire.Entry(path, "file", size, 0o100644, "user", "user", modified_ns)


class Node:
    """One sandbox, whose agent answers each request with `script(request)`."""

    def __init__(self, nursery, script):
        self.sandbox = SimpleNamespace(id="abc", state="running", envd_token="token")
        self.records = SimpleNamespace(sandboxes={"abc": self.sandbox})
        self._nursery = nursery
        self._script = script

    async def open_guest(self, _):
        ours, theirs = trio.socket.socketpair()
        channel = Channel(ours)
        self._nursery.start_soon(channel.run)
        self._nursery.start_soon(self._answer, trio.SocketStream(theirs))
        return channel

    async def _answer(self, stream):
        decoder = wire.Decoder(wire.REQUESTS)
        try:
            async for data in stream:
                decoder.buffer += data
                while taken := decoder.take():
                    request_id, request = taken
                    if request_id:
                        if (answer := self._script(request)) is HANG_UP:
                            return
                        await stream.send_all(wire.frame(request_id, answer))
        finally:
            stream.socket.close()


@asynccontextmanager
async def scripted(script):
    async with trio.open_nursery() as nursery:
        node = Node(nursery, script)
        transport = httpx.ASGITransport(Traffic(node, []))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost", headers=HEADERS) as client:
            yield client, node
        nursery.cancel_scope.cancel()


async def stream(client, method, message):
    reply = await client.post(f"/process.Process/{method}", content=frame(message), headers=STREAMING)
    return list(messages([reply.content]))


def cut_command(asked, on_cut=lambda: None):
    """A command whose channel closes between its two lines."""
    answers = iter([wire.Output(0, [("stdout", b"one")]), HANG_UP, wire.Output(3, [("stdout", b"two")], wire.Exit(0))])

    def script(request):
        if isinstance(request, wire.ReadOutput):
            if (answer := next(answers)) is HANG_UP:
                on_cut()
            return answer
        asked.append(request)
        return wire.Following(42, getattr(request, "offset", 0) or 0)

    return script


async def test_a_stream_follows_again_when_only_the_channel_was_lost():
    asked = []
    async with scripted(cut_command(asked)) as (client, _):
        events = await stream(client, "Start", bash(""))
    assert (asked[1].process, asked[1].offset) == (42, 3)
    assert [next(iter(event["event"])) for event in events[:-1]] == ["start", "data", "data", "end"]
    assert (output(events), events[-1]) == (b"onetwo", {"trailer": {}})


async def test_after_a_pause_connect_starts_where_the_client_was_even_if_the_guest_never_heard():
    asked = []
    async with scripted(cut_command(asked, lambda: setattr(node.sandbox, "state", "paused"))) as (client, node):
        assert (await stream(client, "Start", bash("")))[-1]["trailer"]["error"]["code"] == "unavailable"
        assert len(asked) == 1
        node.sandbox.state = "running"
        await stream(client, "Connect", {"process": {"pid": 42}})
    assert asked[1].offset == 3


@pytest.mark.parametrize(
    "answer",
    [wire.Output(0, [], wire.Exit(2**40)), wire.Output(0, [("stdout", b"a"), ("stderr", b"b")] * 9000), wire.Done()],
    ids=["exit code", "pieces", "kind"],
)
async def test_absurd_output_ends_the_stream_with_an_error(answer):
    answers = iter([wire.Following(1, 0), answer])
    async with scripted(lambda _: next(answers, HANG_UP)) as (client, _):
        assert (await stream(client, "Start", bash("")))[-1]["trailer"]["error"]["code"] == "unavailable"


async def test_an_endless_listing_ends(monkeypatch):
    monkeypatch.setattr(filesystem, "LISTING_BYTES_MAX", 100_000)
    answers = {wire.OpenDir: wire.Done(), wire.Read: wire.Entries([entry()] * 200)}
    async with scripted(lambda request: answers[type(request)]) as (client, _):
        reply = await client.post("/filesystem.Filesystem/ListDir", json={"path": "/"})
    assert "over the limit" in reply.json()["message"]


@pytest.mark.parametrize("modified_ns", [-(2**63), 2**63 - 1])
async def test_a_files_name_and_time_cannot_harm_a_download(modified_ns):
    answers = {wire.OpenRead: entry("/a\r\nSet-Cookie: b", 2, modified_ns), wire.Read: wire.Data(b"ok")}
    async with scripted(lambda request: answers[type(request)]) as (client, _):
        reply = await client.get("/files?path=a")
    assert reply.content == b"ok"
    assert not any("\n" in value for value in reply.headers.values())


async def test_a_gzip_bomb_passes_through_in_constant_memory():
    written = []

    def script(request):
        if isinstance(request, wire.OpenWrite):
            return entry()
        written.append(len(request.data))
        return wire.Done()

    bomb = gzip.compress(bytes(32 << 20)) * 2
    async with scripted(script) as (client, _):
        tracemalloc.start()
        try:
            reply = await client.post("/files?path=a", content=bomb, headers=GZIPPED)
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert (reply.status_code, sum(written)) == (200, 64 << 20)
    assert peak_bytes < 12 << 20


@pytest.mark.parametrize(
    ("path", "options", "status"),
    [
        ("/process.Process/List", {"content": b"", "headers": {"Content-Type": "application/proto"}}, 415),
        ("/process.Process/List", {"json": {}, "headers": {"Connect-Timeout-Ms": "soon"}}, 400),
        ("/process.Process/List", {"json": {"padding": "x" * (17 << 20)}}, 400),
        ("/process.Process/CloseStdin", {"json": {}}, 400),
        ("/process.Process/Unknown", {"json": {}}, 404),
        ("/filesystem.Filesystem/Stat", {"json": {"path": "x" * (2 << 20)}}, 400),
        ("/filesystem.Filesystem/Stat", {"json": {}, "headers": {"Authorization": "Basic !"}}, 401),
        ("/filesystem.Filesystem/RemoveWatcher", {"json": {"watcherId": "1"}}, 404),
        ("/files?path=%ff", {}, 400),
        ("/files?path=a", {"headers": GZIPPED | {"Content-Encoding": "br"}}, 415),
        ("/health", {}, 405),
    ],
)
async def test_a_bad_request_never_reaches_the_guest(path, options, status):
    asked = []
    async with scripted(lambda request: asked.append(request) or HANG_UP) as (client, _):
        reply = await client.post(path, **options)
    assert (reply.status_code, set(reply.json()), asked) == (status, {"code", "message"}, [])
