"""The ten rules that keep state whole, as docs/architecture.md numbers them."""

import ctypes
import os
import resource
import signal
import time
from pathlib import Path

import pytest
import trio
from e2b import Sandbox, SandboxException

from agentenv import linux
from agentenv.files import opened
from agentenv.storage import memory
from agentenv.vmm.qemu import Qemu
from tests.guest_commands import DROP_CACHES, run
from tests.running_server import eventually, running_server


@pytest.fixture(scope="module")
def server():
    """It keeps no paused VM frozen, so every resume is a real restore."""
    with running_server("orchestrator.frozen_secs = 0") as server:
        yield server


def start_python(sandbox, program, user="user"):
    """Start a program and wait until it has printed something."""
    sandbox.files.write("/tmp/program.py", program)
    handle = sandbox.commands.run("exec python3 -u /tmp/program.py", background=True, timeout=0, stdin=True, user=user)
    next(iter(handle))
    handle.disconnect()
    return handle.pid


def verdict(sandbox, pid):
    """Tell a program to check itself and end."""
    sandbox.commands.send_stdin(pid, "\n")
    return sandbox.commands.connect(pid, timeout=180).wait().stdout.strip()


def pause_to_disk(server, sandbox):
    sandbox.pause()
    eventually(lambda: not server.record(sandbox).vm)


def test_1_a_fork_under_a_flood_of_output_leaves_every_stream_exact(sandbox):
    lines = 3_000_000
    expected = "".join(f"{number}\n" for number in range(1, lines + 1))
    flood = sandbox.commands.run(f"seq {lines}", background=True, timeout=0)
    children, received = [], 0
    for stdout, _, _ in flood:
        received += len(stdout)
        if received > len(children) * len(expected) / 4:
            children += sandbox.fork()
    assert flood.wait().stdout == expected
    assert len(children) == 4
    for child in children:
        rest = child.commands.connect(flood.pid).wait().stdout
        assert expected.endswith(rest)
        assert run(child, "echo whole") == "whole"
        child.kill()


HOLD_THE_AGENT = """
import ctypes, time
print("holding")
time.sleep(1)
for request in (0x4206, 0x4207):  # PTRACE_SEIZE and PTRACE_INTERRUPT. It runs again when this ends.
    assert ctypes.CDLL(None).ptrace(request, 1, 0, 0) == 0
time.sleep({seconds})
"""


@pytest.mark.config("orchestrator.guest_answer_secs = 4")
def test_1_the_wait_for_a_silent_agent_is_bounded(own_server):
    returning, silent = Sandbox.create(), Sandbox.create()
    run(silent, "echo kept > note; sync")
    start_python(silent, HOLD_THE_AGENT.format(seconds=600), "root")
    start_python(returning, HOLD_THE_AGENT.format(seconds=10), "root")
    time.sleep(3)
    silent.set_timeout(0)
    refusal = own_server.http.post(f"/sandboxes/{returning.sandbox_id}/pause")
    assert (refusal.status_code, "did not answer within 4 s" in refusal.text) == (503, True)
    assert abs(float(run(returning, "echo $EPOCHREALTIME")) - time.time()) < 2

    # Silence does not outlast the deadline, and its user is told what was lost.
    eventually(lambda: own_server.record(silent).state == "paused", 120)
    connect = f"/v2/sandboxes/{silent.sandbox_id}/connect"
    assert "only its disk was kept" in own_server.http.post(connect, json={}).json()["message"]
    assert own_server.http.post(connect, json={"memory": False}).status_code == 201
    assert run(silent, "cat note") == "kept"


@pytest.mark.parametrize("capture", ["pause", "fork", "create_snapshot"])
def test_1_a_capture_that_cannot_be_written_leaves_the_sandbox_running(server, sandbox, capture):
    run(sandbox, "head -c 20M /dev/urandom | tee /dev/shm/data > data; sync")
    server.wait_for_pools()  # A VMM that was started meanwhile would inherit the limit, and its disk would fail.
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (8 << 20, resource.RLIM_INFINITY))
    try:
        with pytest.raises(SandboxException, match="507"):
            getattr(sandbox, capture)()
    finally:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    run(sandbox, "cmp data /dev/shm/data")
    pause_to_disk(server, sandbox)
    run(sandbox.connect(), f"{DROP_CACHES}; cmp data /dev/shm/data")


WRITE_DISK_FOR_EVER = """
import mmap, os, select
fd = os.open("blocks", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
block, written = mmap.mmap(-1, 4096), 0
while not select.select([0], [], [], 0)[0]:
    block[:8] = written.to_bytes(8)
    os.pwrite(fd, block, written % 500 * 4096)
    written += 1
    if written == 10:
        print("writing")
found = []
for place in range(min(written, 500)):
    os.preadv(fd, [block], place * 4096)
    found.append(int.from_bytes(block[:8]))
print(sorted(found) == list(range(written - len(found), written)))
"""


def test_2_the_sealed_disk_is_exactly_as_new_as_the_memory(sandbox):
    pid = start_python(sandbox, WRITE_DISK_FOR_EVER)
    for _ in range(4):
        (child,) = sandbox.fork()
        assert verdict(child, pid) == "True"
        child.kill()
    assert verdict(sandbox, pid) == "True"


WRITE_MEMORY_FOR_EVER = """
import array, select
counters, rounds = array.array("q", bytes(24 << 20)), 0
pages = range(0, len(counters), 512)
while not select.select([0], [], [], 0)[0]:
    for page in pages:
        counters[page] += 1
    rounds += 1
    if rounds == 2:
        print("counting")
print({counters[page] for page in pages} == {rounds})
"""


def test_3_memory_is_saved_as_it_was_at_one_instant(sandbox):
    pid = start_python(sandbox, WRITE_MEMORY_FOR_EVER)
    for _ in range(4):
        (child,) = sandbox.fork()
        assert verdict(child, pid) == "True"
        child.kill()


def test_4_a_parent_keeps_its_disk_and_a_spare_never_runs(server, sandbox):
    sandbox.fork()[0].kill()
    run(sandbox, "dd if=/dev/urandom of=after bs=4k count=1 oflag=direct conv=fsync")
    server.wait_for_pools()
    vmms = [command for command in server.processes().values() if "-name" in command]
    assert len(vmms) > 2
    assert all("-S" in command for command in vmms)


HOLD_PAGES = """
import hashlib, os, sys
data = bytearray(os.urandom(1 << 20)) * {mebibytes}
print("holding")
for line in sys.stdin:
    if line == "\\n":
        break
    start, count = map(int, line.split())
    for offset in range(start << 20, start + count << 20, 1 << 20):
        data[offset : offset + (1 << 20)] = bytes(1 << 20) if count == 1 else os.urandom(4096) * 256
    expected = hashlib.md5(data).digest()
    open("done" + str(start), "w").close()
print(hashlib.md5(data).digest() == expected)
"""


def change_pages(sandbox, pid, start, count):
    sandbox.commands.send_stdin(pid, f"{start} {count}\n")
    eventually(lambda: sandbox.files.exists(f"done{start}"), 120)


def test_5_small_deltas_are_written_in_with_their_zero_pages_and_large_ones_are_shared(server, sandbox):
    def mapped_layers(each):
        return len(server.record(each).vm.mapped)

    pid = start_python(sandbox, HOLD_PAGES.format(mebibytes=300))
    pause_to_disk(server, sandbox)
    sandbox.connect()
    (flat,) = server.record(sandbox).snapshot.memory
    assert memory.is_flat(server.home / "layers" / flat)

    change_pages(sandbox, pid, 7, 1)  # To zeros, where the base has none.
    (small,) = sandbox.fork()
    assert (len(server.record(small).snapshot.memory), mapped_layers(small)) == (2, 1)
    assert verdict(small, pid) == "True"

    change_pages(sandbox, pid, 100, 66)  # Too much to copy into each child, and too little to repeat the base for.
    large = sandbox.fork(count=2)
    assert [mapped_layers(each) for each in large] == [3, 3]
    (grandchild,) = large[0].fork()
    assert [verdict(each, pid) for each in (large[1], grandchild)] == ["True", "True"]
    for each in (small, *large, grandchild):
        each.kill()


SAMPLE_FOR_EVER = """
import os, select, time
print("sampling")
first_as_clone = None
while not select.select([0], [], [], 0)[0]:
    os.urandom(8)
    if os.uname().nodename != "{parent}" and not first_as_clone:
        first_as_clone = os.urandom(8).hex(), time.time()
        open("sampled", "w").close()
print(*first_as_clone)
"""


def test_6_the_first_thing_a_clone_sees_is_fresh_randomness_and_the_right_time(server, sandbox):
    pid = start_python(sandbox, SAMPLE_FOR_EVER.format(parent=sandbox.sandbox_id))
    snapshot = sandbox.create_snapshot().snapshot_id
    sandbox.commands.kill(pid)
    drawn = set()
    for _ in ("cold", "from the pool", "from the pool"):
        time.sleep(2)
        before = time.time()
        clone = Sandbox.create(snapshot)
        eventually(lambda: clone.files.exists("sampled"))  # noqa: B023
        random_bytes, clock = verdict(clone, pid).split()
        assert before - 1 < float(clock) < time.time()
        drawn.add(random_bytes)
        clone.kill()
        server.wait_for_pools()
    assert len(drawn) == 3
    Sandbox.delete_snapshot(snapshot)


def test_6_a_frozen_sandbox_wakes_with_the_right_time(own_server):
    sandbox = Sandbox.create()
    sandbox.pause()
    time.sleep(3)
    sandbox.connect()
    before = time.time()
    assert before - 1 < float(run(sandbox, "echo $EPOCHREALTIME")) < time.time() + 1


def test_7_a_warm_clone_equals_a_cold_one(server, sandbox):
    run(sandbox, "echo 'echo ran >> ~/profile-runs' >> ~/.profile")
    # It would note the host name of the template's own sandbox, had it run in the pool.
    ticker = (
        "exec 3<> <(:); while :; do read -t 0.05 -u 3; read name < /proc/sys/kernel/hostname; echo $name >> ticks; done"
    )
    sandbox.commands.run(ticker, background=True, timeout=0).disconnect()
    eventually(lambda: sandbox.files.exists("ticks"))
    sandbox.create_snapshot(name="warmed")
    look = f"cat profile-runs; grep -c {sandbox.sandbox_id} ticks; ls -A ~ /tmp /dev/shm"
    cold = Sandbox.create("warmed")
    server.wait_for_pools()
    pooled = set(server.processes())
    warm = Sandbox.create("warmed")
    assert server.vmm_of(warm) in pooled
    assert run(warm, look) == run(cold, look)
    assert int(run(warm, "echo $$")) <= int(run(cold, "echo $$")) + 3  # The kernel's own threads may take a few.
    assert [each.pid for each in warm.commands.list()] == [each.pid for each in cold.commands.list()]

    run(sandbox, "touch newer")
    sandbox.create_snapshot(name="warmed")
    renamed = Sandbox.create("warmed")
    assert renamed.files.exists("newer")
    for each in (cold, warm, renamed):
        each.kill()
    Sandbox.delete_snapshot("warmed")


def unwritten_pages(path):
    everything, counts = (ctypes.c_uint64 * 2)(), (ctypes.c_uint64 * 5)()
    with opened(path) as fd:
        linux.checked(linux.libc.syscall(451, fd, everything, counts, 0), "cachestat, which needs Linux 6.5")
    return counts[1] + counts[2]


def test_8_the_pause_of_a_fork_whose_parent_is_gone_syncs_all_its_ancestors(server):
    parent = Sandbox.create()
    run(parent, "echo parent | tee /dev/shm/note > note; sync")
    (child,) = parent.fork()
    inherited = server.record(child).snapshot
    assert unwritten_pages(server.home / "layers" / inherited.memory[-1]) > 0  # A fork waits for no disk.
    parent.kill()
    child.pause()
    layers = server.record(child).snapshot.layers
    assert {*inherited.disk, *inherited.memory} < set(layers)
    assert [unwritten_pages(server.home / "layers" / layer) for layer in layers] == [0] * len(layers)
    assert unwritten_pages(server.home / "records.db-wal") == 0
    server.kill()
    server.start()
    assert run(child.connect(), f"{DROP_CACHES}; cat note /dev/shm/note") == "parent\nparent"
    child.kill()


@pytest.mark.parametrize("server_is", ["up", "down"])
def test_9_a_running_sandbox_whose_vmm_died_is_lost_and_never_rewound(server, sandbox, server_is):
    pause_to_disk(server, sandbox)
    run(sandbox.connect(), "touch since-the-pause")
    vmm = server.vmm_of(sandbox)
    if server_is == "down":
        server.kill()
    os.kill(vmm, signal.SIGKILL)
    if server_is == "down":
        server.start()
    eventually(lambda: not sandbox.is_running())
    reply = server.http.post(f"/v2/sandboxes/{sandbox.sandbox_id}/connect", json={})
    assert reply.status_code == 404
    assert "host_fault" in reply.json()["message"]


def test_9_adoption_continues_and_thaws_a_guest_that_was_left_in_mid_capture(server, sandbox):
    async def leave_stopped(vm):
        vmm = Qemu(vm.pid, server.home / "vms" / vm.id)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(vmm.channel.run)
            await vmm.attach()
            vmm.channel.greet(after_cut=True)
            await vmm.channel.quiesce().answer()
            await vmm.stop()
            vmm.close("done")

    waiter = sandbox.commands.run("read; echo thawed", background=True, stdin=True, timeout=0)
    waiter.disconnect()
    server.kill()
    trio.run(leave_stopped, server.record(sandbox).vm)
    time.sleep(2)
    server.start()
    assert verdict(sandbox, waiter.pid) == "thawed"
    before = time.time()
    assert before - 1 < float(run(sandbox, "echo $EPOCHREALTIME")) < time.time() + 1


def test_10_a_layer_goes_only_when_nothing_names_it(server, sandbox):
    run(sandbox, "echo kept | tee /dev/shm/note > note; sync")
    snapshot = sandbox.create_snapshot().snapshot_id
    copy = Sandbox.create(snapshot)
    sandbox.kill()
    pause_to_disk(server, copy)
    orphan = server.home / "layers/orphan"
    orphan.touch()
    Sandbox.delete_snapshot(snapshot)
    eventually(lambda: not orphan.exists())
    assert run(copy.connect(), f"{DROP_CACHES}; cat note /dev/shm/note") == "kept\nkept"
    copy.kill()


def test_10_nothing_is_swept_when_the_database_is_missing(server, sandbox):
    pause_to_disk(server, sandbox)
    server.kill()
    layers = sorted((server.home / "layers").iterdir())
    moved = [(file, file.rename(f"{file}.away")) for file in server.home.glob("records.db*")]
    with pytest.raises(RuntimeError, match=r"records\.db is missing or empty"):
        server.start()
    assert sorted((server.home / "layers").iterdir()) == layers
    for file, away in moved:
        Path(away).rename(file)
    server.start()
    assert run(sandbox.connect(), "echo back") == "back"
