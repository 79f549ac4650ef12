"""A command's output and its end, as E2B's events. No I/O happens here.

Beside each event goes a field of our own, `offset`: where to connect in order to get exactly what follows the event.
"""

import signal
from itertools import groupby
from operator import itemgetter

from agentenv.guest import wire
from agentenv.http.traffic import connect
from agentenv.http.traffic.failures import BadGateway

CHUNKS_MAX = 4096  # In one answer. The agent sends fewer.
KEEPALIVE = connect.frame({"event": {"keepalive": {}}})

_OUT_OF_MEMORY = "the sandbox ran out of memory"
_CAUSES = {"itself": "", "deadline": " (the command reached its deadline)", "out_of_memory": f" ({_OUT_OF_MEMORY})"}


def start_frame(pid: int, offset: int) -> bytes:
    return connect.frame({"event": {"start": {"pid": pid}}, "offset": offset})


def output_frames(output: wire.Output, offset: int) -> tuple[bytes, int]:
    """Return the frames for a client that has had everything before `offset`, and its offset after them."""
    if len(output.chunks) > CHUNKS_MAX:
        raise BadGateway(f"the sandbox's agent sent output in over {CHUNKS_MAX} pieces")
    frames = []
    notices: wire.Stream = "pty" if output.chunks and output.chunks[0][0] == "pty" else "stderr"
    if (lost := output.offset - offset) > 0:
        text = f"{lost} bytes of output were dropped while no client was reading"
        frames.append(_data_frame(notices, _notice(text, notices), offset=output.offset, lost=lost))
    offset = output.offset
    for stream, run in groupby(output.chunks, itemgetter(0)):
        data = b"".join(map(itemgetter(1), run))
        offset += len(data)
        frames.append(_data_frame(stream, data, offset=offset))
    if output.exit and output.exit.cause == "out_of_memory":  # The SDKs' exceptions quote stderr, not `error`.
        frames.append(_data_frame(notices, _notice(_OUT_OF_MEMORY, notices), offset=offset))
    return b"".join(frames), offset


def end_frame(ending: wire.Exit) -> bytes:
    if not -signal.NSIG < ending.code < 256:
        raise BadGateway(f"the sandbox's agent reported {ending.code}, which is no exit status")
    exited = ending.code >= 0
    status = f"exit status {ending.code}" if exited else f"signal: {(signal.strsignal(-ending.code) or '?').lower()}"
    end = {"exitCode": ending.code if exited else -1, "exited": exited, "status": status}
    if ending.code:
        end["error"] = status + _CAUSES[ending.cause]
    return connect.frame({"event": {"end": end}, "cause": ending.cause})


def _data_frame(stream: wire.Stream, data: bytes, **ours: int) -> bytes:
    return connect.frame({"event": {"data": {stream: data}}, **ours})


def _notice(text: str, stream: wire.Stream) -> bytes:
    return f"[agentenv: {text}]".encode() + (b"\r\n" if stream == "pty" else b"\n")
