"""A whole workload, as a trainer runs it: groups of episodes that share their first half, on us and on each peer."""

import time
from functools import partial

import psutil
import trio
from e2b import Sandbox

from agentenv.tasks import gather, while_running
from agentenv.vmm.commands import run_script
from benches import gvisor, plain_qemu
from tests.running_server import running_server

GROUPS, FORKS, STEPS = 8, 8, 20
THINKING_SECONDS = 1
STEP = "echo step >> /dev/shm/log; wc -l < /dev/shm/log"  # So each result shows that no earlier step was lost.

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


async def play(system):
    """Episodes a minute, and by how much the host's available memory fell, in MiB."""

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

    async def watch(task_status):
        task_status.started()
        while True:
            available.append(psutil.virtual_memory().available)
            await trio.sleep(0.1)

    available, began = [psutil.virtual_memory().available], time.perf_counter()
    await while_running(watch, partial(gather, *[group] * GROUPS))
    return GROUPS * FORKS * 60 / (time.perf_counter() - began), (available[0] - min(available)) >> 20


async def play_on_stock(accelerator):
    async with plain_qemu.open_bench(accelerator, at_once=GROUPS * (FORKS + 1)) as bench:
        *_, saved = await plain_qemu.make_bases(bench)
        return await play(Stock(bench, saved))


def measure(rounds):
    with running_server() as server:
        with Sandbox.create() as first:
            accelerator = server.record(first).snapshot.accelerator
        server.wait_for_pools()
        results = {"AgentENV": trio.run(play, Ours())}
    with gvisor.open_runsc() as runsc:
        results["gVisor"] = trio.run(play, Gvisor(runsc))
    results["stock QEMU"] = trio.run(play_on_stock, accelerator)
    figures = {f"{name}: episodes a minute": rate for name, (rate, _) in results.items()}
    figures |= {f"{name}: peak host memory, MiB": mib for name, (_, mib) in results.items()}
    return {"accelerator": accelerator, "figures": figures}
