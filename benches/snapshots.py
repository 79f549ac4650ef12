"""The original AgentENV's snapshot cases under their own names, and a second snapshot of a large guest."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import trio
from e2b import Sandbox, Template

from agentenv import files
from agentenv.model import Machine
from agentenv.vmm.commands import run_script
from benches import plain_qemu
from benches.main_job import NOTHING_READY
from benches.repository import stop_ms
from benches.timing import Samples, at_most
from tests.building import on_base
from tests.prepared import ROOT
from tests.running_server import running_server

AT_ONCE = 50
LARGE_ROUNDS_MAX = 3
LARGE_MIB = 1536
# The template's memory, and what its guest does first.
CREATIONS = {
    "snapshot_creation": (128, "true"),
    "snapshot_creation_1gdisk": (128, "dd if=/dev/zero of=big bs=1M count=1024 oflag=direct conv=fsync status=none"),
    "snapshot_creation_1gmem": (
        LARGE_MIB,
        "sudo mount -o remount,size=1100m /dev/shm; head -c 1G /dev/zero > /dev/shm/big",
    ),
}
# Pages that all differ, and a hundredth of them changed, far apart.
FILL = """sudo mount -o remount,size=1100m /dev/shm; python3 -c '
import os
with open("/dev/shm/big", "wb") as file:
    block = os.urandom(1 << 20)
    for _ in range(1024):
        file.write(block)'"""
CHANGE = """python3 -c '
import mmap, os
with open("/dev/shm/big", "r+b") as file, mmap.mmap(file.fileno(), 0) as big:
    mark = os.urandom(8)
    for at in range(0, len(big), 100 * 4096):
        big[at : at + 8] = mark'"""
SECOND = "second snapshot of 1 GiB, 1% changed, until durable"


def started(mib, script):
    sandbox = Sandbox.create(f"bench-{mib}", timeout=3600)
    sandbox.commands.run(script, timeout=900)
    return sandbox


def creations(server, samples, rounds):
    for case, (mib, script) in CREATIONS.items():
        for _ in range(rounds if script == "true" else min(rounds, LARGE_ROUNDS_MAX)):
            with started(mib, script) as sandbox, samples.timing(f"{case}: until durable"):
                sandbox.pause()
        for _ in range(min(rounds, LARGE_ROUNDS_MAX)):
            with started(mib, script) as sandbox:
                samples[f"{case}: the guest's stop"].append(stop_ms(server, sandbox))


def resume(sandbox):
    """Until its agent has answered."""
    began = time.perf_counter()
    assert sandbox.connect(request_timeout=600).files.exists("/", request_timeout=600)
    return (time.perf_counter() - began) * 1000


def resumes(server, samples, rounds):
    def timed(case, count):
        for _ in range(count):
            sandbox.pause()
            time.sleep(0.15)
            samples[case].append(resume(sandbox))

    with started(128, "true") as sandbox:
        timed("snapshot_resume_cold", rounds)
        with started(128, "true"):
            timed("snapshot_resume", rounds)
        crowd = [each for _ in range(AT_ONCE // 10) for each in sandbox.fork(count=10, timeout=3600)]
    with ThreadPoolExecutor(AT_ONCE) as threads:
        list(threads.map(lambda each: each.pause(request_timeout=600), crowd))
        samples["concurrent_resume"] = list(threads.map(resume, crowd))
    server.kill_sandboxes()


def second_snapshots(server, samples, rounds):
    sizes = []
    with started(LARGE_MIB, FILL) as sandbox:
        sandbox.create_snapshot(request_timeout=600)
        for _ in range(rounds):
            sandbox.commands.run(CHANGE, timeout=900)
            with samples.timing(SECOND):
                sandbox.create_snapshot(request_timeout=600)
            snapshot = server.record(sandbox).snapshot
            sizes.append((server.home / "layers" / snapshot.memory[-1]).stat().st_blocks / 2048)
    return snapshot.accelerator, statistics.median(sizes)


async def stock_second_snapshots(samples, rounds, accelerator):
    async with plain_qemu.open_bench(accelerator, Machine(1, LARGE_MIB, 8192), 1) as bench:
        vmm = await bench.boot()
        await run_script(vmm.channel, FILL)
        for _ in range(rounds):
            await run_script(vmm.channel, CHANGE)
            with samples.timing(f"stock: {SECOND}"):
                target = await bench.stock_save(vmm)
                await vmm.run()
                files.sync(target)
            target.unlink()


def measure(rounds):
    samples, large_rounds = Samples(), min(rounds, LARGE_ROUNDS_MAX)
    with running_server(NOTHING_READY) as server:
        for mib in (128, LARGE_MIB):
            Template.build(on_base(ROOT), f"bench-{mib}", cpu_count=1, memory_mb=mib)
        resumes(server, samples, rounds)
        creations(server, samples, rounds)
        accelerator, layer_mib = second_snapshots(server, samples, large_rounds)
    trio.run(partial(stock_second_snapshots, samples, large_rounds, accelerator))
    times = samples.summary()
    targets = [
        at_most(f"{SECOND}, ms", times[SECOND]["median"], times[f"stock: {SECOND}"]["median"] / 4, "0.25 x stock"),
        at_most("its layer, MiB", layer_mib, 2 * 1024 / 100, "twice the 1%, since the command writes too"),
    ]
    figures = {"concurrent_resume: mean, ms": statistics.mean(samples["concurrent_resume"])}
    return {"accelerator": accelerator, "times": times, "targets": targets, "figures": figures}
