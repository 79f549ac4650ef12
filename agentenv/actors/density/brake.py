"""Stops guests that are taking the node's last memory, for the seconds that it takes to spill another.

It uses signals: they need neither the guest's help nor memory, and the guest's clock runs on.
"""

import math
import signal
from collections.abc import Iterable
from typing import NamedTuple

import trio

from agentenv.actors.node import Node
from agentenv.model import Sandbox, VmRecord
from agentenv.vmm.host_memory import private_mib

HOLD_SECONDS_MAX = 5  # At a stretch, so that a request which waits for the guest does not give up on it.


class _Hold(NamedTuple):
    vm: VmRecord
    until: float


class Brake:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._sizes: dict[str, int] = {}  # In MiB, by VM, when last looked at.
        # An earlier server may have died while it held any of them.
        self._holds = {each.id: _Hold(each.vm, -math.inf) for each in node.records.sandboxes.all() if each.vm}

    def holds(self, sandbox_id: str) -> bool:
        return sandbox_id in self._holds

    def watch(self, sandboxes: Iterable[Sandbox]) -> None:
        """Ahead of the danger, so that those which grow are known as soon as it comes."""
        vms = (each.vm for each in sandboxes if each.vm)
        self._sizes = {vm.id: self._sizes.get(vm.id) or private_mib(vm.pid) for vm in vms}

    def hold_those_that_grow(self, sandboxes: Iterable[Sandbox]) -> None:
        for each in sandboxes:
            if each.vm and not self.holds(each.id):
                before, self._sizes[each.vm.id] = self._sizes.get(each.vm.id, 0), private_mib(each.vm.pid)
                if self._sizes[each.vm.id] > before:
                    self._holds[each.id] = _Hold(each.vm, trio.current_time() + HOLD_SECONDS_MAX)
                    self._node.vms.signal(each.vm, signal.SIGSTOP)
            if self.holds(each.id):
                self._node.activity.note_held(each.id)

    def release(self, sandbox_id: str) -> None:
        if self.holds(sandbox_id) and self._node.admission.guests_may_run():  # A fleet stops them the same way.
            self._node.vms.signal(self._holds.pop(sandbox_id).vm, signal.SIGCONT)

    def release_all(self, *, only_overdue: bool = False) -> None:
        for sandbox_id, hold in list(self._holds.items()):
            if not only_overdue or hold.until <= trio.current_time():
                self.release(sandbox_id)
