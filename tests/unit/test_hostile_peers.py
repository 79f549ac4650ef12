"""The host's ends of the channel and the monitor, against a scripted agent and VMM."""

from contextlib import asynccontextmanager, suppress

import pytest
import trio

from agentenv.errors import Busy
from agentenv.guest import wire
from agentenv.vmm import channel as limits
from agentenv.vmm.channel import Channel, ChannelClosed
from agentenv.vmm.qmp import Monitor, VmmGone


def framed(body):
    return bytes([wire.START]) + len(body).to_bytes(4, "little") + body + bytes([wire.END])


async def send(sock, data, *, endless=False):
    with suppress(trio.BrokenResourceError):
        stream = trio.SocketStream(sock)
        await stream.send_all(data)
        while endless:
            await stream.send_all(data)


@asynccontextmanager
async def connected():
    ours, theirs = trio.socket.socketpair()
    with ours, theirs, trio.fail_after(60):
        async with trio.open_nursery() as nursery:
            yield ours, theirs, nursery
            nursery.cancel_scope.cancel()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\xa5" + (wire.FRAME_BYTES_MAX + 1).to_bytes(4, "little"), "over the limit"),
        (b"text", "outside a frame"),
        (wire.frame(1, wire.Data(b""))[:-1] + b"\0", "end mark"),
        (wire.frame(1, wire.Measure()), "malformed"),
        (framed(b"\x92\x01\x92\x07\xdd\xff\xff\xff\xff"), "malformed"),
        (framed(b"\x92\x01\x92\x00" + b"\x91" * 500_000 + b"\x00"), "malformed"),
        (framed(b"\x92\x01\x93\x01\xa8internal\xa1\xff"), "malformed"),
        (wire.frame(1, wire.Done()), "unasked Done"),
        (wire.frame(7, wire.Data(b"")), "unasked Data"),
        (wire.frame(2, wire.Data(b"")), "unasked Data"),
    ],
    ids=["oversized", "unframed", "unended", "request", "long list", "deep", "not UTF-8", "kind", "id", "repeated"],
)
async def test_a_breach_closes_the_channel_and_fails_what_waits(data, cause):
    async with connected() as (ours, theirs, nursery):
        channel = Channel(ours)
        waiting, _ = (channel.ask(wire.Read(1), wire.Data) for _ in range(2))
        nursery.start_soon(lambda: send(theirs, data, endless=True))
        await channel.run()
        assert channel.breached
        with pytest.raises(ChannelClosed, match=cause):
            await waiting.answer()


async def test_endless_noise_in_place_of_a_greeting_is_cut_off():
    async with connected() as (ours, theirs, nursery):
        channel = Channel(ours)
        channel.greet()
        nursery.start_soon(lambda: send(theirs, bytes(1 << 20), endless=True))
        await channel.run()
        assert "does not answer the greeting" in channel.closed


@pytest.mark.parametrize("size", [0, wire.CHUNK_BYTES_MAX])
async def test_an_agent_that_never_reads_holds_only_so_much(size, monkeypatch):
    monkeypatch.setattr(limits, "UNSENT_BYTES_MAX", 4 << 20)
    async with connected() as (ours, _, _):
        channel = Channel(ours)
        with pytest.raises(Busy):
            for _ in range(10 if size else limits.REQUESTS_MAX + 1):
                channel.ask(wire.Write(1, bytes(size)), wire.Done)


@pytest.mark.parametrize(
    "data",
    [b"x" * 4096, b"[]\n", b'{"event": "\xff"}\n', b'{"return": ' + b"[" * 50_000 + b"\n", b'{"return": 1}\n'],
    ids=["endless line", "not an object", "not UTF-8", "deep", "unasked"],
)
async def test_a_vmm_that_makes_no_sense_counts_as_gone(data):
    async with connected() as (ours, theirs, nursery):
        nursery.start_soon(lambda: send(theirs, data, endless=True))
        with pytest.raises(VmmGone):
            await Monitor(ours).execute("cont", until_event="RESUME")
