"""Two references on the kit, machine and agent of the base template, with a plain file for a disk and no server.

*Stock* is QEMU's own save and restore: `migrate` to a file. *Bare* is the floor of our method: copy the written
pages, and map memory privately from a file. It neither freezes the guest nor mends its clock or its randomness.
"""

import os
import tempfile
from contextlib import ExitStack, asynccontextmanager, closing
from functools import partial
from pathlib import Path

import numpy as np
import trio

from agentenv import files
from agentenv.actors import stock
from agentenv.guest import wire
from agentenv.model import Machine, new_id
from agentenv.net.slot import create_slot
from agentenv.storage import memory
from agentenv.tasks import gather, in_thread
from agentenv.vmm import debian, qemu
from agentenv.vmm.commands import run_script
from agentenv.vmm.console import open_console
from agentenv.vmm.driver import Hardware, MemoryFile
from agentenv.vmm.jail import Jail
from benches.workload import COMMAND, FORKS, HELD_MIB, HOLD_MEMORY, RESULT, TOUCH_MEMORY
from tests.bare_vm import IDENTITY
from tests.prepared import CACHE, base_disk, kit_path

MACHINE = Machine(cpus=1, memory_mib=512, disk_mib=8192)


class Bench:
    def __init__(self, directory, handles, nursery, accelerator, machine, at_once):
        self.directory, self._nursery, self._accelerator, self._machine = directory, nursery, accelerator, machine
        self._jail = handles.enter_context(closing(Jail(kit_path())))
        self._slots = [handles.enter_context(closing(create_slot())) for _ in range(at_once)]
        self._console = open_console()
        handles.callback(os.close, self._console)
        self._running = {}
        # All share one copy: the commands write nothing to disk.
        debian.run("cp", "--sparse=always", base_disk(MACHINE.disk_mib), directory / "disk")
        (directory / "disk").chmod(0o666)
        self._disk = handles.enter_context(files.opened(directory / "disk"))
        os.sync()

    async def spawn(self, base=None, *, boot=False):
        slot = self._slots.pop()
        sockets = self.directory / new_id()
        with files.opened(base or os.devnull) as fd:
            mapped = MemoryFile(fd, memory.FLAT_OFFSET) if base else None
            hardware = Hardware(self._machine, self._accelerator, mapped, [self._disk], slot.net_fd, slot.tap_fd)
            pid = await in_thread(
                partial(qemu.Qemu.spawn, self._jail, "bench", sockets, hardware, self._console, boot=boot)
            )
        vmm = qemu.Qemu(pid, sockets)
        self._running[vmm] = slot
        self._nursery.start_soon(vmm.channel.run)
        await vmm.attach()
        return vmm

    async def boot(self):
        booted = await self.spawn(boot=True)
        await booted.run()
        await booted.channel.wait_for_boot()
        booted.channel.greet()
        await booted.channel.wake(IDENTITY).answer()
        return booted

    async def end(self, *vmms):
        for vmm in vmms or list(self._running):
            vmm.process.kill()
            await vmm.process.wait()
            vmm.close("done")
            self._slots.append(self._running.pop(vmm))

    async def bare_restore(self, base, state):
        vmm = await self.spawn(base)
        await vmm.load_and_run(state)
        return vmm

    async def bare_flatten(self, vmm, parent):
        await vmm.stop()
        ram, base = ram_of(vmm), self.directory / new_id()
        state, flat = await vmm.save(), memory.start_flat(ram, memory.written_pages(ram), base)
        await vmm.run()
        flat.finish(parent)
        return base, state

    async def stock_save(self, vmm):
        target = self.directory / new_id()
        with files.opened(target, os.O_CREAT | os.O_WRONLY) as fd:
            await vmm.monitor.execute(("getfd", {"fdname": "file"}), fds=[fd])
        unlimited = ("migrate-set-parameters", {"max-bandwidth": 1 << 40})
        await vmm.monitor.execute("stop", unlimited, ("migrate", {"uri": "fd:file"}))
        await migrated(vmm)
        return target

    async def stock_restore(self, saved):
        vmm = await self.spawn()
        with files.opened(saved) as fd:
            await vmm.monitor.execute(("getfd", {"fdname": "file"}), fds=[fd])
        await vmm.monitor.execute(("migrate-incoming", {"uri": "fd:file"}))
        await migrated(vmm)
        await vmm.run()
        return vmm


async def migrated(vmm):
    while (status := (await vmm.monitor.execute("query-migrate"))[0].get("status")) != "completed":
        assert status != "failed"
        await trio.sleep(0.002)


def ram_of(vmm):
    return vmm.ram(MACHINE.memory_mib << 20)


async def command(vmm):
    assert await run_script(vmm.channel, COMMAND) == RESULT.encode()


async def bare_pause(vmm, target):
    await vmm.stop()
    state, ram = await vmm.save(), ram_of(vmm)
    pages = memory.written_pages(ram)
    with target.open("wb", buffering=0) as file:
        for _, content in memory.read_batches(ram, pages):
            file.write(content.data)
        file.write(np.asarray(pages).tobytes() + state)
        os.fsync(file.fileno())
    files.sync(target.parent)


@asynccontextmanager
async def open_bench(accelerator, machine=MACHINE, at_once=FORKS + 1):
    with tempfile.TemporaryDirectory(dir=CACHE) as name, ExitStack() as handles:
        async with trio.open_nursery() as nursery:
            bench = Bench(Path(name), handles, nursery, accelerator, machine, at_once)
            try:
                yield bench
            finally:
                with trio.CancelScope(shield=True):
                    await bench.end()


async def make_bases(bench):
    """The bare method's memory and device state, and stock QEMU's file, of one guest."""
    booted = await bench.boot()
    await run_script(booted.channel, stock._FIRST_USE)
    await booted.channel.call(wire.WarmUp(), wire.Done)
    base, state = await bench.bare_flatten(booted, [])
    saved = await bench.stock_save(booted)
    os.sync()
    await bench.end()
    return base, state, saved


async def measure(samples, rounds, fork_rounds, accelerator):
    async with open_bench(accelerator) as bench:
        base, state, saved = await make_bases(bench)
        for _ in range(rounds):
            await _one_sandbox(bench, samples, base, state, saved)
        await _forks(bench, samples, fork_rounds, base, state, saved)


async def _one_sandbox(bench, samples, base, state, saved):
    with samples.timing("bare: restore until result") as lap:
        vmm = await bench.bare_restore(base, state)
        lap("bare: restore until running")
        await command(vmm)
    await command(vmm)
    with samples.timing("bare: later command"):
        await command(vmm)
    with samples.timing("bare: durable pause"):
        await bare_pause(vmm, bench.directory / new_id())
    await bench.end()

    with samples.timing("stock: restore until result") as lap:
        vmm = await bench.stock_restore(saved)
        lap("stock: restore until running")
        await command(vmm)
    with samples.timing("stock: durable pause"):
        target = await bench.stock_save(vmm)
        files.sync(target)
        files.sync(target.parent)
    target.unlink()
    await bench.end()


async def _forks(bench, samples, rounds, base, state, saved):
    async def holding(parent):
        await run_script(parent.channel, HOLD_MEMORY + TOUCH_MEMORY)
        return parent

    case = f"fork {FORKS} of {HELD_MIB} MiB"
    parent = await holding(await bench.bare_restore(base, state))
    for _ in range(rounds):
        with samples.timing(f"bare: {case} until all have a result") as lap:
            flat, flat_state = await bench.bare_flatten(parent, [base])
            children = await gather(*[partial(bench.bare_restore, flat, flat_state)] * FORKS)
            lap(f"bare: {case} until all run")
            await gather(*(partial(command, child) for child in children))
        await bench.end(*children)
        flat.unlink()
    await bench.end()

    parent = await holding(await bench.stock_restore(saved))
    for _ in range(rounds):
        with samples.timing(f"stock: {case} until all run"):
            target = await bench.stock_save(parent)
            await parent.run()
            children = await gather(*[partial(bench.stock_restore, target)] * FORKS)
        await bench.end(*children)
        target.unlink()
