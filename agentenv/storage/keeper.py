"""The keeper holds what must outlive the daemon and the fetcher (lock, FUSE mount, sockets), and restarts them.

Usage: python -m agentenv.storage.keeper HOME

The command returns once the keeper runs in the background, or at once if the home has one. SIGTERM ends all three,
and removes the home's ublk devices.
If the keeper is killed, the daemon becomes the keeper: it runs this with the descriptors that it has inherited.
"""

import contextlib
import fcntl
import logging
import os
import resource
import select
import signal
import socket
import sys
import time
from pathlib import Path

from agentenv import errors
from agentenv.storage import fetching, fuse_kernel, protocol, ublk_host

RESTART_SECONDS_MIN = 0.25  # Between two starts, so that a daemon that cannot run does not take a whole core.
CONNECTIONS_WAITING_MAX = 4096
DESCRIPTORS_MAX = 1 << 20

log = logging.getLogger(__name__)


class Child:
    def __init__(self, module: str, arguments: list[object], *, wanted_by: int | None = None) -> None:
        """With `wanted_by`, a listening socket, it is started only when a connection waits there."""
        self.wanted_by = wanted_by
        self.pid: int | None = None
        self.start_after = 0.0
        self._module, self._arguments = module, arguments

    def start(self) -> None:
        self.start_after = time.monotonic() + RESTART_SECONDS_MIN
        command = [sys.executable, "-m", self._module, *map(str, self._arguments)]
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # Or numpy starts a thread for each core.
        try:
            self.pid = os.posix_spawn(sys.executable, command, environment)
        except OSError as error:  # Giving up would take every guest's disk away.
            log.error("cannot start %s: %s", self._module, error)

    def reap(self) -> None:
        if self.pid and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            log.error("%s ended with status %d", self._module, os.waitstatus_to_exitcode(ended[1]))
            self.pid = None

    def kill(self) -> None:
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)


def keep(home: Path, fuse: int, root: int, listener: int, fetcher_listener: int) -> None:
    host = ublk_host.Host(home)
    children = [
        Child("agentenv.storage.daemon", [home, os.getpid(), fuse, root, listener, fetcher_listener]),
        Child("agentenv.fetcher", [home, os.getpid(), fetcher_listener], wanted_by=fetcher_listener),
    ]
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    ready: list[int] = []
    while signals not in ready or signal.SIGTERM not in os.read(signals, 4096):
        watched, timeout = [signals], None
        for child in children:
            child.reap()
            is_due = time.monotonic() >= child.start_after
            if not child.pid and is_due and child.wanted_by in (None, *ready):
                child.start()
            if not child.pid and child.wanted_by and time.monotonic() >= child.start_after:
                watched.append(child.wanted_by)
            elif not child.pid:
                timeout = RESTART_SECONDS_MIN / 10
        ready = select.select(watched, [], [], timeout)[0]
    for child in children:
        child.kill()
    host.clear()


def watch(keeper: int) -> int | None:
    """For a child: a descriptor that becomes readable when the keeper ends, or None if it has."""
    with contextlib.suppress(ProcessLookupError):
        pidfd = os.pidfd_open(keeper)
        if os.getppid() == keeper:
            return pidfd
    return None


def listen(home: Path, name: str) -> int:
    listener = socket.socket(socket.AF_UNIX)
    with protocol.socket_address(home, name) as address:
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
    lock = os.open(directory / protocol.LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    raise_limits()
    fuse, root, can_resend = fuse_kernel.mount()
    listeners = listen(home, protocol.SOCKET), listen(home, fetching.SOCKET)
    output = os.open(directory / "daemon.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    if os.fork():
        os._exit(0)
    os.setsid()
    os.dup2(output, sys.stdout.fileno())
    os.dup2(output, sys.stderr.fileno())
    if not can_resend:
        log.warning("this kernel cannot resend FUSE requests (Linux 6.9 can): one in flight hangs if the daemon dies")
    for fd in (lock, fuse, root, *listeners):  # With these, the daemon can take the keeper's place.
        os.set_inheritable(fd, True)
    keep(home, fuse, root, *listeners)


def main() -> None:
    logging.basicConfig(format="%(asctime)s storage keeper: %(message)s")
    try:
        home, inherited = Path(sys.argv[1]).absolute(), [int(fd) for fd in sys.argv[2:]]
        if inherited:
            keep(home, *inherited)
        else:
            start(home)
    except (errors.AgentEnvError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
