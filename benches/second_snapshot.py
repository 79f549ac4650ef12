"""A second snapshot of a large guest of which little has changed, beside stock QEMU's."""

import statistics

import trio

from agentenv import files
from agentenv.model import Machine
from agentenv.vmm.commands import run_script
from benches import host, plain_qemu
from benches.main_job import NOTHING_READY
from benches.snapshots import LARGE_MIB, build, started
from benches.targets import at_most, beside
from benches.timing import Samples
from tests.running_server import running_server

# Pages that all differ, and a hundredth of them changed, in runs that are evenly spread.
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
    for start in range(0, len(big), 100 * {pages} * 4096):
        for at in range(start, start + {pages} * 4096, 4096):
            big[at : at + 8] = mark'"""
SECOND = "second snapshot of 1 GiB, 1% changed, until durable"
IN_RUNS = "the same with the changes in ten runs"
CHANGES = {SECOND: CHANGE.format(pages=1), IN_RUNS: CHANGE.format(pages=263)}


def ours(server, samples, rounds):
    """Returns the median size of each case's layer, in MiB."""
    sizes = {case: [] for case in CHANGES}
    with started(LARGE_MIB, FILL) as sandbox:
        sandbox.create_snapshot(request_timeout=600)
        for case, change in list(CHANGES.items()) * rounds:
            sandbox.commands.run(change, timeout=900)
            with samples.timing(case):
                sandbox.create_snapshot(request_timeout=600)
            layer = server.home / "layers" / server.record(sandbox).snapshot.memory[-1]
            sizes[case].append(layer.stat().st_blocks / 2048)
    return {case: statistics.median(each) for case, each in sizes.items()}


async def stock(samples, rounds, accelerator):
    async with plain_qemu.open_bench(accelerator, Machine(1, LARGE_MIB, 8192), 1) as bench:
        vmm = await bench.boot()
        await run_script(vmm.channel, FILL)
        for _ in range(rounds):
            await run_script(vmm.channel, CHANGES[SECOND])
            with samples.timing(f"stock: {SECOND}"):
                target = await bench.stock_save(vmm)
                await vmm.run()
                files.sync(target)
            target.unlink()


def measure(rounds):
    samples = Samples()
    with running_server(NOTHING_READY) as server:
        build(LARGE_MIB)
        layers_mib = ours(server, samples, rounds)
    trio.run(stock, samples, rounds, host.accelerator())
    times = samples.summary()
    ours_ms, stock_ms = (times[case]["median"] for case in (SECOND, f"stock: {SECOND}"))
    targets = [
        at_most(f"{SECOND}, ms", ours_ms, stock_ms / 4, "0.25 x stock"),
        at_most(
            "a second snapshot's layer, MiB", layers_mib[SECOND], 2 * 1024 / 100, "twice the 1%: the command writes too"
        ),
        beside("stock QEMU", f"{SECOND}, ms", ours_ms, stock_ms),
    ]
    return {"times": times, "figures": {f"{IN_RUNS}: its layer, MiB": layers_mib[IN_RUNS]}, "targets": targets}
