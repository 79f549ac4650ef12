"""envd's process service: commands and terminals."""

# mypy does not see that a struct inherits `frozen`.
# mypy: disable-error-code="misc"

import signal
from typing import Annotated

from msgspec import Meta

from agentenv.errors import Invalid
from agentenv.guest import wire
from agentenv.http.traffic import connect
from agentenv.http.traffic.connect import Message
from agentenv.http.traffic.failures import Unimplemented
from agentenv.http.traffic.following import OFFSET_HEADER, Bookmarks, Follower
from agentenv.http.traffic.guest import Window, chunks
from agentenv.http.traffic.rpc import Call, Method
from agentenv.tasks import map_in_turns

BULK_BYTES = 16 * 1024  # Less input is probably typed, so its failure must show without more having to follow.

_SIGNALS: dict[str | int, int] = {
    name: int(number) for number in (signal.SIGKILL, signal.SIGTERM) for name in (f"SIGNAL_{number.name}", number)
}


class Selector(Message):
    pid: Annotated[int, Meta(ge=0, lt=2**32)] | None = None
    tag: str | None = None


class AboutProcess(Message):
    process: Selector = Selector()

    @property
    def selected(self) -> int | str:
        selected = self.process.tag if self.process.pid is None else self.process.pid
        if selected is None:
            raise Invalid("the request names no process: give a pid or a tag")
        return selected


class Size(Message):
    cols: Annotated[int, Meta(ge=0, lt=2**16)] = 0
    rows: Annotated[int, Meta(ge=0, lt=2**16)] = 0


class Pty(Message):
    size: Size = Size()

    @property
    def terminal(self) -> tuple[int, int]:
        return self.size.cols, self.size.rows


class Config(Message):
    cmd: str = ""
    args: list[str] = []  # noqa: RUF012
    envs: dict[str, str] = {}  # noqa: RUF012
    cwd: str | None = None


class StartRequest(Message):
    process: Config | None = None
    pty: Pty | None = None
    tag: str | None = None
    stdin: bool = True


class Input(Message):
    stdin: bytes | None = None
    pty: bytes | None = None


class InputRequest(AboutProcess):
    input: Input = Input()


class StreamInputRequest(Message):
    start: AboutProcess | None = None
    data: InputRequest | None = None


class SignalRequest(AboutProcess):
    signal: str | int = 0


class UpdateRequest(AboutProcess):
    pty: Pty | None = None


def methods(bookmarks: Bookmarks) -> dict[str, Method]:
    return {
        "Start": Method(lambda call: _start(call, bookmarks), streams=True),
        "Connect": Method(lambda call: _connect(call, bookmarks), streams=True),
        "List": Method(_list),
        "SendInput": Method(_send_input),
        "StreamInput": Method(_stream_input, streams=True),
        "CloseStdin": Method(_close_stdin),
        "SendSignal": Method(_send_signal),
        "Update": Method(_update),
    }


async def _start(call: Call, bookmarks: Bookmarks) -> None:
    request = await call.request(StartRequest)
    config = request.process
    if not config or not config.cmd:
        raise Invalid("the request names no program in process.cmd")
    command = wire.Command(config.cmd, config.args, config.envs, config.cwd, request.tag)
    terminal = request.pty.terminal if request.pty else None
    follower = Follower(call, bookmarks)
    deadline_ms = call.take_over_deadline()  # The guest keeps it, so that it holds with no client and no server.
    await follower.stream(wire.Start(follower.handle, command, call.user, request.stdin, terminal, deadline_ms))


async def _connect(call: Call, bookmarks: Bookmarks) -> None:
    process = (await call.request(AboutProcess)).selected
    follower = Follower(call, bookmarks)
    await follower.stream(wire.Follow(follower.handle, process, call.exchange.number(OFFSET_HEADER)))


async def _list(call: Call) -> object:
    await call.request(Message)
    processes = await call.guest.channel.call(wire.ListProcesses(), wire.Processes)
    return {"processes": await map_in_turns(_describe, processes.running)}


def _describe(process: tuple[int, wire.Command]) -> object:
    pid, command = process
    config = {"cmd": command.program, "args": command.args, "envs": command.env}
    if command.cwd:
        config["cwd"] = command.cwd
    return {"pid": pid, "config": config} | ({"tag": command.tag} if command.tag else {})


async def _send_input(call: Call) -> object:
    request, window = await call.request(InputRequest), Window(call.guest.channel)
    await _feed(call, window, request.selected, request.input)
    await window.drain()
    return {}


async def _stream_input(call: Call) -> None:
    process, window = None, Window(call.guest.channel)
    while request := await call.next_request(StreamInputRequest):
        if request.start:
            process = request.start.selected
        elif request.data:
            if process is None:
                raise Invalid("input came before the start message that names its process")
            await _feed(call, window, process, request.data.input)
    await window.drain()
    await call.finish(connect.frame({}))


async def _feed(call: Call, window: Window, process: int | str, given: Input) -> None:
    data = given.stdin if given.pty is None else given.pty
    if data is None:
        raise Invalid("the input has neither stdin nor pty")
    for chunk in chunks(data) or [b""]:  # Even no input fails for a process that takes none.
        taken = call.guest.channel.ask(wire.Input(process, chunk, given.pty is not None), wire.Done)
        await window.add(taken, len(chunk))
    if len(data) < BULK_BYTES:
        await window.drain()


async def _close_stdin(call: Call) -> object:
    request = await call.request(AboutProcess)
    await call.guest.channel.call(wire.CloseInput(request.selected), wire.Done)
    return {}


async def _send_signal(call: Call) -> object:
    request = await call.request(SignalRequest)
    if request.signal not in _SIGNALS:
        raise Unimplemented("the signal must be SIGNAL_SIGKILL or SIGNAL_SIGTERM")
    await call.guest.channel.call(wire.Signal(request.selected, _SIGNALS[request.signal]), wire.Done)
    return {}


async def _update(call: Call) -> object:
    request = await call.request(UpdateRequest)
    if request.pty:
        await call.guest.channel.call(wire.Resize(request.selected, request.pty.terminal), wire.Done)
    return {}
