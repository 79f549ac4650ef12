import random
import typing

import msgspec
import pytest

from agentenv.guest import wire
from agentenv.guest.agent import _HANDLERS

SEEDS = range(25)


def some_requests(generator):
    """Their payloads are full of the marks that delimit a frame."""
    marks = [wire.START, wire.END, 0, 1]
    return [
        (generator.getrandbits(40), wire.Write(number, bytes(generator.choices(marks, k=generator.randrange(300)))))
        for number in range(20)
    ]


def drain(decoder):
    """Take messages as the agent does, skipping errors."""
    taken = []
    while True:
        size = len(decoder.buffer)
        try:
            message = decoder.take()
        except wire.WireError:
            assert len(decoder.buffer) < size
            continue
        if message is None:
            return taken
        taken.append(message)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_stream_cut_anywhere_decodes_the_same(seed):
    generator = random.Random(seed)
    sent = some_requests(generator)
    stream = b"".join(wire.frame(*request) for request in sent)
    decoder, taken = wire.Decoder(wire.REQUESTS), []
    while stream:
        size = generator.choice([1, 2, 5, 400])
        decoder.buffer += stream[:size]
        stream = stream[size:]
        taken += iter(decoder.take, None)
    assert (taken, decoder.buffer) == (sent, b"")


def test_padding_drops_a_frame_cut_at_any_byte():
    encoded, hello = wire.frame(1, wire.Write(1, bytes([wire.START, wire.END, 0] * 100))), (2, wire.Hello(b"nonce"))
    for size in range(len(encoded)):
        decoder = wire.Decoder(wire.REQUESTS)
        decoder.buffer += encoded[:size] + wire.PADDING + wire.frame(*hello)
        assert drain(decoder) == [hello]


@pytest.mark.parametrize("seed", SEEDS)
def test_damage_raises_only_wire_errors_and_padding_recovers(seed):
    generator = random.Random(seed)
    stream = bytearray().join(wire.frame(*request) for request in some_requests(generator))
    for _ in range(100):
        stream[generator.randrange(len(stream))] = generator.randrange(256)
    decoder, hello = wire.Decoder(wire.REQUESTS), (2, wire.Hello(b"nonce"))
    decoder.buffer += stream + wire.PADDING + wire.frame(*hello)
    assert drain(decoder)[-1] == hello


def test_an_oversized_frame_is_refused_by_both_sides():
    with pytest.raises(wire.WireError, match="over the limit"):
        wire.frame(1, wire.Data(bytes(wire.FRAME_BYTES_MAX)))
    decoder = wire.Decoder(wire.ANSWERS)
    decoder.buffer += bytes([wire.START]) + (wire.FRAME_BYTES_MAX + 1).to_bytes(4, "little")
    with pytest.raises(wire.WireError, match="over the limit"):
        decoder.take()


@pytest.mark.parametrize("message", [wire.Following(-1, 0), wire.Failed("novel", ""), wire.Hello(b"")])
def test_an_answer_outside_its_type_is_refused(message):
    decoder = wire.Decoder(wire.ANSWERS)
    decoder.buffer += wire.frame(1, message)
    with pytest.raises(wire.WireError, match="malformed"):
        decoder.take()


def test_the_stored_format_stays_as_snapshots_know_it():
    start = wire.Start(2, wire.Command("sh", ["-c"], {}), None)
    encoded = wire.frame(1, start)
    assert (encoded[:5], encoded[-1]) == (bytes([0xA5, len(encoded) - 6, 0, 0, 0]), 0x5A)
    assert msgspec.msgpack.decode(encoded[5:-1]) == [
        1,
        [30, 2, ["sh", ["-c"], {}, None, None], None, False, None, None],
    ]


def test_the_agent_serves_every_request():
    assert set(_HANDLERS) == set(typing.get_args(wire.Request))
