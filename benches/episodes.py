"""A whole workload, as a trainer runs it: groups of episodes that share their first half, on us and on each peer.

Memory counts from before a system starts, so ours includes the server and its pools. The clock starts once it is ready.
The peers have less to do: no server stands before them, gVisor has no network, and neither syncs what it forks from.
"""

import time
from functools import partial

import psutil
import trio
from e2b import Sandbox

from agentenv.tasks import gather, while_running
from agentenv.vmm.commands import run_script
from benches import gvisor, host, plain_qemu
from benches.host_memory import HELD, Peak
from benches.report import noting
from benches.targets import at_least, beside
from benches.workload import THINKING_SECONDS
from tests.running_server import running_server

GROUPS, FORKS, STEPS = 8, 8, 20
STEP = "echo step >> /dev/shm/log; wc -l < /dev/shm/log"  # So each result shows that no earlier step was lost.
RATE, MEMORY = "episodes a minute", "peak host memory, MiB"
STOCK_MIB = 180  # What each of stock QEMU's guests needs of the host.

download = gvisor.download

_THREADS = trio.CapacityLimiter(GROUPS * FORKS)


def in_thread(function, *arguments, **options):
    return trio.to_thread.run_sync(partial(function, *arguments, **options), limiter=_THREADS)


class Ours:
    async def create(self):
        return await in_thread(Sandbox.create, timeout=3600)

    async def run(self, sandbox):
        return (await in_thread(sandbox.commands.run, STEP, timeout=600)).stdout

    async def fork(self, sandbox):
        return await in_thread(sandbox.fork, count=FORKS, request_timeout=600)

    async def kill(self, sandbox):
        await in_thread(sandbox.kill)


class Gvisor:
    def __init__(self, runsc):
        self._runsc = runsc

    async def create(self):
        return await in_thread(self._runsc.create)

    async def run(self, container):
        return await in_thread(self._runsc.execute, container, STEP)

    async def fork(self, container):
        image = await in_thread(self._runsc.checkpoint, container)
        return await gather(*[partial(in_thread, self._runsc.restore, image)] * FORKS)

    async def kill(self, container):
        await in_thread(self._runsc.delete, container)


class Stock:
    def __init__(self, bench, saved):
        self._bench, self._saved = bench, saved

    async def create(self):
        return await self._bench.stock_restore(self._saved)

    async def run(self, vmm):
        return (await run_script(vmm.channel, STEP)).decode()

    async def fork(self, vmm):
        return await gather(*[partial(self._bench.stock_restore, await self._bench.stock_save(vmm))] * FORKS)

    async def kill(self, vmm):
        await self._bench.end(vmm)


async def play(system, peak):
    """Returns episodes a minute."""

    async def take_steps(sandbox, first):
        for step in range(first, first + STEPS // 2):
            await trio.sleep(THINKING_SECONDS)
            assert int(await system.run(sandbox)) == step

    async def finish(child):
        await take_steps(child, STEPS // 2 + 1)
        await system.kill(child)

    async def group():
        await take_steps(parent := await system.create(), 1)
        children = await system.fork(parent)
        await gather(partial(system.kill, parent), *(partial(finish, child) for child in children))

    began = time.perf_counter()
    await while_running(peak.watch, partial(gather, *[group] * GROUPS))
    return GROUPS * FORKS * 60 / (time.perf_counter() - began)


def on_ours(peak):
    with running_server() as server:
        server.wait_for_pools()
        return trio.run(play, Ours(), peak)


def on_gvisor(peak):
    with gvisor.open_runsc() as runsc:
        return trio.run(play, Gvisor(runsc), peak)


def on_stock(peak):
    async def with_bench(accelerator):
        async with plain_qemu.open_bench(accelerator, at_once=at_once) as bench:
            *_, saved = await plain_qemu.make_bases(bench)
            return await play(Stock(bench, saved), peak)

    at_once = GROUPS * (FORKS + 1)
    if psutil.virtual_memory().available >> 20 < at_once * STOCK_MIB:
        raise MemoryError(f"it needs {at_once * STOCK_MIB:,} MiB of available memory")
    return trio.run(with_bench, host.accelerator())


def measure(_rounds):
    results, failures, targets = {}, [], []
    for name, system in {"AgentENV": on_ours, "gVisor": on_gvisor, "stock QEMU": on_stock}.items():
        with noting(failures, name):
            results[name] = system(peak := Peak()), peak
    if "AgentENV" in results:
        (_, (our_rate, our_peak)), *peers = results.items()
        for peer, (rate, peak) in peers:
            targets.append(beside(peer, RATE, our_rate, rate, at_least))
            targets.append(beside(peer, MEMORY, our_peak.mib, peak.mib))
    labels = ["", RATE, MEMORY, *(f"of which {kind}" for kind in HELD), "mapped files and shared memory then, MiB"]
    columns = [
        [name, rate, peak.mib, *peak.kinds_mib.values(), peak.mapped_mib] for name, (rate, peak) in results.items()
    ]
    caption = f"One run of {GROUPS * FORKS} episodes of {STEPS} steps. The peak leaves out the page cache."
    return {"tables": {caption: list(zip(labels, *columns, strict=True))}, "targets": targets, "failures": failures}
