"""The keeper holds what must outlive a storage daemon (lock, FUSE mount, listening socket) and restarts the daemon.

Usage: python -m agentenv.storage.keeper HOME

The command returns once the keeper runs in the background, or at once if the home has one. SIGTERM ends both processes.
"""

import contextlib
import fcntl
import logging
import os
import resource
import signal
import socket
import sys
import time
from pathlib import Path

from agentenv import errors
from agentenv.storage import fuse_kernel, protocol

RESTART_SECONDS_MIN = 0.25  # Between two starts, so that a daemon that cannot run does not take a whole core.
CONNECTIONS_WAITING_MAX = 4096
DESCRIPTORS_MAX = 1 << 20

log = logging.getLogger(__name__)


def keep(command: list[str]) -> None:
    signals = {signal.SIGCHLD, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # Or numpy starts a thread for each core.
    while True:
        started = time.monotonic()
        try:
            daemon = os.posix_spawn(sys.executable, command, environment, setsigmask=())
        except OSError as error:  # Giving up would take every guest's disk away.
            log.error("cannot start the daemon: %s", error)
        else:
            while not (ended := os.waitpid(daemon, os.WNOHANG))[0]:
                if signal.sigwait(signals) == signal.SIGTERM:
                    os.kill(daemon, signal.SIGKILL)
                    os.waitpid(daemon, 0)
                    return
            log.error("the daemon ended with status %d; restarting it", os.waitstatus_to_exitcode(ended[1]))
        if signal.sigtimedwait({signal.SIGTERM}, max(0, started + RESTART_SECONDS_MIN - time.monotonic())):
            return


def listen(home: Path) -> int:
    listener = socket.socket(socket.AF_UNIX)
    with protocol.socket_address(home) as address:
        Path(address).unlink(missing_ok=True)
        listener.bind(address)
    listener.listen(CONNECTIONS_WAITING_MAX)
    return listener.detach()


def raise_limits() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with contextlib.suppress(OSError, ValueError):  # A container may not allow more than it gave.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(hard, DESCRIPTORS_MAX),) * 2)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("-1000")


def start(home: Path) -> None:
    directory = protocol.devices_directory(home)
    (home / "layers").mkdir(parents=True, exist_ok=True)
    directory.mkdir(exist_ok=True)
    directory.chmod(0o700)  # Guards the socket and the guests' data.
    lock = os.open(directory / "daemon.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    raise_limits()
    fuse, root, can_resend = fuse_kernel.mount()
    listener = listen(home)
    output = os.open(directory / "daemon.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    if os.fork():
        os._exit(0)
    os.setsid()
    os.dup2(output, sys.stdout.fileno())
    os.dup2(output, sys.stderr.fileno())
    if not can_resend:
        log.warning("this kernel cannot resend FUSE requests (Linux 6.9 can): one in flight hangs if the daemon dies")
    for fd in (lock, fuse, root, listener):  # With all four, the daemon carries on if the keeper is killed.
        os.set_inheritable(fd, True)
    keep([sys.executable, "-m", "agentenv.storage.daemon", *map(str, (home, os.getpid(), fuse, root, listener))])


def main() -> None:
    logging.basicConfig(format="%(asctime)s storage keeper: %(message)s")
    try:
        start(Path(sys.argv[1]).absolute())
    except (errors.AgentEnvError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
