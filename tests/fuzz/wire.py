"""Fuzz what the host does with a guest's bytes: `python -m tests.fuzz.wire -max_total_time=60`. Needs atheris."""

import socket
import sys
from contextlib import suppress

import atheris
import trio

with atheris.instrument_imports(include=["agentenv"]):
    from agentenv.guest import wire
    from agentenv.vmm.channel import Channel, ChannelClosed, GuestError

from tests.fuzz.mutation import mutated

ENTRY = wire.Entry("/a", "file", 1, 0o644, "root", "root", 0, "b", {"c": "d"})
ANSWERS = [
    wire.Welcome(wire.VERSION),
    wire.Done(),
    wire.Failed("internal", "why"),
    wire.Following(1, 2),
    wire.Output(0, [("stdout", b"text")], wire.Exit(0)),
    wire.Processes([(1, wire.Command("sh", ["-c"], {"A": "b"}, "/", "tag"))]),
    ENTRY,
    wire.Entries([ENTRY]),
    wire.Data(b"bytes"),
    wire.FileEvents([wire.FileEvent("a", "write", ENTRY)]),
    wire.Usage(*range(7)),
]
BODIES = [bytes(wire.frame(number, answer)[5:-1]) for number, answer in enumerate(ANSWERS, 1)]


def stream_from(choices):
    """Mostly whole frames around damaged bodies. The body's parser is C, so coverage cannot lead the fuzzer there."""
    stream = b""
    for _ in range(choices.ConsumeIntInRange(0, 4)):
        body = mutated(choices.PickValueInList(BODIES), choices)
        stream += bytes([wire.START]) + len(body).to_bytes(4, "little") + body + bytes([wire.END])
    return mutated(stream, choices)


def decoded(stream, step):
    """The messages up to the first error."""
    decoder, messages = wire.Decoder(wire.ANSWERS), []
    with suppress(wire.WireError):
        for at in range(0, len(stream), step):
            decoder.buffer += stream[at : at + step]
            while message := decoder.take():
                messages.append(message)
    return messages


async def through_a_channel(stream):
    host, guest = socket.socketpair()
    with guest:
        channel = Channel(trio.socket.from_stdlib_socket(host))
        asked = [channel.ask(wire.Measure(), type(answer)) for answer in ANSWERS]
        guest.sendall(stream)
        guest.shutdown(socket.SHUT_WR)
        await channel.run()
    for pending in asked:
        with suppress(ChannelClosed, GuestError):
            assert isinstance(await pending.answer(), pending.expected)


def check(data):
    choices = atheris.FuzzedDataProvider(data)
    step, stream = choices.ConsumeIntInRange(1, 64), stream_from(choices)
    messages = decoded(stream, step)
    assert messages == decoded(stream, len(stream) or 1), "where the stream is cut must not matter"
    decoded(data, step)
    if messages or step == 1:  # An event loop is slow to start.
        trio.run(through_a_channel, stream)


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
