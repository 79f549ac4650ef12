"""A VM's cgroup, under whichever version the host has, around processes that push against each limit."""

import os
import secrets
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from agentenv.model import Machine
from agentenv.vmm.cgroups import VMM_MEMORY_MIB, VMM_THREADS, Cgroups, limit_cpus, limit_memory, tops, version
from agentenv.vmm.host_memory import HostMemory
from tests.prepared import ROOT
from tests.running_server import eventually

TOP = Path("/sys/fs/cgroup")
MACHINE = Machine(cpus=1, memory_mib=128, disk_mib=1024)
on_version_1 = pytest.mark.skipif(version() == 2, reason="only cgroup version 1 has this trouble")
in_lab = pytest.mark.skipif("IN_LAB" not in os.environ, reason="`make test-lab` runs this, on cgroup version 2")

FILL = "import mmap; held = mmap.mmap(-1, {} << 20, mmap.MAP_PRIVATE | mmap.MAP_POPULATE); print('full'); input()"
FORK = """
import os, signal
try:
    for count in range(1, 1000):
        os.fork() or signal.pause()
except BlockingIOError:
    print(count)
"""
IN_CONTAINER = """
import subprocess
from agentenv.model import Machine
from agentenv.vmm.cgroups import Cgroups
cgroups = Cgroups("inner")
with subprocess.Popen(["sleep", "600"]) as vmm:
    cgroups.confine("vm", vmm.pid, Machine(1, 128, 1024))
    print(open(f"/proc/{vmm.pid}/cgroup").read() + open("/proc/self/cgroup").read(), end="")
    cgroups.release("vm")
cgroups.remove()
"""


@pytest.fixture
def cgroups():
    yield (cgroups := Cgroups(f"aenv-test-{secrets.token_hex(4)}"))
    cgroups.remove()
    assert not cgroups.memory_group.exists()


@contextmanager
def confined(cgroups, script, machine=MACHINE):
    command = [sys.executable, "-uSc", f"input()\n{script}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:
        try:
            cgroups.run_when_idle(child.pid)
            cgroups.confine("vm", child.pid, machine)
            child.stdin.write(b"\n")
            yield child
        finally:
            cgroups.release("vm")
    assert not cgroups.vms()


def test_memory_is_granted_up_to_the_limit_and_admission_sees_it(cgroups):
    limit_memory(cgroups.memory_group, 1 << 30)
    with confined(cgroups, FILL.format(VMM_MEMORY_MIB)) as child:
        assert child.stdout.readline() == b"full\n"
        memory = HostMemory(cgroups.memory_group).measure()
    assert memory.total_mib == 1024
    assert 0 <= 1024 - VMM_MEMORY_MIB - memory.available_mib < 32


def test_a_process_past_the_limit_of_memory_is_killed(cgroups):
    with confined(cgroups, FILL.format(3 * (MACHINE.memory_mib + VMM_MEMORY_MIB))) as child:  # Swap counts twice.
        assert (child.stdout.readline(), child.wait()) == (b"", -signal.SIGKILL)


def test_forks_stop_at_the_limit_and_a_release_ends_them_all(cgroups):
    with confined(cgroups, FORK) as child:
        assert int(child.stdout.readline()) == MACHINE.cpus + VMM_THREADS


def test_a_vm_may_have_more_cpus_than_the_quota_around_it(cgroups):
    limit_cpus(tops()["cpu"] / cgroups.memory_group.name, 1)
    with confined(cgroups, "print('confined')", Machine(4, 128, 1024)) as child:
        assert child.stdout.readline() == b"confined\n"


@on_version_1
def test_in_a_container_that_has_only_its_own_groups_mounted_vms_stay_inside_them(cgroups):
    name = cgroups.memory_group.name
    enter = [f"echo $$ > {top / name}/cgroup.procs" for top in tops().values()]
    mount = [f"mount --bind {top / name} {TOP / controller}" for controller, top in tops().items()]
    script = "; ".join([*enter, *mount, 'exec "$0" -c "$1"'])
    said = subprocess.check_output(["unshare", "--mount", "sh", "-ec", script, sys.executable, IN_CONTAINER], cwd=ROOT)
    assert said.count(f"/{name}/inner/vm\n".encode()) == len(tops())


@in_lab
def test_more_busy_threads_than_the_quota_are_throttled(cgroups):
    with confined(cgroups, "import os\nos.fork()\nwhile True: pass", Machine(0, 128, 1024)):  # The lab has two CPUs.
        eventually(lambda: "nr_throttled 0\n" not in (cgroups.memory_group / "vm/cpu.stat").read_text())


@in_lab
def test_in_a_container_its_processes_step_aside_and_vms_stay_inside_it(cgroups):
    (container := cgroups.memory_group / "container").mkdir()
    enter = f'echo $$ > {container}/cgroup.procs; exec unshare --cgroup --mount sh -ec "$0" "$@"'
    start = f'umount {TOP}; mount -t cgroup2 none {TOP}; exec "$0" -c "$1"'
    try:
        said = subprocess.check_output(["sh", "-ec", enter, start, sys.executable, IN_CONTAINER], cwd=ROOT)
        assert said == b"0::/inner/vm\n0::/init\n"
    finally:
        for group, _, _ in os.walk(container, topdown=False):
            os.rmdir(group)
