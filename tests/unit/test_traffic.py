"""Sandbox traffic against a scripted agent, for what a real one does not do on request."""

import gzip
import tracemalloc
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx
import pytest
import trio
import trio.testing

from agentenv.actors.density.activity import Activity
from agentenv.guest import wire
from agentenv.http.traffic import Traffic, exchange, filesystem, proxy
from agentenv.http.traffic.guest import WINDOW_REQUESTS_MAX, Window
from agentenv.model import Settings
from agentenv.vmm.channel import Channel, Pending
from tests.envd_client import STREAMING, bash, frame, messages, output

HEADERS = {"E2b-Sandbox-Id": "abc", "E2b-Sandbox-Port": "49983", "X-Access-Token": "token"}
GZIPPED = {"Content-Type": "application/octet-stream", "Content-Encoding": "gzip"}
HANG_UP = object()


def entry(path="/file", size=0, modified_ns=0):
    return wire.Entry(path, "file", size, 0o100644, "user", "user", modified_ns)


class Node:
    """One sandbox, whose agent answers each request with `script(request)`, or not at all if that is None."""

    def __init__(self, nursery, script):
        self.sandbox = SimpleNamespace(
            id="abc", state="running", envd_token="token", rollbacks=0, settings=Settings(template_id="base")
        )
        self.accounts = None
        self.activity = Activity()
        self.records = SimpleNamespace(sandboxes={"abc": self.sandbox}, table={"abc": self.sandbox})
        self.steps = SimpleNamespace(is_automatic=lambda _: False, note_command=lambda *_: None, settle=self._settle)
        self._nursery = nursery
        self.script = script
        self.told = []  # The requests that wanted no answer.

    async def _settle(self, _):
        await trio.lowlevel.checkpoint()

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
                        if (answer := self.script(request)) is HANG_UP:
                            return
                        if answer is not None:
                            await stream.send_all(wire.frame(request_id, answer))
                    else:
                        self.told.append(request)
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


@pytest.mark.parametrize("selector", [{"pid": 42}, {"tag": "named"}])
@pytest.mark.parametrize(("guest_knows", "rest"), [(0, b"twothree"), (6, b"three")])
async def test_after_a_pause_connect_starts_at_the_furthest_that_any_client_got(selector, guest_knows, rest):
    offsets = {}
    before_the_pause = cut_command([], lambda: setattr(node.sandbox, "state", "paused"))

    def afterwards(request):
        if isinstance(request, wire.Follow):
            offsets[request.handle] = guest_knows if request.offset is None else request.offset
            return wire.Following(42, offsets[request.handle])
        offset = offsets[request.handle]
        return wire.Output(offset, [("stdout", b"onetwothree"[offset:])], wire.Exit(0))

    async with scripted(before_the_pause) as (client, node):
        assert (await stream(client, "Start", bash("")))[-1]["trailer"]["error"]["code"] == "unavailable"
        node.sandbox.state, node.script = "running", afterwards
        assert output(await stream(client, "Connect", {"process": selector})) == rest


async def test_output_that_was_queued_for_a_slow_client_counts_as_sent_when_its_deadline_passes(autojump_clock):
    autojump_clock.autojump_threshold = 0.1
    answers = iter([wire.Following(42, 0), wire.Output(0, [("stdout", b"one")])])

    async def over_http2(scope, receive, send):
        async def queue_and_then_wait(event):
            await send(event)
            if b"stdout" in event.get("body", b""):
                await trio.sleep_forever()

        await Traffic(node, [])(scope, receive, queue_and_then_wait)

    async with scripted(lambda _: next(answers)) as (client, node):
        client._transport.app = over_http2
        client.headers["Connect-Timeout-Ms"] = "1000"
        assert output(await stream(client, "Connect", {"process": {"pid": 42}})) == b"one"
        await trio.sleep(1)
    assert [close.offset for close in node.told] == [3]


async def stalling(*pieces):
    for piece in pieces:
        yield piece
    await trio.sleep_forever()


@pytest.mark.parametrize(
    ("method", "path", "media_type"),
    [
        ("POST", "/process.Process/List", "application/json"),
        ("POST", "/process.Process/Start", "application/connect+json"),
        ("POST", "/files?path=a", "application/octet-stream"),
        ("GET", "/files?path=a", "text/plain"),
    ],
)
async def test_a_body_that_stalls_is_given_up_on(autojump_clock, method, path, media_type):
    async with scripted(lambda _: None) as (client, _):
        with trio.fail_after(2 * exchange.SILENCE_SECONDS_MAX):
            reply = await client.request(method, path, content=stalling(b"{"), headers={"Content-Type": media_type})
    assert b"sent nothing for" in reply.content


async def test_a_proxied_request_ends_when_the_guest_takes_no_more_of_its_body(autojump_clock):
    async with scripted(lambda _: None) as (client, _):
        with trio.fail_after(2 * proxy.WRITE_SECONDS_MAX):
            reply = await client.post("/", content=bytes(2 << 20), headers={"E2b-Sandbox-Port": "80"})
    assert reply.status_code == 504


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


async def test_a_full_window_opens_for_half_of_its_requests_at_once(nursery):
    window, asked, half = Window(None), [], WINDOW_REQUESTS_MAX // 2

    async def ask():
        while True:
            asked.append(Pending(wire.Done))
            await window.add(asked[-1])

    nursery.start_soon(ask)
    counts = []
    for number in range(half + 1):
        await trio.testing.wait_all_tasks_blocked()
        counts.append(len(asked))
        asked[number].settle(wire.Done())
    assert counts == [WINDOW_REQUESTS_MAX] * half + [WINDOW_REQUESTS_MAX + half]
