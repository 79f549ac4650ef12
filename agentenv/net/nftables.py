"""Two ways into nftables. A script is one transaction in both, and both block."""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from agentenv.errors import AgentEnvError

ERROR_CHARACTERS_MAX = 300
_MISSING = "nftables is missing; install the package of that name"


class FirewallError(AgentEnvError):
    """The script was refused, and changed nothing."""


def run(script: str) -> str:
    """Run `nft` and return what it lists. Listing others' rules loads iptables plug-ins: best kept out of process."""
    try:
        done = subprocess.run(["nft", "--handle", "--file", "-"], input=script, capture_output=True, text=True)
    except FileNotFoundError:
        raise FirewallError(_MISSING) from None
    if done.returncode:
        raise _refused(done.stderr)
    return done.stdout


class Loader:
    """Changes slots' rules through a worker that stays, which spares a create a process and its wait."""

    def __init__(self) -> None:
        self._worker: subprocess.Popen[str] | None = None
        self._in_use = threading.Lock()

    def load(self, script: str, net_fd: int) -> None:
        with self._in_use:
            if self._worker is None or self._worker.poll() is not None:
                self._end_worker()
                command = [sys.executable, "-S", "-m", "agentenv.net.nft_worker"]
                root, pipe = Path(__file__).parents[2], subprocess.PIPE
                self._worker = subprocess.Popen(command, cwd=root, stdin=pipe, stdout=pipe, text=True, process_group=0)
            assert self._worker.stdin and self._worker.stdout
            with suppress(BrokenPipeError):
                print(json.dumps([f"/proc/{os.getpid()}/fd/{net_fd}", script]), file=self._worker.stdin, flush=True)
            reply = self._worker.stdout.readline()
        if not reply:
            raise FirewallError("the worker that loads firewall rules has failed; the server's log has the cause")
        if (error := json.loads(reply)) is not None:
            raise _refused(error)

    def close(self) -> None:
        with self._in_use:
            self._end_worker()

    def _end_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.communicate()


def _refused(error: str) -> FirewallError:
    return FirewallError(f"nftables refused our rules: {error[:ERROR_CHARACTERS_MAX]}")
