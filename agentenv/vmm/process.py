"""A handle on a VMM's process, which may be this server's child or an earlier one's."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import trio


class Process:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._pidfd = os.pidfd_open(pid)

    async def wait(self) -> None:
        """Any number of tasks may wait."""
        fd = os.dup(self._pidfd)
        try:
            await trio.lowlevel.wait_readable(fd)
            with suppress(ChildProcessError):
                os.waitid(os.P_PIDFD, fd, os.WEXITED | os.WNOHANG)
        finally:
            os.close(fd)

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)

    def close(self) -> None:
        os.close(self._pidfd)


def name_of(pid: int) -> str | None:
    """The `-name` on a live process's command line."""
    with suppress(OSError, ValueError, IndexError):
        arguments = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
        return arguments[arguments.index(b"-name") + 1].decode()
    return None


def named(prefix: str) -> dict[str, int]:
    """Processes whose `-name` starts so: the pid for each rest of a name."""
    names = ((name_of(int(entry)), int(entry)) for entry in os.listdir("/proc") if entry.isdigit())
    return {name.removeprefix(prefix): pid for name, pid in names if name and name.startswith(prefix)}
