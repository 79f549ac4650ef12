"""What every VMM's driver must do, seen through a real server. In the lab, QEMU runs on KVM and Firecracker can run."""

import os
import re
import signal
import time
from pathlib import Path

import pytest
import trio
from e2b import Sandbox

from agentenv.vmm import cpu, kvm
from agentenv.vmm.jail import FIRST_UID
from agentenv.vmm.platform import DRIVERS
from tests.guest_commands import run
from tests.registry import busybox_image, derived, running_registry, tar_of
from tests.running_server import eventually
from tests.shared_repository import NO_POOLS
from tests.vmms import EVERY_VMM, server_on

PATIENCE_SECONDS = 180  # Two levels of virtual machines on a busy host.
GAP_SECONDS = 4  # A guest that missed this much time, or counted it twice, is outside the tolerance.
CLOCK_TOLERANCE_SECONDS = 2
# It keeps a word in its memory alone, and answers each line with the word before.
RECALL = 'word=first; while read -r next; do echo "$word" | tee /dev/shm/recalled; word=$next; done'


@pytest.fixture(scope="module", params=EVERY_VMM)
def vmm(request):
    return request.param


@pytest.fixture(scope="module")
def server(vmm):
    with server_on(
        vmm, f"{NO_POOLS}[orchestrator]\nguest_answer_secs = {PATIENCE_SECONDS}\nfrozen_secs = 600"
    ) as server:
        yield server


@pytest.fixture
def sandbox(server):
    yield Sandbox.create(timeout=900, request_timeout=PATIENCE_SECONDS)
    server.kill_sandboxes()


def fork(server, sandbox, count=1):
    reply = server.http.post(f"/sandboxes/{sandbox.sandbox_id}/fork", json={"count": count}, timeout=600)
    return [Sandbox.connect(each["sandbox"]["sandboxID"]) for each in reply.raise_for_status().json()]


def recall(sandbox, pid, next_word):
    sandbox.files.write("/dev/shm/recalled", "")
    sandbox.commands.send_stdin(pid, f"{next_word}\n")
    return eventually(lambda: sandbox.files.read("/dev/shm/recalled").strip() or False, PATIENCE_SECONDS)


def assert_keeps_time(sandbox):
    """Its clock is the host's, a timer fires, and not early. Returns some of its random bytes."""
    before = time.time()
    first, second, random = run(
        sandbox, "a=$EPOCHREALTIME; sleep 0.5; read -r r < /proc/sys/kernel/random/uuid; echo $a $EPOCHREALTIME $r"
    ).split()
    assert before - CLOCK_TOLERANCE_SECONDS < float(first) <= float(second) - 0.5
    assert float(second) < time.time() + CLOCK_TOLERANCE_SECONDS
    return random


def memory_of(pid, file="smaps_rollup"):
    return {
        name: int(kib) << 10 for name, kib in re.findall(r"(\w+): +(\d+) kB", Path(f"/proc/{pid}/{file}").read_text())
    }


def test_a_fork_has_its_parents_memory_and_disk_and_its_own_time_and_randomness(server, vmm, sandbox):
    snapshot = server.record(sandbox).snapshot
    has_kvm = not kvm.obstacle(None)
    assert (snapshot.vmm, snapshot.accelerator) == (vmm, "kvm" if has_kvm else "tcg")
    assert snapshot.cpu.features == (cpu.host_cpu().features if has_kvm else ())

    stream = sandbox.commands.run(RECALL, background=True, stdin=True, timeout=0)
    assert recall(sandbox, stream.pid, "second") == "first"
    sandbox.files.write("note", "before")
    (child,) = fork(server, sandbox)
    sandbox.files.write("note", "after")
    assert recall(sandbox, stream.pid, "third") == "second"
    (late_child,) = fork(server, sandbox)  # It needs what the parent wrote before each of its two captures.

    assert (recall(child, stream.pid, ""), child.files.read("note")) == ("second", "before")
    assert (recall(late_child, stream.pid, ""), late_child.files.read("note")) == ("third", "after")
    assert len({assert_keeps_time(each) for each in (sandbox, child, late_child)}) == 3
    sandbox.commands.close_stdin(stream.pid)
    assert stream.wait().stdout.split() == ["first", "second"]  # Over the one connection, through both captures.


def test_sandboxes_carry_on_after_pauses_and_a_restart_of_the_server(server, vmm, sandbox):
    async def leave_in_mid_capture(vm):
        handles = DRIVERS[vmm](vm.pid, server.home / "vms" / vm.id)
        async with trio.open_nursery() as nursery:
            await handles.attach()
            handles.channel.greet(after_cut=True)
            nursery.start_soon(handles.channel.run)
            await handles.channel.quiesce().answer()
            await handles.stop()
            handles.close("the server died")

    pid = sandbox.commands.run(RECALL, background=True, stdin=True, timeout=0).pid
    paused, stopped = fork(server, sandbox, 2)
    frozen_in = server.vmm_of(paused)
    paused.pause()
    time.sleep(GAP_SECONDS)
    paused.connect()
    assert_keeps_time(paused)
    assert (server.vmm_of(paused), recall(paused, pid, "thawed")) == (frozen_in, "first")
    paused.pause()

    running_in = [server.vmm_of(each) for each in (sandbox, stopped)]
    server.kill()
    trio.run(leave_in_mid_capture, server.record(stopped).vm)
    time.sleep(GAP_SECONDS)
    server.start()
    assert [recall(each, pid, "adopted") for each in (sandbox, stopped)] == ["first", "first"]
    assert [server.vmm_of(each) for each in (sandbox, stopped)] == running_in
    assert_keeps_time(stopped)
    paused.connect(request_timeout=PATIENCE_SECONDS)
    assert_keeps_time(paused)
    assert (server.vmm_of(paused) != frozen_in, recall(paused, pid, "")) == (True, "thawed")
    assert recall(fork(server, stopped)[0], pid, "") == "adopted"


def test_clones_share_the_memory_that_they_only_read(server, sandbox):
    size = 80 << 20
    run(sandbox, f"yes | dd of=/dev/shm/held bs=1M count={size >> 20} iflag=fullblock 2>&1")
    clones = fork(server, sandbox, 2)
    before = [memory_of(server.vmm_of(clone)) for clone in clones]
    for clone in clones:
        assert run(clone, "wc -l < /dev/shm/held") == str(size // 2)
    for clone, had in zip(clones, before, strict=True):
        has = memory_of(server.vmm_of(clone))
        assert has["Shared_Clean"] + has["Shared_Dirty"] > size * 3 // 4
        assert has["Anonymous"] - had["Anonymous"] < size * 3 // 4


def test_a_guest_has_its_network_and_its_vmm_has_its_jail(server, sandbox):
    # The gateway's resolver answers any datagram that looks like a question.
    question = r"\x12\x34\x01\x00\x00\x01\x00\x00\x00\x00\x00\x00\x07invalid\x00\x00\x01\x00\x01"
    ask = f"exec 3<> /dev/udp/169.254.0.22/53; printf '{question}' >&3; head -c 2 <&3 | od -An -tx1"
    assert run(sandbox, ask) == "12 34"
    process = Path(f"/proc/{server.vmm_of(sandbox)}")
    status = dict(line.split(":\t") for line in (process / "status").read_text().splitlines() if ":\t" in line)
    assert (int(status["Uid"].split()[0]) >= FIRST_UID, int(status["CapEff"], 16)) == (True, 0)
    assert (process / "root/kit.json").exists()
    assert os.path.samefile(process / "cwd/..", process / "cwd")
    for kind in ("net", "mnt", "ipc"):
        assert (process / "ns" / kind).readlink() != Path("/proc/thread-self/ns", kind).readlink()


def test_a_guests_own_end_is_told_from_its_vmms(server, sandbox):
    def reason(ended):
        eventually(lambda: server.record(ended).ending is not None, PATIENCE_SECONDS)
        return server.record(ended).ending.reason

    (other,) = fork(server, sandbox)
    os.kill(server.vmm_of(other), signal.SIGKILL)
    sandbox.commands.run("read; echo b > /proc/sysrq-trigger", user="root", background=True, stdin=True).send_stdin(
        "\n"
    )
    assert (reason(sandbox), reason(other)) == ("guest_shutdown", "host_fault")


def test_extra_drives_follow_a_fork_and_a_boot_from_the_disks(server, tmp_path):
    with running_registry() as registry:
        drives = []
        for name in ("one", "two"):
            image = registry.push(derived(None, tmp_path / name, [tar_of({"name": name.encode()})]), name)
            drives.append({"driveID": name, "source": {"image": image}, "readOnly": False})
        body = {"image": registry.push(busybox_image(), "busybox"), "timeout": 900, "attachedDrives": drives}
        parent = Sandbox.connect(
            server.http.post("/sandboxes-cold", json=body, timeout=900).raise_for_status().json()["sandboxID"]
        )
        parent.files.write("/mnt/two/new", "written")
        (child,) = fork(server, parent)
        server.http.post(f"/sandboxes/{parent.sandbox_id}/pause", json={"memory": False}).raise_for_status()
        for each in (child, parent.connect(request_timeout=PATIENCE_SECONDS)):
            read = [each.files.read(f"/mnt/{path}") for path in ("one/name", "two/name", "two/new")]
            assert read == ["one", "two", "written"]
    server.kill_sandboxes()
