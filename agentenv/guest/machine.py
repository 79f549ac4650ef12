"""The guest as a whole: its clock, its randomness, its disk and its usage."""

import fcntl
import os
import struct
import time
from pathlib import Path

from agentenv.guest import wire
from agentenv.linux import checked, libc

_RNDADDENTROPY, _RNDRESEEDCRNG = 0x40085203, 0x5207


class Machine:
    def __init__(self) -> None:
        self._random = os.open("/dev/urandom", os.O_WRONLY)
        self._root = os.open("/", os.O_RDONLY | os.O_DIRECTORY)
        self._quiet_at_ns = 0

    def note_quiet(self) -> None:
        self._quiet_at_ns = time.monotonic_ns()

    def refresh(self, wake: wire.Wake) -> None:
        """A restored guest has the time of its capture, and would draw the same random bytes as its siblings."""
        if wake.unix_ns is not None:
            waited_ns = time.monotonic_ns() - self._quiet_at_ns if wake.since_quiet else 0
            time.clock_settime_ns(time.CLOCK_REALTIME, wake.unix_ns + waited_ns)
        fcntl.ioctl(self._random, _RNDADDENTROPY, struct.pack("ii", 8 * len(wake.seed), len(wake.seed)) + wake.seed)
        fcntl.ioctl(self._random, _RNDRESEEDCRNG)

    def flush_disk(self) -> None:
        checked(libc.syncfs(self._root), "sync the disk")  # This one reports errors, and the next covers drives.
        os.sync()

    def usage(self) -> wire.Usage:
        ticks = [int(field) for field in Path("/proc/stat").read_bytes().split(maxsplit=9)[1:9]]
        idle = ticks[3] + ticks[4]
        memory = memory_bytes()
        disk = os.fstatvfs(self._root)
        return wire.Usage(
            cpu_busy=sum(ticks) - idle,
            cpu_total=sum(ticks),
            memory_used=memory["MemTotal"] - memory["MemAvailable"],
            memory_total=memory["MemTotal"],
            memory_cache=memory["Cached"],
            disk_used=(disk.f_blocks - disk.f_bfree) * disk.f_frsize,
            disk_total=disk.f_blocks * disk.f_frsize,
        )


def memory_bytes() -> dict[str, int]:
    rows = map(str.split, Path("/proc/meminfo").read_bytes().decode().splitlines()[:5])
    return {name.removesuffix(":"): int(kibibytes) * 1024 for name, kibibytes, _ in rows}
