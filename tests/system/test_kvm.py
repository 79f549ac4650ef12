"""What only a host with KVM shows, and of that, what is not the same for every VMM."""

import runpy
from functools import partialmethod

import pytest
from e2b import Sandbox, connection_config
from e2b.sandbox_sync.commands.command import Commands

from agentenv.vmm import cpu, kvm
from agentenv.vmm.commands import run_script
from tests.bare_vm import bare_vm
from tests.prepared import ROOT, kit_path
from tests.running_server import eventually
from tests.system.test_vmm_contract import PATIENCE_SECONDS, fork, memory_of, run
from tests.vmms import needs_firecracker, needs_kvm, server_on

SECONDS_MAX = 1800
pytestmark = [needs_kvm, pytest.mark.timeout(SECONDS_MAX)]


@pytest.fixture(scope="module")
def firecracker():
    config = f"[pool]\nlow_watermark = 1\nhigh_watermark = 1\n[orchestrator]\nguest_answer_secs = {PATIENCE_SECONDS}"
    with server_on("firecracker", config) as server:
        yield server


def test_the_trial_boots_the_kernel_and_gives_up_on_one_that_takes_too_long():
    assert kvm.try_kernel(kit_path(), seconds=PATIENCE_SECONDS) is None
    assert "did not boot within" in kvm.try_kernel(kit_path(), seconds=0.001)


async def test_a_baseline_hides_the_rest_of_the_cpu():
    baseline = set(cpu.BASELINES["x86-64-v3"])
    beyond = set(cpu.host_cpu().features) - baseline - {"sse", "sse2"}  # Every x86-64 has those two.
    async with bare_vm(accelerator="kvm", cpu="x86-64-v3", seconds=SECONDS_MAX) as vm:
        seen = set((await run_script(vm.channel, "grep -m1 ^flags /proc/cpuinfo")).decode().split())
    assert (baseline - seen, bool(beyond), seen & beyond) == (set(), True, set())


@needs_firecracker
def test_the_demo_runs_on_firecracker(firecracker, monkeypatch, capsys):
    # The client's own limits are for hardware.
    sdk_fork = Sandbox.fork
    monkeypatch.setattr(connection_config, "REQUEST_TIMEOUT", SECONDS_MAX)
    monkeypatch.setattr(Commands, "run", partialmethod(Commands.run, timeout=SECONDS_MAX))
    monkeypatch.setattr(Sandbox, "default_sandbox_timeout", SECONDS_MAX)
    monkeypatch.setattr(Sandbox, "fork", lambda self, count, timeout: sdk_fork(self, count=count, timeout=SECONDS_MAX))
    runpy.run_path(ROOT / "examples/best_of_eight.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert (printed.count("PASS"), "request 2 in process" in printed) == (1, True), printed


@needs_firecracker
def test_firecrackers_balloon_gives_freed_memory_back(firecracker):
    size = 128 << 20
    sandbox = Sandbox.create(timeout=SECONDS_MAX, request_timeout=PATIENCE_SECONDS)
    run(sandbox, f"dd if=/dev/zero of=/dev/shm/held bs=1M count={size >> 20}")
    pid = firecracker.vmm_of(sandbox)
    held = memory_of(pid)["Anonymous"]
    assert held > size
    run(sandbox, "rm /dev/shm/held")
    eventually(lambda: memory_of(pid)["Anonymous"] < held - size // 2, PATIENCE_SECONDS)
    sandbox.files.write("note", "kept")
    assert fork(firecracker, sandbox)[0].files.read("note") == "kept"
