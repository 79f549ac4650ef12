"""Inside one sandbox: its commands and files, by E2B's envd protocol."""

import base64
import json
import struct
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from agentenv.cli.api import Api, Json
from agentenv.cli.failures import INTERRUPTED, Failure, NotSent, Refused, Unreachable

PORT = 49983
BUSYBOX = "/run/agentenv/usr/bin/busybox"  # Every sandbox has it, whatever its image.
RECONNECT_SECONDS_MAX = 60
RETRY_SECONDS = 0.25
KEEPALIVE_SECONDS = 30  # Well within the time that we wait for an answer.
CHUNKS_PER_REQUEST = 64  # A refusal is heard only once the request has been sent.
NOT_FOUND, NOT_RUNNABLE = 127, 126  # As a shell reports them.

_FRAME = struct.Struct(">BI")
_END_OF_STREAM = 2
_INPUT_CLOSED = "Broken pipe"  # It comes with the same code as a sandbox that is away.
# The protocol gives only Linux's words for a signal.
_SIGNALS = {
    "hangup": 1, "interrupt": 2, "quit": 3, "illegal instruction": 4, "trace/breakpoint trap": 5, "aborted": 6,
    "bus error": 7, "floating point exception": 8, "killed": 9, "user defined signal 1": 10, "segmentation fault": 11,
    "user defined signal 2": 12, "broken pipe": 13, "alarm clock": 14, "terminated": 15, "stack fault": 16,
    "cpu time limit exceeded": 24, "file size limit exceeded": 25, "virtual timer expired": 26,
    "profiling timer expired": 27, "i/o possible": 29, "power failure": 30, "bad system call": 31,
    **{f"real-time signal {number - 34}": number for number in range(34, 65)},
}  # fmt: skip


class Guest:
    def __init__(self, api: Api, sandbox: Json, user: str | None = None) -> None:
        """`sandbox` is the API's description of it, which has its token."""
        self.id: str = sandbox["sandboxID"]
        self.api, self.user = api, user
        self._headers = {
            "E2b-Sandbox-Id": self.id,
            "E2b-Sandbox-Port": str(PORT),
            "X-Access-Token": sandbox["envdAccessToken"],
        }
        if user:
            self._headers["Authorization"] = f"Basic {base64.b64encode(f'{user}:'.encode()).decode()}"
        self.envd = self.connection()

    @classmethod
    def running(cls, api: Api, sandbox_id: str, user: str | None = None) -> "Guest":
        sandbox = api.get(f"/sandboxes/{sandbox_id}")
        guest = cls(api, sandbox, user)
        if sandbox["state"] == "paused":
            try:
                guest.files("Stat", path="/")  # Some are set to wake at any request.
            except Refused as refusal:
                if refusal.status == 502:
                    raise Failure(f"sandbox {sandbox_id} is paused; run `aenv resume {sandbox_id}`") from None
                raise
        return guest

    def connection(self) -> Api:
        return self.api.another(self._headers)

    def files(self, method: str, **request: object) -> Json:
        return self.envd.post(f"/filesystem.Filesystem/{method}", request)


class Output(NamedTuple):
    stream: str  # stdout, stderr or pty.
    data: bytes


class Process:
    """A command. One thread may read its output while another sends its input."""

    def __init__(
        self,
        guest: Guest,
        command: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        stdin: bool = False,
        terminal: tuple[int, int] | None = None,
        tag: str | None = None,
    ) -> None:
        """Starts it. `terminal` is its columns and rows."""
        self._guest, self._has_terminal = guest, terminal is not None
        self._reading, self._writing = guest.connection(), guest.connection()
        self._offset = 0
        self.exit_code = 1
        process = {"cmd": command[0], "args": command[1:], "envs": env or {}, "cwd": cwd}
        request = {"process": process, "stdin": stdin, "pty": terminal and _pty(terminal), "tag": tag}
        self._messages = self._stream("Start", request)
        try:
            self._selector = {"pid": next(self._messages)["event"]["start"]["pid"]}
        except _Ended as ended:
            codes = {"not_found": NOT_FOUND, "permission_denied": NOT_RUNNABLE}
            raise Failure(str(ended), codes.get(ended.code, 1)) from None

    def output(self) -> Iterator[Output]:
        """Every byte once, even if the server restarts meanwhile. Afterwards `exit_code` is set."""
        give_up_at = None
        while True:
            try:
                for message in self._messages:
                    give_up_at, self._offset = None, message.get("offset", self._offset)
                    for stream, data in message["event"].get("data", {}).items():
                        yield Output(stream, base64.b64decode(data))
                    if end := message["event"].get("end"):
                        signal = _SIGNALS.get(end["status"].removeprefix("signal: "), 0)
                        self.exit_code = end["exitCode"] if end["exited"] else 128 + signal
                        return
                raise Failure("the command's output ended without its exit status")
            except (Unreachable, Refused, _Ended) as failure:
                self._check_running()
                give_up_at = give_up_at or time.monotonic() + RECONNECT_SECONDS_MAX
                if not may_pass(failure) or time.monotonic() > give_up_at:
                    raise
            time.sleep(RETRY_SECONDS)
            self._messages = self._stream("Connect", {"process": self._selector})

    def send(self, data: bytes) -> None:
        """Returns once the command has room for it."""
        given = {"pty" if self._has_terminal else "stdin": base64.b64encode(data).decode()}
        _once_reachable(lambda: self._ask(self._writing, "SendInput", input=given))

    def send_all(self, chunks: Iterator[bytes]) -> None:
        """For stdin in bulk: no chunk waits for the answer to the one before."""
        start = _framed(json.dumps({"start": {"process": self._selector}}).encode())
        for first in chunks:
            batch = chain([first], islice(chunks, CHUNKS_PER_REQUEST - 1))
            # Put together here, since `json` takes longer to pass over base64 than it took to make.
            frames = (_framed(b'{"data":{"input":{"stdin":"%b"}}}' % base64.b64encode(each)) for each in batch)
            _once_reachable(partial(self._pour, chain([start], frames)))

    def close_input(self) -> None:
        with closing(self._writing):
            _once_reachable(lambda: self._ask(self._writing, "CloseStdin"))

    def resize(self, terminal: tuple[int, int]) -> None:
        self._tell("Update", pty=_pty(terminal))

    def end(self, *, patiently: bool = False) -> None:
        """`patiently` waits for a server that is away."""
        # A shell on a terminal ignores SIGTERM, but its end hangs up on its jobs.
        signal = "SIGNAL_SIGKILL" if self._has_terminal else "SIGNAL_SIGTERM"
        give_up_at = time.monotonic() + RECONNECT_SECONDS_MAX * patiently
        while not self._tell("SendSignal", signal=signal) and time.monotonic() < give_up_at:
            time.sleep(RETRY_SECONDS)

    def close(self) -> None:
        """The connection for input is left to the thread that may still be using it."""
        self._messages.close()
        self._reading.close()

    def _pour(self, frames: Iterator[bytes]) -> None:
        list(_streamed(self._writing, "StreamInput", frames, {}, patient=True))

    def _ask(self, connection: Api, method: str, **request: object) -> None:
        connection.post(
            f"/process.Process/{method}", {"process": self._selector, **request}, patient=method == "SendInput"
        )

    def _tell(self, method: str, **request: object) -> bool:
        """Returns whether the matter is settled, as it also is if the command has ended."""
        try:
            with closing(self._guest.connection()) as connection:
                self._ask(connection, method, **request)
        except Failure as failure:
            return not may_pass(failure)
        return True

    def _stream(self, method: str, request: Json) -> Generator[Json, None, None]:
        headers = {"Keepalive-Ping-Interval": str(KEEPALIVE_SECONDS), "X-Agentenv-Offset": str(self._offset)}
        return _streamed(self._reading, method, _framed(json.dumps(request).encode()), headers)

    def _check_running(self) -> None:
        sandbox_id = self._guest.id
        with suppress(Unreachable), closing(self._guest.api.another()) as api:
            if api.get(f"/sandboxes/{sandbox_id}")["state"] == "paused":  # For one that has ended, the 404 says why.
                remedy = f"the command goes on after `aenv resume {sandbox_id}`"
                raise Failure(f"the sandbox was paused, by request or at its deadline; {remedy}", INTERRUPTED) from None


class _Ended(Failure):
    """The error at the end of a stream."""

    def __init__(self, error: Json) -> None:
        super().__init__(error["message"])
        self.code: str = error["code"]


def may_pass(failure: Failure) -> bool:
    """Whether the server or the sandbox is away, rather than refusing."""
    if isinstance(failure, _Ended):
        return failure.code == "unavailable" and str(failure) != _INPUT_CLOSED
    if isinstance(failure, Refused):
        return failure.status in (502, 503) and failure.said != _INPUT_CLOSED
    return isinstance(failure, Unreachable)


def _once_reachable(request: Callable[[], None]) -> None:
    """Waits for a server that is away, but never repeats what may have arrived."""
    give_up_at = time.monotonic() + RECONNECT_SECONDS_MAX
    while True:
        try:
            return request()
        except NotSent:
            if time.monotonic() > give_up_at:
                raise
        time.sleep(RETRY_SECONDS)


def _streamed(
    envd: Api, method: str, body: bytes | Iterator[bytes], headers: dict[str, str], *, patient: bool = False
) -> Generator[Json, None, None]:
    def take(size: int) -> bytes:
        if len(data := envd.read(reply, size)) < size:
            raise Unreachable(f"the reply from {envd.credentials.url} was cut short")
        return data

    headers = headers | {"Content-Type": "application/connect+json"}
    with envd.open("POST", f"/process.Process/{method}", body, None, headers, patient=patient) as reply:
        while True:
            flags, size = _FRAME.unpack(take(_FRAME.size))
            message = json.loads(take(size))
            if "error" in message:
                raise _Ended(message["error"])
            if flags & _END_OF_STREAM:
                envd.read(reply)  # To its end, so that the connection can be used again.
                return
            yield message


def _framed(message: bytes) -> bytes:
    return _FRAME.pack(0, len(message)) + message


def _pty(terminal: tuple[int, int]) -> Json:
    return {"size": {"cols": terminal[0], "rows": terminal[1]}}
