"""How many sandboxes a node holds: what an idle one costs, and what happens when they do not all fit."""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import trio
from e2b import Sandbox

from benches import host, plain_qemu
from benches.main_job import command
from benches.targets import at_most, under
from tests.held_node import held_server, memory
from tests.running_server import running_server

SANDBOXES = 200
NODE_MIB = 4096
WAKES_PER_SECOND, WAKING_SECONDS = 2, 60
IDLE_SECONDS = 15
COMMANDS = 500
SETTLE_SECONDS = 2


def private_mib(pid):
    """All that only this process holds, but for clean page cache, with its page tables."""
    with open(f"/proc/{pid}/status") as status:
        kib = {name: int(rest.split()[0]) for name, rest in (line.split(":") for line in status) if "kB" in rest}
    return (kib["RssAnon"] + kib["VmPTE"]) / 1024


async def references(accelerator):
    async with plain_qemu.open_bench(accelerator) as bench:
        base, state, saved = await plain_qemu.make_bases(bench)
        vmms = await bench.bare_restore(base, state), await bench.stock_restore(saved)
        for vmm in vmms:
            await plain_qemu.command(vmm)
        await trio.sleep(SETTLE_SECONDS)
        return [private_mib(vmm.process.pid) for vmm in vmms]


def start_all(threads):
    def start(number):
        sandbox = Sandbox.create(timeout=3600)
        sandbox.commands.run(f"echo {number} | tee number > /dev/shm/number", timeout=300)
        return sandbox

    return list(threads.map(start, range(SANDBOXES)))


def holds(sandbox, number):
    return sandbox.commands.run("cat number /dev/shm/number", timeout=300).stdout.split() == [str(number)] * 2


def one_clone(server):
    with Sandbox.create(timeout=3600) as sandbox:
        command(sandbox)
        time.sleep(SETTLE_SECONDS)
        sizes = [private_mib(server.vmm_of(sandbox))]
        for _ in range(2):
            for _ in range(COMMANDS):
                command(sandbox)
            sizes.append(private_mib(server.vmm_of(sandbox)))
        return sizes


def all_running(server, threads):
    before = psutil.virtual_memory().available
    sandboxes = start_all(threads)
    answering = sum(threads.map(holds, sandboxes, range(SANDBOXES)))
    assert not memory(server)["sunk"], "this host is too small to hold them all without parking"
    server.wait_for_pools()
    time.sleep(15)  # Until the last has been sampled for its metrics.
    process = psutil.Process(server.process.pid)
    process.cpu_percent()
    time.sleep(IDLE_SECONDS)
    idle_percent, taken_mib = process.cpu_percent(), (before - psutil.virtual_memory().available) >> 20
    server.kill_sandboxes()
    return answering, idle_percent, taken_mib


def overcommitted(server, threads):
    sandboxes, chance = start_all(threads), random.Random(1)

    def wake(number, due):
        return holds(sandboxes[number], number), time.monotonic() - due

    began, wakes = time.monotonic(), []
    for turn in range(WAKES_PER_SECOND * WAKING_SECONDS):
        due = began + turn / WAKES_PER_SECOND
        time.sleep(max(0, due - time.monotonic()))
        wakes.append(threads.submit(wake, chance.randrange(SANDBOXES), due))
    right, seconds = zip(*(each.result() for each in wakes), strict=True)
    wrong = right.count(False) + list(threads.map(holds, sandboxes, range(SANDBOXES))).count(False)
    state, case = memory(server), f"{SANDBOXES} in {NODE_MIB} MiB"
    return wrong, {
        f"{case}: request until result, median, ms": statistics.median(seconds) * 1000,
        f"{case}: request until result, p95, ms": statistics.quantiles(seconds, n=20)[-1] * 1000,
        f"{case}: parked at the end": state["parked"],
        f"{case}: times that a busy one was spilled": state["sunk"].get("spilled", 0),
    }


def measure(_rounds):
    with ThreadPoolExecutor(4) as threads:
        with running_server() as server:
            sizes = one_clone(server)
            answering, idle_percent, taken_mib = all_running(server, threads)
        with held_server(NODE_MIB) as server:
            wrong, figures = overcommitted(server, threads)
    bare, stock = trio.run(references, host.accelerator())
    targets = [
        at_most("an idle clone's private memory, MiB", sizes[0], 1.2 * bare, "1.2 x bare"),
        at_most("an idle clone's private memory, MiB", sizes[0], 0.4 * stock, "0.4 x stock"),
        at_most(f"of {SANDBOXES} running, those that do not answer", SANDBOXES - answering, 0, "none"),
        under(f"{SANDBOXES} idle: the server's CPU, % of a core", idle_percent, 2, "2%"),
        at_most(f"{SANDBOXES} in {NODE_MIB} MiB for {WAKING_SECONDS} s: wrong or lost", wrong, 0, "none"),
    ]
    figures |= {f"private memory after {COMMANDS * each} more commands, MiB": sizes[each] for each in (1, 2)}
    figures[f"{SANDBOXES} running: the host's memory for each, MiB"] = taken_mib / SANDBOXES
    return {"targets": targets, "figures": figures}
