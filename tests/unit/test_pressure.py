"""Whom a node that is short of memory asks, and when a guest counts as idle."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import pytest
import trio

from agentenv.actors.density import brake, pressure
from agentenv.actors.density.activity import Activity, is_at_rest
from agentenv.actors.density.admission import Admission
from agentenv.actors.sandbox import actor
from agentenv.config import OrchestratorConfig
from agentenv.errors import AgentSilent
from agentenv.guest import idleness
from agentenv.guest.failures import Refused
from agentenv.supervisor import Supervisor
from agentenv.vmm.channel import GuestError
from agentenv.vmm.host_memory import Memory, private_mib


class NodeInDanger:
    """Its largest guest takes a long time to spill, or never comes to rest. Spilling any other would be enough."""

    def __init__(self, monkeypatch, seconds, *, fails):
        self.available_mib, self.spilled, self._seconds, self._fails = 300, [], seconds, fails
        self.sizes, self.stopped, self.ever_stopped = {"largest": 2000, "large": 900, "small": 800}, set(), set()
        self.config = SimpleNamespace(orchestrator=OrchestratorConfig())
        host = SimpleNamespace(measure=lambda: Memory(4096, self.available_mib), read_limits=lambda: None)
        self.admission = Admission(self.config.orchestrator, host)
        self.restorer = SimpleNamespace(has_pools=True, allow_pools=lambda _: None)
        self.vms = SimpleNamespace(signal=self._signal)
        self.supervisor, self.activity, records = Supervisor(), Activity(), {}
        self.records = SimpleNamespace(sandboxes=SimpleNamespace(get=records.get, all=records.values, pop=records.pop))
        for name in self.sizes:
            vm, settings = SimpleNamespace(id=name, pid=name), SimpleNamespace(team="a")
            records[name] = SimpleNamespace(id=name, vm=vm, settings=settings, is_awake=True)
            self.activity.note(name)
        for module in (pressure, brake):
            monkeypatch.setattr(module, "private_mib", self.sizes.get)
        pressure.Pressure(self)

    def _signal(self, vm, how):
        (self.stopped.add if how == signal.SIGSTOP else self.stopped.discard)(vm.id)
        self.ever_stopped |= self.stopped

    def sandbox(self, name):
        async def ask(_):
            assert name not in self.stopped
            if name == "largest":
                await trio.sleep(self._seconds)
                if self._fails:
                    raise AgentSilent("it did not answer")
            self.spilled.append(name)
            self.available_mib += self.sizes[self.records.sandboxes.pop(name).id]
            return "spilled"

        return SimpleNamespace(ask=ask)

    async def let_grow(self, name, seconds):
        """By 200 MiB a second, while it runs. Returns the least memory that was available."""
        least = self.available_mib
        for _ in range(100 * seconds):
            await trio.sleep(0.01)
            if name not in self.stopped and not self.spilled:
                self.sizes[name] += 2
                self.available_mib -= 2
            least = min(least, self.available_mib)
        return least


@pytest.mark.parametrize("silent_seconds", [0.1, 30])
async def test_a_guest_that_hangs_does_not_keep_others_from_being_spilled(
    autojump_clock, nursery, monkeypatch, silent_seconds
):
    node = NodeInDanger(monkeypatch, silent_seconds, fails=True)
    node.available_mib = 100
    nursery.start_soon(node.supervisor)
    await trio.sleep(10)
    assert (node.spilled, node.stopped) == (["large"], set())


async def test_only_guests_that_grow_stand_still_while_another_is_spilled(autojump_clock, nursery, monkeypatch):
    node = NodeInDanger(monkeypatch, 4, fails=False)
    nursery.start_soon(node.supervisor)
    assert await node.let_grow("small", 10) > 200
    assert (node.spilled, node.ever_stopped, node.stopped) == (["largest"], {"small"}, set())


async def test_a_guest_that_grows_and_never_comes_to_rest_does_not_get_the_last_memory(
    autojump_clock, nursery, monkeypatch
):
    node = NodeInDanger(monkeypatch, 30, fails=True)
    nursery.start_soon(node.supervisor)
    assert await node.let_grow("largest", 10) > 0
    assert (node.spilled, node.stopped) == (["large"], set())


@pytest.mark.parametrize("is_held", [True, False])
async def test_silence_at_a_deadline_costs_a_guest_its_memory_unless_it_was_held(
    autojump_clock, nursery, monkeypatch, is_held
):
    async def meet_silence(_):
        await node.let_grow("largest", 1)
        raise AgentSilent("it did not answer")

    node = NodeInDanger(monkeypatch, 30, fails=True)
    node.available_mib = 100 if is_held else 10_000
    for other in ("large", "small"):
        node.records.sandboxes.pop(other)
    nursery.start_soon(node.supervisor)
    host = mock.Mock(admission=node.admission, activity=node.activity)
    sandbox = actor._Actor(host, mock.Mock(id="largest"), mock.Mock(), nursery)
    sandbox._handle, sandbox._pause = meet_silence, mock.AsyncMock()
    for _ in range(actor.MISSES_MAX + 1):
        with suppress(AgentSilent):
            await sandbox._expire()
    assert (bool(node.ever_stopped), sandbox._pause.called) == (is_held, not is_held)


async def test_guests_that_an_earlier_server_held_go_on_once_the_fleet_allows_it(autojump_clock, nursery, monkeypatch):
    node = NodeInDanger(monkeypatch, 0, fails=False)
    node.available_mib, node.stopped, node.admission.guests_may_run = 4000, {"small"}, lambda: False
    nursery.start_soon(node.supervisor)
    await trio.sleep(10)
    assert node.stopped == {"small"}
    node.admission.guests_may_run = lambda: True
    await trio.sleep(2)
    assert node.stopped == set()


def test_a_process_counts_for_what_it_has_written_until_it_ends():
    program = [sys.executable, "-Sc", "held = b'x' * (64 << 20); print(flush=True); input()"]
    with subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        size_mib = private_mib(process.pid)
        process.kill()
    assert (64 <= size_mib < 96, private_mib(process.pid)) == (True, 0)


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
