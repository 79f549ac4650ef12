"""A cgroup for each VMM, on version 1 or 2, so that even a VMM that its guest has taken over harms only itself.

Every call blocks: moving a process waits for the kernel to pass a grace period, some milliseconds.
"""

import errno
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from agentenv.errors import AgentEnvError
from agentenv.model import Machine

VMM_MEMORY_MIB = 384  # Beyond the guest's: QEMU itself, translated code, and page tables.
VMM_THREADS = 160  # Beyond one for each CPU: QEMU keeps up to 64 for each drive.

_ROOT = Path("/sys/fs/cgroup")
_CONTROLLERS = ("cpu", "memory", "pids")
_PERIOD_US = 100_000
_LEAF = "init"  # For a container's own processes.


class Cgroups:
    """`name` holds a group for each VM. Beside it, `name-idle` gives way to them when CPU time is short."""

    def __init__(self, name: str) -> None:
        self._unified = (_ROOT / "cgroup.controllers").exists()
        self._parents = {controller: top / name for controller, top in _tops(self._unified).items()}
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
        quota = (machine.cpus + 1) * _PERIOD_US  # One more for the devices.
        memory = ((machine.memory_mib * 65 // 64) + VMM_MEMORY_MIB) << 20
        limits = {
            "cpu": ("cpu.max", f"{quota} {_PERIOD_US}") if self._unified else ("cpu.cfs_quota_us", quota),
            "memory": ("memory.max" if self._unified else "memory.limit_in_bytes", memory),
            "pids": ("pids.max", machine.cpus + VMM_THREADS),
        }
        for controller, (file, value) in limits.items():
            (self._parents[controller] / vm).mkdir(exist_ok=True)
            (self._parents[controller] / vm / file).write_text(str(value))
        # As much swap again. Otherwise the limit on memory would only move the excess there.
        file, value = ("memory.swap.max", memory) if self._unified else ("memory.memsw.limit_in_bytes", 2 * memory)
        if (swap := self._parents["memory"] / vm / file).exists():
            swap.write_text(str(value))
        for parent in set(self._parents.values()):
            (parent / vm / "cgroup.procs").write_text(str(pid))

    def vms(self) -> set[str]:
        return {group.name for parent in self._parents.values() for group in parent.iterdir() if group.is_dir()}

    def release(self, vm: str) -> None:
        for parent in set(self._parents.values()):
            _remove(parent / vm)

    def remove(self) -> None:
        """Once every VM is released."""
        for group in {*self._parents.values(), self._idle}:
            _remove(group)


def _tops(unified: bool) -> dict[str, Path]:
    """The group that ours go in, for each controller."""
    if unified:  # At the top: version 2 gives no controllers below a group that holds processes, like the server's.
        tops = dict.fromkeys((_ROOT / "cgroup.controllers").read_text().split(), _ROOT)
    else:  # Inside the server's own groups, whose limits then hold for its VMs too.
        lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
        tops = {each: _ROOT / each / path[1:] for _, controllers, path in lines for each in controllers.split(",")}
    if missing := [controller for controller in _CONTROLLERS if controller not in tops]:
        raise AgentEnvError(f"{_ROOT} lacks the cgroup controllers that limit a VM: {', '.join(missing)}")
    return {controller: tops[controller] for controller in _CONTROLLERS}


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
