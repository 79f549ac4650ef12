"""Stops a node's VMs while it has no lease. A process of its own, since they outlive a dead or stalled server.

The server writes into a file until when its lease holds. The fleet calls a sandbox lost only after that time, so a
sandbox that was reported lost no longer runs. With no such file the node is in no fleet, and this ends.
"""

import fcntl
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from agentenv import files
from agentenv.vmm import process

ROUND_SECONDS = 0.2

_BOOT = Path("/proc/sys/kernel/random/boot_id")


def now() -> float:
    """It cannot be set, and it counts the time that the host is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def allow_until(home: Path, vmm_prefix: str, deadline: float) -> None:
    """Blocks. Starts the watchdog if none is running."""
    with files.opened(home / "lease", os.O_CREAT | os.O_WRONLY) as fd:  # In place, which a full disk allows.
        os.pwrite(fd, f"{_BOOT.read_text().strip()} {deadline:020.3f}".encode(), 0)
    with files.opened(home / "watchdog.lock", os.O_CREAT | os.O_RDWR) as lock, suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # The watchdog inherits it.
        command = [sys.executable, "-m", __name__, str(home), vmm_prefix]
        subprocess.run(["setsid", "--fork", *command], stdin=subprocess.DEVNULL, pass_fds=[lock], check=True)


def dismiss(home: Path) -> None:
    """Blocks until the watchdog has ended."""
    (home / "lease").unlink(missing_ok=True)
    with files.opened(home / "watchdog.lock", os.O_CREAT | os.O_RDWR) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)


def _watch(home: Path, vmm_prefix: str) -> None:
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("-1000")
    this_boot, may_be_stopped = _BOOT.read_text().strip(), True  # By an earlier watchdog.
    while True:
        try:
            boot, _, deadline = (home / "lease").read_text().partition(" ")
        except FileNotFoundError:
            _signal_all(vmm_prefix, signal.SIGCONT)
            return
        if boot != this_boot or now() > float(deadline):
            may_be_stopped = True
            if not _signal_all(vmm_prefix, signal.SIGSTOP):  # The next heartbeat starts another.
                return
        elif may_be_stopped:
            may_be_stopped = False
            _signal_all(vmm_prefix, signal.SIGCONT)
        time.sleep(ROUND_SECONDS)


def _signal_all(vmm_prefix: str, how: signal.Signals) -> bool:
    pids = process.named(vmm_prefix).values()
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, how)
    return bool(pids)


if __name__ == "__main__":
    _watch(Path(sys.argv[1]), sys.argv[2])
