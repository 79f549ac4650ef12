"""Fuzz the Connect decoder: `python -m tests.fuzz.connect -max_total_time=60`. Needs atheris."""

import sys
from contextlib import suppress

import atheris
import msgspec

with atheris.instrument_imports(include=["agentenv.http.traffic"]):
    from agentenv.errors import AgentEnvError
    from agentenv.http.traffic import commands, connect, filesystem

from tests.fuzz.mutation import mutated

START = {"process": {"cmd": "sh", "args": ["é"], "envs": {"A": "b"}}, "pty": {"size": {"cols": "8", "rows": 2}}}
SAMPLES = [
    (commands.StartRequest, START),
    (commands.StreamInputRequest, {"data": {"process": {"pid": 1}, "input": {"stdin": "aGk="}}, "new": [{"a": 1.5}]}),
    (commands.SignalRequest, {"process": {"tag": "a\n"}, "signal": 9}),
    (filesystem.ListRequest, {"path": "/", "depth": "2"}),
    (filesystem.WatchRequest, {"path": "/", "recursive": True, "includeEntry": "false"}),
]


def decoded(stream, kind, step):
    """The messages up to the first error, which must be one that the API can report."""
    buffer, messages = bytearray(), []
    with suppress(AgentEnvError):
        for at in range(0, len(stream), step):
            buffer += stream[at : at + step]
            while (body := connect.take_frame(buffer)) is not None:
                messages.append(msgspec.msgpack.encode(connect.decode(body, kind)))  # As on its way to the guest.
    return messages


def check(data):
    choices = atheris.FuzzedDataProvider(data)
    step, (kind, sample) = choices.ConsumeIntInRange(1, 64), choices.PickValueInList(SAMPLES)
    bodies = [mutated(msgspec.json.encode(sample), choices) for _ in range(choices.ConsumeIntInRange(1, 3))]
    stream = mutated(b"".join(b"\0" + len(body).to_bytes(4) + body for body in bodies), choices)
    assert decoded(stream, kind, step) == decoded(stream, kind, len(stream) or 1), "where it is cut must not matter"
    decoded(data, kind, step)


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
