"""How much memory this node can still take: the least that the host, or any cgroup around the node, leaves it."""

from contextlib import suppress
from mmap import PAGESIZE
from pathlib import Path

import msgspec
import psutil

from agentenv.vmm import cgroups


class Memory(msgspec.Struct, frozen=True):
    total_mib: int
    available_mib: int  # With the page cache, which the kernel can drop.


class HostMemory:
    def __init__(self, vms_group: Path) -> None:
        """`vms_group` holds the VMs' memory cgroups. On version 1 it is inside the server's own."""
        self._vms_group = vms_group
        self.read_limits()

    def read_limits(self) -> None:
        """An operator may change them at any time."""
        host_bytes, limits = psutil.virtual_memory().total, cgroups.memory_limits(self._vms_group)
        self._limits = {group: limit for group, limit in limits.items() if limit < host_bytes}

    def measure(self) -> Memory:
        host = psutil.virtual_memory()
        total = min((host.total, *self._limits.values()))
        left = (limit - cgroups.memory_held(group) for group, limit in self._limits.items())
        return Memory(total >> 20, max(0, min((host.available, *left))) >> 20)


def private_mib(pid: int) -> int:
    """What ending this VMM would give back, or 0 if it has ended.

    When memory is short, every round asks this of every VM, and psutil would take five times as long.
    """
    with suppress(FileNotFoundError, ProcessLookupError), open(f"/proc/{pid}/statm", "rb", buffering=0) as file:
        _, resident, shared, *_ = file.read().split()
        return (int(resident) - int(shared)) * PAGESIZE >> 20
    return 0
