"""A client's connection, on a socket pair and in virtual time."""

import os

import pytest
import trio

from agentenv.errors import Invalid
from agentenv.http.connection import QUICK_SENDS_MAX, Connection
from agentenv.http.traffic.exchange import Exchange

IDLE_SECONDS = 100
REQUEST = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"


def connect(nursery, app):
    ours, theirs = map(trio.SocketStream, trio.socket.socketpair())
    nursery.start_soon(Connection(app, theirs, IDLE_SECONDS).run)
    return ours


async def start(send, size):
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % size)]})


async def until_closed(client):
    return b"".join([data async for data in client])


async def test_only_the_time_between_requests_counts_as_idle(nursery, autojump_clock):
    async def slow(scope, receive, send):
        await trio.sleep(3 * IDLE_SECONDS)
        await start(send, 0)
        await send({"type": "http.response.body"})

    async with connect(nursery, slow) as client:
        await trio.sleep(IDLE_SECONDS - 1)
        await client.send_all(REQUEST * 2)
        assert (await until_closed(client)).count(b"HTTP/1.1 200") == 2
    assert trio.current_time() == 8 * IDLE_SECONDS - 1


async def test_a_client_that_never_finishes_its_head_is_dropped(nursery, autojump_clock):
    async with connect(nursery, None) as client:
        await trio.sleep(IDLE_SECONDS / 2)
        await client.send_all(REQUEST[:5])
        assert await until_closed(client) == b""
    assert trio.current_time() == IDLE_SECONDS


async def test_a_write_that_is_cancelled_half_way_still_arrives_whole_and_in_order(nursery, autojump_clock):
    large = os.urandom(4 << 20)

    async def impatient(scope, receive, send):
        await start(send, len(large) + 3)
        with trio.move_on_after(1):
            await send({"type": "http.response.body", "body": large, "more_body": True})
        await send({"type": "http.response.body", "body": b"end"})

    async with connect(nursery, impatient) as client:
        await client.send_all(REQUEST)
        await trio.sleep(2)
        assert (await until_closed(client)).partition(b"\r\n\r\n")[2] == large + b"end"


async def test_a_long_answer_lets_other_tasks_run(nursery, autojump_clock):
    sent, sent_by_then = [], []

    async def neighbour():
        sent_by_then.append(len(sent))

    async def chatty(scope, receive, send):
        await start(send, 50)
        nursery.start_soon(neighbour)
        for _ in range(50):
            sent.append(await send({"type": "http.response.body", "body": b"x", "more_body": True}))
        await send({"type": "http.response.body"})

    async with connect(nursery, chatty) as client:
        await client.send_all(REQUEST)
        assert (await until_closed(client)).endswith(b"x" * 50)
    assert sent_by_then[0] <= QUICK_SENDS_MAX


async def test_an_actor_that_reads_a_body_for_its_handler_learns_that_the_client_has_left(nursery, autojump_clock):
    told = trio.Event()

    async def actor(body):
        with pytest.raises(Invalid, match="client left"):
            async for _ in body:
                pass
        told.set()

    async def handle(exchange):
        nursery.start_soon(actor, exchange.body())
        await trio.sleep_forever()

    async with connect(nursery, lambda *asgi: Exchange(*asgi).serve(handle)) as client:
        await client.send_all(b"PUT / HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\nhalf")
        await trio.sleep(1)
    await told.wait()
