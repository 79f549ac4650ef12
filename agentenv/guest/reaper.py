"""Collecting the exit status of commands, and of the orphans that PID 1 inherits."""

import os
import signal
import struct
from collections.abc import Callable
from select import EPOLLIN

from agentenv.guest.loop import Job, Loop
from agentenv.linux import checked, libc

_SIGINFO_BYTES = 128


class Reaper:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.expected: dict[int, Callable[[int], None]] = {}  # By pid. Each is called with the exit code.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        mask = struct.pack("Q120x", 1 << signal.SIGCHLD - 1)
        self._signals = checked(libc.signalfd(-1, mask, os.O_NONBLOCK | os.O_CLOEXEC), "signalfd")
        loop.watch(self._signals, EPOLLIN, self._on_signal)

    def _on_signal(self, _events: int) -> None:
        os.read(self._signals, _SIGINFO_BYTES)
        self._loop.start(self._reap())

    def _reap(self) -> Job:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            if on_exit := self.expected.pop(pid, None):
                on_exit(os.waitstatus_to_exitcode(status))
            yield
