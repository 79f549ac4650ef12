"""Whom a node that is short of memory asks, and when a guest counts as idle."""

import os
from types import SimpleNamespace

import pytest
import trio

from agentenv.actors.density import pressure
from agentenv.actors.density.activity import Activity, is_at_rest
from agentenv.actors.density.admission import Admission
from agentenv.config import OrchestratorConfig
from agentenv.errors import AgentSilent
from agentenv.guest import idleness
from agentenv.guest.failures import Refused
from agentenv.supervisor import Supervisor
from agentenv.vmm.channel import GuestError
from agentenv.vmm.host_memory import Memory


class NodeInDanger:
    """Its largest guest never comes to rest. Spilling any other would be enough."""

    def __init__(self, silent_seconds):
        self.available_mib, self.spilled, self._silent_seconds = 100, [], silent_seconds
        self.config = SimpleNamespace(orchestrator=OrchestratorConfig())
        host = SimpleNamespace(measure=lambda: Memory(4096, self.available_mib), read_limits=lambda: None)
        self.admission = Admission(self.config.orchestrator, host)
        self.restorer = SimpleNamespace(has_pools=True, allow_pools=lambda _: None)
        self.supervisor, self.activity, self.records = Supervisor(), Activity(), SimpleNamespace(sandboxes={})
        for name, mib in {"hung": 2000, "large": 900, "small": 800}.items():
            vm, settings = SimpleNamespace(pid=mib), SimpleNamespace(team="a")
            self.records.sandboxes[name] = SimpleNamespace(id=name, vm=vm, settings=settings, is_awake=True)
            self.activity.note(name)

    def sandbox(self, name):
        async def ask(_):
            if name == "hung":
                await trio.sleep(self._silent_seconds)
                raise AgentSilent("it did not answer")
            self.spilled.append(name)
            self.available_mib += self.records.sandboxes.pop(name).vm.pid
            return "spilled"

        return SimpleNamespace(ask=ask)


@pytest.mark.parametrize("silent_seconds", [0.1, 30])
async def test_a_guest_that_hangs_does_not_keep_others_from_being_spilled(
    autojump_clock, nursery, monkeypatch, silent_seconds
):
    monkeypatch.setattr(pressure, "private_mib", lambda pid: pid)
    node = NodeInDanger(silent_seconds)
    pressure.Pressure(node)
    nursery.start_soon(node.supervisor)
    await trio.sleep(10)
    assert node.spilled == ["large"]


@pytest.mark.parametrize("is_working", [True, False])
async def test_work_that_began_after_a_long_rest_is_seen(autojump_clock, tmp_path, monkeypatch, is_working):
    monkeypatch.setattr(idleness, "time", SimpleNamespace(monotonic=trio.current_time))
    monkeypatch.setattr(idleness, "_has_connections", lambda: False)
    (tmp_path / "user").mkdir()
    (tmp_path / "user/cgroup.threads").write_text("7\n")
    root = os.open(tmp_path, os.O_RDONLY)
    guest, works_from = idleness.Idleness(root), trio.current_time() + 3600
    guest.settle()

    async def call(*_):
        used = max(0, trio.current_time() - works_from) * is_working
        (tmp_path / "user/cpu.stat").write_text(f"usage_usec {used * 1e6:.0f}\n")
        try:
            guest.check()
        except Refused:
            raise GuestError.__new__(GuestError) from None

    channel = SimpleNamespace(call=call)
    await is_at_rest(channel)
    await trio.sleep(3610)
    assert await is_at_rest(channel) != is_working
    os.close(root)
