"""The process of a Python context: it takes jobs from the server and runs them in a shell."""

import io
import json
import os
import random
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import numpy as np

from agentenv.interpreter.languages import Job
from agentenv.interpreter.shell import new_shell

# Much of these libraries is imported, and their font cache built, only on first use.
_REHEARSAL = (
    "import numpy, pandas, matplotlib.pyplot as plt; plt.plot([1, 2], label='a'); plt.legend(); plt.title('b')",
    "pandas.DataFrame({'a': [1.5], 'b': ['c']})",
    "1 / 0",
)


class Kernel:
    def __init__(self) -> None:
        self._server: socket.socket | None = None
        self._pid = 0
        self._sending = threading.RLock()
        self._is_running_code = False
        self._shell = new_shell(self._send)

    def rehearse(self) -> None:
        for code in _REHEARSAL:
            self._shell.run_cell(code)
        self._shell.reset()

    def serve(self, cwd: str) -> NoReturn:
        """The server's socket is on stdin."""
        self._server, self._pid = socket.socket(fileno=os.dup(0)), os.getpid()
        with open(os.devnull) as null:
            os.dup2(null.fileno(), 0)
        sys.stdout = sys.__stdout__ = _line_buffered(1)  # type: ignore[misc]
        sys.stderr = sys.__stderr__ = _line_buffered(2)  # type: ignore[misc]
        os.chdir(cwd)
        os.environ["PWD"] = cwd
        sys.path[0], sys.argv = "", [""]
        signal.signal(signal.SIGINT, self._on_interrupt)
        self._send(b"0\n")
        for line in self._server.makefile("rb"):
            self._run(Job(*json.loads(line)))
            if os.getpid() != self._pid:  # The code forked, and this is its child.
                break
            self._send(b"0\n")
        os._exit(0)

    def _run(self, job: Job) -> None:
        if job.number == 1:  # Not sooner: until now this process may have been part of a template.
            random.seed()
            np.random.seed()
        os.environ.update(job.lasting_env)
        self._shell.execution_count = job.number
        with _variables(job.run_env):
            try:
                self._is_running_code = True
                self._shell.run_cell(job.code.removeprefix("\ufeff"), store_history=True)
            except KeyboardInterrupt:
                pass
            finally:
                self._is_running_code = False
        _flush()

    def _on_interrupt(self, _number: int, _frame: object) -> None:
        if self._is_running_code:
            raise KeyboardInterrupt

    def _send(self, line: bytes) -> None:
        if self._server and os.getpid() == self._pid:
            _flush()
            with self._sending:
                try:
                    self._server.sendall(line)
                except BaseException:  # The next line must not be taken for the rest of this one.
                    self._server.sendall(b"\n")
                    raise


def _line_buffered(fd: int) -> io.TextIOWrapper:
    binary = io.BufferedWriter(io.FileIO(fd, "w", closefd=False))
    return io.TextIOWrapper(binary, "utf-8", "backslashreplace", line_buffering=True)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # The code may have closed or replaced it.
            stream.flush()


@contextmanager
def _variables(env: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in env}
    os.environ.update(env)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


if __name__ == "__main__":
    Kernel().serve(sys.argv[1])
