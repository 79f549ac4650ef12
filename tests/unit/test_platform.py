"""No test here starts a guest: the host's CPU and the outcome of the trial are made up."""

import json

import msgspec
import pytest
from msgspec.structs import replace

from agentenv.config import MachineConfig
from agentenv.errors import Conflict, Invalid
from agentenv.model import Context, Cpu, Machine, Snapshot
from agentenv.vmm import cpu, kvm
from agentenv.vmm.platform import choose_platform, examine

OLD = " ".join(("vmx fpu md_clear", *cpu.BASELINES["x86-64-v3"]))
NEW = " ".join(("vmx fpu amx_tile", *cpu.BASELINES["x86-64-v4"]))
DISK = Snapshot(
    id="s", created_at=0, kit="k", accelerator="tcg", machine=Machine(1, 512, 1024), context=Context(), disk=("d",)
)


@pytest.fixture
def host(monkeypatch, tmp_path):
    """Makes this a host with the given CPU, and returns what a server would choose on it."""
    (tmp_path / "kvm").touch()
    monkeypatch.setattr(kvm, "_DEVICE", tmp_path / "kvm")
    monkeypatch.setattr(kvm, "_PASSED", tmp_path / "passed")

    def become(flags, vendor="GenuineIntel", trial=lambda _: None, **wishes):
        for module in (cpu, kvm):
            monkeypatch.setattr(module, "cpuinfo", {"flags": flags, "vendor_id": vendor}.get)
        monkeypatch.setattr(kvm, "try_kernel", trial)
        return choose_platform(MachineConfig(**wishes), tmp_path, "kit")

    return become


def captured_on(platform):
    return replace(platform.take_on(DISK), memory=("m",), device_state="state")


def never(_):
    raise AssertionError("a guest was started")


def test_a_device_without_the_cpu_for_it_is_never_tried(host):
    assert host("fpu sse2", trial=never).accelerator == "tcg"
    for wish in ({"accelerator": "kvm"}, {"vmm": "firecracker"}):
        with pytest.raises(Invalid, match=r"neither vmx nor svm.*firmware"):
            host("fpu sse2", trial=never, **wish)
    assert host(OLD, trial=never, accelerator="tcg").accelerator == "tcg"


def test_a_failed_trial_is_repeated_and_one_that_passed_is_not(host, tmp_path):
    assert host(OLD, trial=lambda _: "it hung").accelerator == "tcg"
    (tmp_path / "kit").mkdir()
    (tmp_path / "kit/kit.json").touch()
    verdict = examine(MachineConfig(accelerator="kvm"), tmp_path)
    assert (verdict.accelerator, "it hung" in verdict.summary, "dmesg" in verdict.remedy) == (None, True, True)
    assert host(OLD).accelerator == "kvm"
    assert host(OLD, trial=never).accelerator == "kvm"


@pytest.mark.parametrize(
    ("wishes", "cause"),
    [
        ({"cpu_baseline": "x86-64-v4"}, "lacks: avx512bw"),
        ({"vmm": "firecracker", "accelerator": "tcg"}, "cannot emulate"),
        ({"vmm": "firecracker", "cpu_baseline": "x86-64-v2"}, "only with QEMU"),
    ],
)
def test_wishes_that_cannot_be_met_are_refused(host, wishes, cause):
    with pytest.raises(Invalid, match=cause):
        host(OLD, **wishes)


def test_a_host_refuses_memory_that_it_cannot_run_but_boots_the_disk(host):
    snapshot = captured_on(host(NEW, vmm="firecracker"))
    for other, cause in [
        (host(OLD), "lacks: amx_tile avx512bw"),
        (host(NEW, "AuthenticAMD"), "from GenuineIntel, and this host's is from AuthenticAMD"),
        (host(NEW, accelerator="tcg"), "made with kvm, and this host runs tcg"),
    ]:
        with pytest.raises(Conflict, match=f"{cause}.*memory=false"):
            other.take_on(snapshot)
        booted = other.take_on(replace(snapshot, memory=()))
        assert (other.is_own(booted), booted.vmm) == (True, "qemu")
    assert host(NEW).take_on(snapshot) == snapshot


def test_a_guest_that_has_seen_a_newer_cpu_cannot_go_back(host):
    moved = host(NEW).take_on(captured_on(host(OLD)))
    assert "avx512f" in host(OLD).obstacle(moved)


def test_hosts_with_one_baseline_share_snapshots_both_ways(host):
    old, new = host(OLD, cpu_baseline="x86-64-v3"), host(NEW, cpu_baseline="x86-64-v3")
    snapshot = captured_on(new)
    assert old.key == new.key != host(NEW).key
    assert old.take_on(host(NEW).take_on(snapshot)) == snapshot


def test_a_snapshot_from_before_cpus_were_recorded_still_opens(host):
    stored = json.loads(msgspec.json.encode(captured_on(host(OLD))))
    del stored["vmm"], stored["cpu"]
    snapshot = msgspec.convert(stored, Snapshot)
    assert (snapshot.vmm, snapshot.cpu, host(NEW).obstacle(snapshot)) == ("qemu", Cpu(), None)
