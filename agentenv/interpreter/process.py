"""The server's side of a context's process: its output, its interruption and its end."""

import asyncio
import codecs
import os
import re
import signal
import socket
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from agentenv.interpreter import events
from agentenv.interpreter.languages import Child, Language

INTERRUPTS_MAX = 5  # Code that outlasts them is killed.
INTERRUPT_SECONDS = 3

_READ_BYTES = 1 << 20  # The most that a pipe can hold, so one read empties it.


class Process:
    """Its output is always read, so that what runs in the background never blocks. Between runs it is dropped."""

    def __init__(self, child: Child, control: socket.socket, pipes: dict[int, str], resources: ExitStack) -> None:
        self.has_ended = False
        self._child, self._control, self._pipes = child, control, pipes
        self._loop = asyncio.get_running_loop()
        self._decoders = {fd: codecs.getincrementaldecoder("utf-8")("replace") for fd in pipes}
        self._unfinished_line = bytearray()
        self._output: events.Output | None = None
        self._status: asyncio.Future[int | None] = self._loop.create_future()
        self._cause = ""
        self._oom_kills = _oom_kills()
        # The socket's end would not do: the code's children may hold it open.
        self._pidfd = os.pidfd_open(child.pid)
        resources.callback(os.close, self._pidfd)
        self._resources = resources.pop_all()
        control.setblocking(False)
        self._loop.add_reader(self._pidfd, self._on_exit)
        self._loop.add_reader(control, self._read_control)
        for fd in pipes:
            os.set_blocking(fd, False)
            self._loop.add_reader(fd, self._read_pipe, fd)

    @classmethod
    async def start(cls, language: Language, cwd: str) -> Self:
        with ExitStack() as ours, ExitStack() as theirs:
            control, peer = socket.socketpair()
            ours.enter_context(control)
            theirs.enter_context(peer)
            stdout, stderr = _pipe(ours, theirs), _pipe(ours, theirs)
            child = await language.spawn(cwd, (peer.fileno(), stdout[1], stderr[1]))
            process = cls(child, control, {stdout[0]: "stdout", stderr[0]: "stderr"}, ours)
        _prefer_for_oom_kill(child.pid)
        if await process._status is None:
            raise OSError(f"its process {await process.close()}")
        return process

    async def run(self, job: bytes, output: events.Output, hung_up: asyncio.Future[None]) -> int | None:
        """The job's exit status, or None if the process ended."""
        if self.has_ended:
            return None
        self._output, self._status = output, self._loop.create_future()
        sending = asyncio.create_task(self._send(job))
        try:
            either: list[asyncio.Future[int | None] | asyncio.Future[None]] = [self._status, hung_up]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            for _ in range(INTERRUPTS_MAX):
                if not self._status.done():
                    self._signal(signal.SIGINT)
                    await asyncio.wait([self._status], timeout=INTERRUPT_SECONDS)
            if not self._status.done():
                self.kill("was killed because its code ignored an interrupt")
            return await self._status
        finally:
            self._output = None
            sending.cancel()

    def kill(self, cause: str) -> None:
        if not self.has_ended:
            self._cause = cause
            self._signal(signal.SIGKILL)

    async def close(self) -> str:
        """End it with the rest of its process group, and say how it ended."""
        self._signal(signal.SIGKILL)
        for fd in (self._pidfd, self._control.fileno(), *self._pipes):
            self._loop.remove_reader(fd)
        code = await self._child.reap()
        self._resources.close()
        if self._cause or code is None:
            return self._cause or "ended"
        if code == -signal.SIGKILL and _oom_kills() > self._oom_kills:
            return "ran out of memory"
        return f"exited with status {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"

    async def _send(self, job: bytes) -> None:
        with suppress(OSError):  # Its exit says why.
            await self._loop.sock_sendall(self._control, job)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, number)

    def _read(self, fd: int) -> bytes:
        try:
            data = os.read(fd, _READ_BYTES)
        except BlockingIOError:
            return b""
        except ConnectionError:
            data = b""
        if not data:
            self._loop.remove_reader(fd)
        return data

    def _read_pipe(self, fd: int) -> None:
        data = self._read(fd)
        if data and self._output and not self._output.is_full and (text := self._decoders[fd].decode(data)):
            self._output.send(events.text(self._pipes[fd], text))

    def _read_control(self) -> None:
        *ends, rest = self._read(self._control.fileno()).split(b"\n")
        for end in ends:
            line, self._unfinished_line = bytes(self._unfinished_line + end), bytearray()
            self._catch_up()
            if line.isdigit():
                self._finish(int(line))
            elif line and self._output:
                self._output.send(line + b"\n")
        if len(self._unfinished_line) <= events.OUTPUT_BYTES_MAX:  # A longer one will be dropped anyway.
            self._unfinished_line += rest

    def _catch_up(self) -> None:
        """What was printed before a result, or before the end, comes before it."""
        for fd in self._pipes:
            self._read_pipe(fd)

    def _on_exit(self) -> None:
        self._loop.remove_reader(self._pidfd)
        self._read_control()
        self._catch_up()
        self.has_ended = True
        self._finish(None)

    def _finish(self, status: int | None) -> None:
        if not self._status.done():
            self._status.set_result(status)


def _pipe(readers: ExitStack, writers: ExitStack) -> tuple[int, int]:
    reader, writer = os.pipe()
    readers.callback(os.close, reader)
    writers.callback(os.close, writer)
    return reader, writer


def _prefer_for_oom_kill(pid: int) -> None:
    """When memory runs out, a context should go before the server does."""
    with suppress(OSError):
        Path(f"/proc/{pid}/oom_score_adj").write_text("500")


def _oom_kills() -> int:
    found = re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)
    return int(found[1]) if found else 0
