"""What only a host with KVM shows, and of that, what is not the same for every VMM."""

import subprocess
import sys

import pytest
from e2b import Sandbox

from agentenv.vmm import cpu, kvm
from tests.prepared import ROOT, kit_path
from tests.running_server import eventually
from tests.system.test_vmm_contract import PATIENCE_SECONDS, memory_of, run
from tests.vmms import EVERY_VMM, NO_POOLS, needs_firecracker, needs_kvm, server_on

pytestmark = needs_kvm
PATIENT = f"[orchestrator]\nguest_answer_secs = {PATIENCE_SECONDS}\n"


def test_the_trial_boots_the_kernel_and_gives_up_on_one_that_takes_too_long():
    assert kvm.try_kernel(kit_path()) is None
    assert "did not boot within" in kvm.try_kernel(kit_path(), seconds=0.001)


@pytest.mark.timeout(900)
def test_a_baseline_hides_the_rest_of_the_cpu_and_is_kept_by_its_snapshots():
    def flags(sandbox):
        return set(run(sandbox, "grep -m1 ^flags /proc/cpuinfo").split())

    beyond = set(cpu.host_cpu().features) - set(cpu.BASELINES["x86-64-v2"])
    with server_on("qemu", f'[machine]\ncpu_baseline = "x86-64-v2"\n{NO_POOLS}{PATIENT}') as server:
        sandbox = Sandbox.create(timeout=900)
        assert server.record(sandbox).snapshot.cpu == cpu.as_model(cpu.host_cpu(), "x86-64-v2")
        seen = flags(sandbox)
        assert (seen >= set(cpu.BASELINES["x86-64-v2"]), "avx" in beyond, seen & beyond) == (True, True, set())
        sandbox.pause()
        server.kill()
        server.config = NO_POOLS + PATIENT
        server.start()
        sandbox.connect()
        # The dynamic loader asks the CPU itself, where /proc/cpuinfo has what the kernel saw at its boot.
        assert (
            run(sandbox, "/lib64/ld-linux-x86-64.so.2 --help | grep -o 'x86-64-v. (supported'")
            == "x86-64-v2 (supported"
        )


@needs_firecracker
@pytest.mark.timeout(900)
def test_firecrackers_balloon_gives_freed_memory_back():
    size = 160 << 20
    with server_on("firecracker", NO_POOLS + PATIENT) as server:
        sandbox = Sandbox.create(timeout=900)
        run(sandbox, f"fallocate -l {size} /dev/shm/held && dd if=/dev/zero of=/dev/shm/held bs=1M count={size >> 20}")
        held = memory_of(server.vmm_of(sandbox))["Anonymous"]
        assert held > size
        run(sandbox, "rm /dev/shm/held")
        eventually(lambda: memory_of(server.vmm_of(sandbox))["Anonymous"] < held - size // 2, PATIENCE_SECONDS)
        sandbox.files.write("note", "kept")
        assert Sandbox.create(sandbox.create_snapshot().snapshot_id).files.read("note") == "kept"


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("vmm", EVERY_VMM)
def test_the_demo_runs_from_the_pools(vmm):
    with server_on(vmm, f"[pool]\nlow_watermark = 1\nhigh_watermark = 1\n{PATIENT}") as server:
        server.wait_for_pools()
        printed = subprocess.check_output([sys.executable, ROOT / "examples/best_of_eight.py"], text=True)
    assert (printed.count("PASS"), "request 2 in process" in printed) == (1, True), printed
