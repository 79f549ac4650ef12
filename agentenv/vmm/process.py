"""A handle on a VMM's process, which may be this server's child or an earlier one's."""

import errno
import os
import re
import signal
from contextlib import closing, suppress
from pathlib import Path

import trio

from agentenv.files import closing_fd
from agentenv.tasks import end_of_process, is_readable
from agentenv.vmm.jail import FIRST_UID

EXIT_SECONDS_MAX = 30  # One that waits for a stalled disk cannot die yet, and must not hold up a shutdown.


class Process:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.succeeded: bool | None = None  # Known only of this server's child, once it has been waited for.
        try:
            self._pidfd = os.pidfd_open(pid)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.EINVAL):  # The number has gone to a thread.
                raise ProcessLookupError from None
            raise

    async def wait(self) -> None:
        """Any number of tasks may wait."""
        with closing_fd(os.dup(self._pidfd)) as fd:  # This handle may be closed meanwhile.
            await end_of_process(fd)
            self._reap(fd)

    def ends_within(self, seconds: float) -> bool:
        """Like `wait`, but it blocks."""
        if ended := self.has_ended(seconds):
            self._reap(self._pidfd)
        return ended

    def has_ended(self, within_seconds: float = 0) -> bool:
        return is_readable(self._pidfd, within_seconds)

    def kill(self) -> None:
        assert self._pidfd >= 0
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)

    def close(self) -> None:
        os.close(self._pidfd)
        self._pidfd = -1

    def _reap(self, pidfd: int) -> None:
        with suppress(ChildProcessError):
            if ended := os.waitid(os.P_PIDFD, pidfd, os.WEXITED | os.WNOHANG):
                self.succeeded = (ended.si_code, ended.si_status) == (os.CLD_EXITED, 0)


async def end(pid: int, name: str) -> None:
    """Kill the process and wait for it, unless its pid has since gone to another."""
    with suppress(ProcessLookupError), closing(Process(pid)) as process:
        if name_of(pid) == name or _is_dying_child(pid):
            process.kill()
            with trio.move_on_after(EXIT_SECONDS_MAX):
                await process.wait()


def _is_dying_child(pid: int) -> bool:
    """One that is on its way out has no command line any more, but must still be reaped."""
    with suppress(OSError):
        if not Path(f"/proc/{pid}/cmdline").read_bytes():
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            return True
    return False


def name_of(pid: int) -> str | None:
    """The name, QEMU's `-name` or Firecracker's `--id`, of a live process of root's or of a jail's.

    Any other user could call one what they like.
    """
    with suppress(OSError, ValueError, IndexError):
        arguments = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
        name = arguments[arguments.index(b"-name" if b"-name" in arguments else b"--id") + 1].decode()
        real_uid = int(Path(f"/proc/{pid}/status").read_bytes().partition(b"\nUid:")[2].split()[0])
        if real_uid == 0 or real_uid >= FIRST_UID:
            return name
    return None


def named(prefix: str) -> dict[str, int]:
    """Processes whose name is the prefix and an id: the pid for each id. A VMM can change its own name."""
    names = ((name_of(int(entry)), int(entry)) for entry in os.listdir("/proc") if entry.isdigit())
    pattern = re.compile(f"{re.escape(prefix)}([a-z0-9]+)")
    return {match[1]: pid for name, pid in names if (match := pattern.fullmatch(name or ""))}
