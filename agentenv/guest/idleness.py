"""Whether the guest can be put away for a while without anyone being able to tell."""

import os
import time
from functools import partial
from pathlib import Path

from agentenv.guest.cgroups import USER
from agentenv.guest.failures import Refused

BUSY_SHARE = 0.02  # Of one CPU.
_ESTABLISHED = b"01"


class Idleness:
    """Whatever a client started counts as work, even asleep: it may be waiting for its time."""

    def __init__(self, root_cgroup: int) -> None:
        self._root = root_cgroup
        self._own: set[bytes] = set()  # The template's threads, such as its start command's.
        self._last: tuple[float, float] | None = None  # When it was last asked, and the CPU time used until then.

    def settle(self) -> None:
        self._own = self._threads()

    def check(self) -> None:
        threads = self._threads()
        if not threads <= self._own:
            raise Refused("unavailable", "something that a client started is still running")
        if threads and (self._used_cpu() or _has_connections()):
            raise Refused("unavailable", "the template's own programs are working")

    def _threads(self) -> set[bytes]:
        groups = os.fwalk(USER, dir_fd=self._root)
        return {thread for *_, group in groups for thread in _read(group, "cgroup.threads").split()}

    def _used_cpu(self) -> bool:
        """Since the last time. The first time, it is taken to have."""
        last, self._last = self._last, (time.monotonic(), int(_read(self._root, f"{USER}/cpu.stat").split()[1]) / 1e6)
        return last is None or self._last[1] - last[1] > BUSY_SHARE * (self._last[0] - last[0])


def _read(directory: int, name: str) -> bytes:
    with open(name, "rb", opener=partial(os.open, dir_fd=directory)) as file:
        return file.read()


def _has_connections() -> bool:
    """With another host, which would be cut."""
    rows = (row.split() for table in Path("/proc/net").glob("tcp*") for row in table.read_bytes().splitlines()[1:])
    return any(row[3] == _ESTABLISHED and row[1].split(b":")[0] != row[2].split(b":")[0] for row in rows)
