"""How much memory this node can still take: the least that the host, or any cgroup around the node, leaves it."""

from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

_ROOT = Path("/sys/fs/cgroup")


class Memory(msgspec.Struct, frozen=True):
    total_mib: int
    available_mib: int  # With the page cache, which the kernel can drop.


class HostMemory:
    def __init__(self, vms_group: Path) -> None:
        """`vms_group` holds the VMs' memory cgroups. On version 1 it is inside the server's own."""
        self._unified = (_ROOT / "cgroup.controllers").exists()
        self._groups = [group for group in (vms_group, *vms_group.parents) if group.is_relative_to(_ROOT)]
        self._limits: dict[Path, int] = {}
        self.read_limits()

    def read_limits(self) -> None:
        """An operator may change them at any time."""
        host_bytes, self._limits = psutil.virtual_memory().total, {}
        for group in self._groups:
            for name in ("memory.max", "memory.high") if self._unified else ("memory.limit_in_bytes",):
                with suppress(FileNotFoundError, ValueError):  # No controller here, or "max".
                    if (limit := int((group / name).read_bytes())) < self._limits.get(group, host_bytes):
                        self._limits[group] = limit

    def measure(self) -> Memory:
        host = psutil.virtual_memory()
        total = min((host.total, *self._limits.values()))
        available = min((host.available, *(limit - self._held(group) for group, limit in self._limits.items())))
        return Memory(total >> 20, max(0, available) >> 20)

    def _held(self, group: Path) -> int:
        usage, prefix = ("memory.current", "") if self._unified else ("memory.usage_in_bytes", "total_")
        words = (group / "memory.stat").read_text().split()
        stat = dict(zip(words[::2], words[1::2], strict=True))
        cache = sum(int(stat.get(prefix + name, 0)) for name in ("active_file", "inactive_file", "slab_reclaimable"))
        return int((group / usage).read_bytes()) - cache


def private_mib(pid: int) -> int:
    """What ending this VMM would give back, or 0 if it has ended."""
    with suppress(psutil.Error):
        memory = psutil.Process(pid).memory_info()
        return int(memory.rss - memory.shared) >> 20
    return 0
