"""What a workload adds to the host's memory at its peak, and of what kinds."""

from pathlib import Path

import trio

SAMPLE_SECONDS = 0.1
# What the host cannot take back without swap. `MemAvailable` would also fall by the free pages that each CPU keeps.
HELD = {
    "anonymous": ("AnonPages",),
    "shared": ("Shmem",),
    "the kernel's": ("PageTables", "SecPageTables", "SUnreclaim", "VmallocUsed", "Percpu"),
}


def _read_mib():
    lines = (line.split() for line in Path("/proc/meminfo").read_text().splitlines())
    return {name.rstrip(":"): int(kib) / 1024 for name, kib, *_ in lines}


class Peak:
    """It counts from when it is made, so make it before the system under test starts."""

    def __init__(self):
        self._before = _read_mib()
        self.kinds_mib = dict.fromkeys(HELD, 0)
        self.mapped_mib = 0  # Page cache in use, such as the memory that clones share. The host can drop it.

    @property
    def mib(self):
        return sum(self.kinds_mib.values())

    async def watch(self, task_status):
        task_status.started()
        while True:
            added = {name: mib - self._before[name] for name, mib in _read_mib().items()}
            kinds = {kind: sum(added.get(field, 0) for field in fields) for kind, fields in HELD.items()}
            if sum(kinds.values()) > self.mib:
                self.kinds_mib, self.mapped_mib = kinds, added["Mapped"]
            await trio.sleep(SAMPLE_SECONDS)
