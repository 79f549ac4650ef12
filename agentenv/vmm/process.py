"""A handle on a VMM's process, which may be this server's child or an earlier one's."""

import os
import select
import signal
from contextlib import closing, suppress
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
                os.waitid(os.P_PIDFD, fd, os.WEXITED | os.WNOHANG)  # noqa: ASYNC222 (it has ended)
        finally:
            os.close(fd)

    def has_ended(self) -> bool:
        poller = select.poll()
        poller.register(self._pidfd, select.POLLIN)
        return bool(poller.poll(0))

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)

    def close(self) -> None:
        os.close(self._pidfd)


async def end(pid: int, name: str) -> None:
    """Kill the process and wait for it, unless its pid has since gone to another."""
    with suppress(ProcessLookupError), closing(Process(pid)) as process:
        if name_of(pid) == name or _is_dying_child(pid):
            process.kill()
            await process.wait()


def _is_dying_child(pid: int) -> bool:
    """One that is on its way out has no command line any more, but must still be reaped."""
    with suppress(OSError):
        if not Path(f"/proc/{pid}/cmdline").read_bytes():
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            return True
    return False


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
