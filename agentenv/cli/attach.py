"""Joins a command in a sandbox to this program's input, output and terminal."""

import os
import queue
import select
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress

from agentenv.cli.api import CHUNK_BYTES
from agentenv.cli.envd import Guest, Process, may_pass
from agentenv.cli.failures import Failure
from agentenv.cli.options import TIMEOUT_SECONDS

RENEW_SECONDS = 60
BURST_GAP_SECONDS = 0.01  # While input rests no request is open, so the server can restart with none of it in doubt.
STDIN, STDOUT, STDERR = 0, 1, 2
END_OF_FILE_KEY = b"\x04"


def shell(guest: Guest) -> int:
    """Without a terminal, the shell reads its commands from our input. The guest finds another if it has no bash."""
    with kept_running(guest):
        return run(guest, ["/bin/bash", "-l"], stdin=True, terminal=os.isatty(STDIN))


def run(
    guest: Guest,
    command: Sequence[str],
    *,
    stdin: bool,
    terminal: bool,
    env: Mapping[str, str] | None = None,
    cwd: str | None = None,
) -> int:
    """Returns the command's exit code. If we are interrupted, or nobody reads our output, the command is ended."""
    if terminal:
        env = {"TERM": os.environ.get("TERM") or "xterm", "LANG": "C.UTF-8", **(env or {})}
    with ExitStack() as stack:
        size = _size() if terminal else None
        process = stack.enter_context(closing(Process(guest, command, env=env, cwd=cwd, stdin=stdin, terminal=size)))
        try:
            if terminal:
                stack.enter_context(_following_size(process))
            if terminal and stdin and os.isatty(STDIN):
                stack.enter_context(_raw_mode())
            lost_input: list[Failure] = []
            if stdin:
                in_background(lambda: _type(process) if terminal else _pipe(process, lost_input))
            for stream, data in process.output():
                _write(STDERR if stream == "stderr" else STDOUT, data)
        except (KeyboardInterrupt, SystemExit, OSError):
            process.end()
            raise
    if lost_input:
        raise Failure(f"the command was ended, since some of its input may be lost: {lost_input[0]}")
    return process.exit_code


@contextmanager
def kept_running(guest: Guest) -> Iterator[None]:
    """A sandbox must not reach its deadline under someone's hands."""

    def renew() -> None:
        while True:
            with suppress(Failure):
                api.post(f"/sandboxes/{guest.id}/refreshes", {"duration": TIMEOUT_SECONDS})
            if left.wait(RENEW_SECONDS):
                return

    api, left = guest.api.another(), threading.Event()
    in_background(renew)
    try:
        yield
    finally:
        left.set()


def in_background(work: Callable[[], object]) -> None:
    """In a thread that does not hold up our exit."""
    threading.Thread(target=work, daemon=True).start()


def _pipe(process: Process, lost_input: list[Failure]) -> None:
    def burst(chunk: bytes) -> Iterator[bytes]:
        while chunk:
            yield chunk
            chunk = next(chunks, b"") if select.select([STDIN], [], [], BURST_GAP_SECONDS)[0] else b""

    _widen_pipe()
    chunks = iter(_read, b"")
    try:
        for first in chunks:
            process.send_all(burst(first))
        process.close_input()
    except Failure as failure:
        if may_pass(failure):  # Or else it has only stopped reading. Now it would wait for the rest for ever.
            lost_input.append(failure)
            process.end(patiently=True)


def _widen_pipe() -> None:
    """If our input is a pipe, on Linux, have it hold a whole chunk."""
    with suppress(ImportError, AttributeError, OSError):
        import fcntl

        if fcntl.fcntl(STDIN, fcntl.F_GETPIPE_SZ) < CHUNK_BYTES:
            fcntl.fcntl(STDIN, fcntl.F_SETPIPE_SZ, CHUNK_BYTES)


def _type(process: Process) -> None:
    while True:
        keys = _read()
        with suppress(Failure):  # Keys that are lost show as a missing echo.
            process.send(keys or END_OF_FILE_KEY)
        if not keys:
            return


def _read() -> bytes:
    try:
        select.select([STDIN], [], [])  # Whoever shares it may have made it non-blocking.
        return os.read(STDIN, CHUNK_BYTES)
    except OSError:  # It is closed, or its terminal has gone.
        return b""


def _write(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])


def _size() -> tuple[int, int]:
    for fd in (STDOUT, STDIN):
        with suppress(OSError):
            if all(size := os.get_terminal_size(fd)):
                return size.columns, size.lines
    return 80, 24


@contextmanager
def _following_size(process: Process) -> Iterator[None]:
    def follow() -> None:
        while resized.get():
            process.resize(_size())

    resized: queue.SimpleQueue[bool] = queue.SimpleQueue()  # The one queue that a signal's handler may use.
    before = signal.signal(signal.SIGWINCH, lambda *_: resized.put(True) if resized.empty() else None)
    in_background(follow)
    try:
        yield
    finally:
        signal.signal(signal.SIGWINCH, before)
        resized.put(False)


@contextmanager
def _raw_mode() -> Iterator[None]:
    import termios
    import tty

    before = termios.tcgetattr(STDIN)
    tty.setraw(STDIN, termios.TCSADRAIN)  # What was typed ahead is kept.
    try:
        yield
    finally:
        with suppress(termios.error):  # The terminal has gone.
            termios.tcsetattr(STDIN, termios.TCSADRAIN, before)
