"""A cgroup for each VMM, on version 1 or 2, so that even a VMM that its guest has taken over harms only itself.

All that differs between the versions is here. Every call blocks: moving a process waits some milliseconds.
"""

import errno
import itertools
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from agentenv.errors import AgentEnvError
from agentenv.model import Machine

VMM_MEMORY_MIB = 384  # Beyond the guest's: QEMU itself, translated code, and page tables.
VMM_THREADS = 160  # Beyond one for each CPU: QEMU's drives share up to 64.

_ROOT = Path("/sys/fs/cgroup")
_CONTROLLERS = ("cpu", "memory", "pids")
_MEMORY_LIMITS = {1: ("memory.limit_in_bytes",), 2: ("memory.max", "memory.high")}  # By version. The hard one first.
_PERIOD_US = 100_000
_LEAF = "init"  # For a container's own processes.


class Cgroups:
    """`name` holds a group for each VM. Beside it, `name-idle` gives way to them when CPU time is short."""

    def __init__(self, name: str) -> None:
        self._unified = version() == 2
        self._parents = {controller: top / name for controller, top in tops().items()}
        self._idle = self._parents["cpu"].with_name(f"{name}-idle")
        try:
            if self._unified:
                _hand_down_from_root()
            for directory in (*self._parents.values(), self._idle):
                directory.mkdir(exist_ok=True)
            if self._unified:
                _hand_down(_ROOT / name)
            # An eighth of the usual weight. With `cpu.idle`, pools would not refill for minutes on a busy host.
            file, weight = ("cpu.weight", 12) if self._unified else ("cpu.shares", 128)
            (self._idle / file).write_text(str(weight))
        except OSError as error:
            raise AgentEnvError(f"cannot make cgroups in {_ROOT}; a container must be privileged: {error}") from None

    @property
    def memory_group(self) -> Path:
        return self._parents["memory"]

    def run_when_idle(self, pid: int) -> None:
        (self._idle / "cgroup.procs").write_text(str(pid))

    def confine(self, vm: str, pid: int, machine: Machine) -> None:
        groups = {controller: parent / vm for controller, parent in self._parents.items()}
        for group in set(groups.values()):
            group.mkdir(exist_ok=True)
        memory = ((machine.memory_mib * 65 // 64) + VMM_MEMORY_MIB) << 20
        limit_cpus(groups["cpu"], machine.cpus + 1)  # One more for the devices.
        limit_memory(groups["memory"], memory)
        (groups["pids"] / "pids.max").write_text(str(machine.cpus + VMM_THREADS))
        # As much swap again. Otherwise the limit on memory would only move the excess there.
        file, value = ("memory.swap.max", memory) if self._unified else ("memory.memsw.limit_in_bytes", 2 * memory)
        if (swap := groups["memory"] / file).exists():
            swap.write_text(str(value))
        for group in set(groups.values()):
            (group / "cgroup.procs").write_text(str(pid))

    def vms(self) -> set[str]:
        return {group.name for parent in self._parents.values() for group in parent.iterdir() if group.is_dir()}

    def release(self, vm: str) -> None:
        for parent in set(self._parents.values()):
            _remove(parent / vm)

    def remove(self) -> None:
        """Once every VM is released."""
        for group in {*self._parents.values(), self._idle}:
            _remove(group)


def version() -> int:
    return 2 if (_ROOT / "cgroup.controllers").exists() else 1


def tops() -> dict[str, Path]:
    """The group that ours go in, for each controller."""
    if version() == 2:  # At the top: it gives no controllers below a group that holds processes, like the server's.
        found = dict.fromkeys((_ROOT / "cgroup.controllers").read_text().split(), _ROOT)
    else:  # Inside the server's own groups, whose limits then hold for its VMs too.
        lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
        found = {each: _mounted(each, path) for _, controllers, path in lines for each in controllers.split(",")}
    if missing := [controller for controller in _CONTROLLERS if controller not in found]:
        raise AgentEnvError(f"{_ROOT} lacks the cgroup controllers that limit a VM: {', '.join(missing)}")
    return {controller: found[controller] for controller in _CONTROLLERS}


def limit_cpus(group: Path, cpus: int) -> None:
    if version() == 2:
        (group / "cpu.max").write_text(f"{cpus * _PERIOD_US} {_PERIOD_US}")
        return
    try:
        (group / "cpu.cfs_quota_us").write_text(str(cpus * _PERIOD_US))
    except OSError as error:
        if error.errno != errno.EINVAL:  # That says that a group around it has a lower quota, which holds for it too.
            raise


def limit_memory(group: Path, size_bytes: int) -> None:
    (group / _MEMORY_LIMITS[version()][0]).write_text(str(size_bytes))


def memory_limits(group: Path) -> dict[Path, int]:
    """In bytes, for each that has one of this group and those around it."""
    limits: dict[Path, int] = {}
    around = (each for each in (group, *group.parents) if each.is_relative_to(_ROOT))
    for each, name in itertools.product(around, _MEMORY_LIMITS[version()]):
        with suppress(FileNotFoundError, ValueError):  # No controller here, or "max".
            limit = int((each / name).read_bytes())
            limits[each] = min(limit, limits.get(each, limit))
    return limits


def memory_held(group: Path) -> int:
    """The bytes that it uses, less the caches that the kernel can drop."""
    usage, prefix = ("memory.current", "") if version() == 2 else ("memory.usage_in_bytes", "total_")
    words = (group / "memory.stat").read_text().split()
    stat = dict(zip(words[::2], words[1::2], strict=True))
    cache = sum(int(stat.get(prefix + name, 0)) for name in ("active_file", "inactive_file", "slab_reclaimable"))
    return int((group / usage).read_bytes()) - cache


def _mounted(controller: str, path: str) -> Path:
    """A group of version 1. A container is told its whole path, but has only the end of that mounted."""
    parts = Path(path).parts[1:]
    candidates = (_ROOT.joinpath(controller, *parts[skipped:]) for skipped in range(len(parts)))
    return next(filter(Path.is_dir, candidates), _ROOT / controller)


def _hand_down(group: Path) -> None:
    (group / "cgroup.subtree_control").write_text(" ".join(f"+{each}" for each in _CONTROLLERS))


def _hand_down_from_root() -> None:
    """A container's root is an ordinary group, so its processes must first move to one below it."""
    for _ in range(100):  # They may be forking.
        try:
            return _hand_down(_ROOT)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
        (_ROOT / _LEAF).mkdir(exist_ok=True)
        for pid in _members(_ROOT):
            with suppress(ProcessLookupError):
                (_ROOT / _LEAF / "cgroup.procs").write_text(str(pid))
    return _hand_down(_ROOT)


def _members(group: Path) -> set[int]:
    """One in another pid namespace is listed as 0, which every call would take to mean the caller."""
    return {int(pid) for pid in (group / "cgroup.procs").read_text().split()} - {0}


def _remove(group: Path) -> None:
    for _ in range(500):
        try:
            return group.rmdir()
        except FileNotFoundError:
            return None
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
        with suppress(ProcessLookupError, FileNotFoundError):
            for pid in _members(group):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
    return group.rmdir()
