"""The one way to get a VM from a snapshot, and the pools that have done its slow parts in advance."""

import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import trio

from agentenv.actors import pool
from agentenv.actors.capture import worth_sharing
from agentenv.actors.repository.traces import Starting
from agentenv.actors.spare_time import Primer, lull
from agentenv.actors.storage import device
from agentenv.actors.storage.layer import Layers
from agentenv.actors.storage.memory import device_of
from agentenv.actors.vm import Shape, Vm, Vms
from agentenv.config import PoolConfig
from agentenv.errors import AgentEnvError, Busy
from agentenv.guest import wire
from agentenv.model import Snapshot, Stack
from agentenv.net.policy import Policy
from agentenv.net.slot import Slot
from agentenv.storage import memory
from agentenv.storage.layers import stored_bytes
from agentenv.supervisor import Address, Mailbox, Supervisor
from agentenv.tasks import gather, in_thread, while_running
from agentenv.vmm.platform import DRIVERS

RESTORES_PER_CORE = 4  # More at once would only make each slower, until their VMMs seem silent.
AFTERMATH_SECONDS = 0.1  # For the work that a warm-up leaves its kernel, which would otherwise slow the first command.

T = TypeVar("T")
PoolAddress = Address[pool.PoolMessage]


class Restorer:
    """Three pools, each saving more than the last: network slots, spare VMMs, and warm clones of a snapshot."""

    def __init__(self, supervisor: Supervisor, config: PoolConfig, vms: Vms, layers: Layers) -> None:
        self.traces: Address[Starting] | None = None  # Set if layers can be remote.
        self._supervisor, self._config, self._vms, self._layers = supervisor, config, vms, layers
        self._pools: dict[str, tuple[PoolAddress, Stack]] = {}  # Least lately used first, with the layers each needs.
        self._lasting: Stack = ()
        self.has_pools = True  # Of VMs.
        self._primer = Primer(lambda: self.has_pools)
        self._turns = trio.CapacityLimiter(RESTORES_PER_CORE * (os.cpu_count() or 1))

    async def restore(self, snapshot: Snapshot, *, clones: int = 1, popular: bool = False) -> Vm:
        """A stopped VM that continues from the snapshot when it is run. The caller holds a lease on its layers.

        `clones` is how many are being made together. Of a `popular` snapshot more will be wanted later.
        """
        pooled = popular and snapshot.memory and self._config.warm.enabled and self.has_pools
        vm: Vm | None = await _take(self._warm(snapshot)) if pooled else None
        if vm:
            return vm
        async with self._turns:
            vm = await self._prepare(snapshot, clones, popular=popular)
        if self._config.warm.enabled:
            vm.once_awake = self._primer.prime
        return vm

    def keep_ready(self, snapshot: Snapshot) -> None:
        """Fill the pools for this snapshot now, and never let them retire."""
        self._lasting = snapshot.layers
        if self._config.network.enabled:
            self._slots().tell(pool.Prime())
        if self._config.vmm.enabled:
            self._spares(_shape(snapshot, snapshot.memory[:1])).tell(pool.Prime())
        if self._config.warm.enabled:
            self._warm(snapshot).tell(pool.Prime())

    def allow_pools(self, allowed: bool) -> None:
        """When memory is short, VMs that nobody has asked for go first. Their pools come back with the next create."""
        self.has_pools = allowed
        if not allowed:
            self.retire_all_but(set())

    def retire_all_but(self, wanted: set[str]) -> None:
        """Retire the pools whose layers no template or sandbox has any more."""
        for name, (_, needed) in list(self._pools.items()):
            if not wanted.issuperset(needed):
                self._retire(name)

    async def counts(self) -> dict[str, tuple[int, int]]:
        """For each pool, how many are ready and how many are wanted."""
        counts = {}
        for name in list(self._pools):
            if name in self._pools and name in self._supervisor:
                counts[name] = await self._pools[name][0].ask(pool.Count())
        return counts

    async def _prepare(self, snapshot: Snapshot, clones: int, *, popular: bool = False, idle: bool = False) -> Vm:
        layers = self._layers
        await layers.fetch_kit(snapshot.kit)
        await layers.fetch(snapshot.layers)
        # A small delta is cheapest written into a VMM that maps the base. A large one is mapped, and so shared.
        base, delta = snapshot.memory[:1], layers.paths(snapshot.memory[1:])
        if delta and (not DRIVERS[snapshot.vmm].takes_layers or await _worth_sharing(delta, clones)):
            base, delta = snapshot.memory, []
        shape = _shape(snapshot, base)
        wanted_again = popular or _spares_name(shape) in self._pools
        pooled = len(base) == 1 and self._config.vmm.enabled and wanted_again and not idle and self.has_pools
        vm = (await _take(self._spares(shape)) if pooled else None) or await self._spawn(shape, idle=idle)
        async with self._vms.destroying_on_failure(vm):
            if self.traces and (popular or idle):
                with suppress(Busy):
                    self.traces.tell(Starting(snapshot, vm.record, may_record=not idle))
            # The delta goes in before the device state, whose loading reads the guest's queues.
            write_delta = [partial(in_thread, memory.write_delta, vm.vmm.ram(vm.memory_bytes), delta)] if delta else []
            binds = (
                partial(disk.ask, device.Bind(stack)) for disk, stack in zip(vm.disks, snapshot.disks, strict=True)
            )
            await gather(*binds, *write_delta)
            if snapshot.device_state:
                vm.state_to_load = layers.path(snapshot.device_state).read_bytes()
        return vm

    async def _spawn(self, shape: Shape, *, idle: bool) -> Vm:
        slot = await _take(self._slots()) if self._config.network.enabled else None
        return await self._vms.spawn(shape, slot or await self._make_slot(), idle=idle)

    async def _make_slot(self) -> Slot:
        return await self._vms.network.create_slot()

    async def _make_spare(self, shape: Shape) -> Vm:
        await self._layers.fetch_kit(shape.kit)
        await self._layers.fetch(shape.mapped)
        async with self._vms.destroying_on_failure(await self._spawn(shape, idle=True)) as vm:
            await self._vms.confine(vm)
        return vm

    async def _make_warm(self, snapshot: Snapshot) -> Vm:
        """A clone that has run through a command's code, with its user's processes frozen all the while."""

        async def warm_up() -> None:
            await vm.run()
            with vm.patience("the agent of a pooled sandbox"):
                vm.channel.greet()
                await vm.channel.call(wire.WarmUp(), wire.Done)
            await trio.sleep(AFTERMATH_SECONDS)
            await self._vms.confine(vm)  # First: a VMM that is slow to stop would put its guest's clock ahead.
            await vm.stop()
            await vm.egress.update(Policy())  # What most will ask for, so that claiming it changes nothing.

        async with self._vms.destroying_on_failure(await self._prepare(snapshot, 1, idle=True)) as vm:
            # Nobody's policy is known yet, and the guest's kernel does run.
            await while_running(partial(vm.attend, Policy(allow_internet=False), lambda _: None, lambda: None), warm_up)
        return vm

    def _slots(self) -> PoolAddress:
        async def close(slot: Slot) -> None:
            with trio.CancelScope(shield=True):
                await in_thread(slot.close)

        return self._pool("slots", (), self._make_slot, close, lambda _: True)

    def _spares(self, shape: Shape) -> PoolAddress:
        make = partial(self._make_spare, shape)
        return self._pool(_spares_name(shape), shape.mapped, make, self._vms.destroy, _alive)

    def _warm(self, snapshot: Snapshot) -> PoolAddress:
        make = partial(self._make_warm, snapshot)
        return self._pool(f"warm-{snapshot.id}", snapshot.layers, make, self._vms.destroy, _alive)

    def _pool(
        self,
        name: str,
        needed: Stack,
        make: Callable[[], Awaitable[T]],
        discard: Callable[[T], Awaitable[None]],
        usable: Callable[[T], bool],
    ) -> PoolAddress:
        async def make_in_a_lull() -> T:
            await lull()
            return await make()

        async def run(mailbox: Mailbox[pool.PoolMessage]) -> None:
            with self._layers.lease(needed):
                await pool.Pool(self._config, make_in_a_lull, discard, usable, lasting=self._lasts(needed)).run(mailbox)

        self._pools.pop(name, None)
        kind = name.partition("-")[0]
        rivals = [each for each, (_, its) in self._pools.items() if each.startswith(kind) and not self._lasts(its)]
        if len(rivals) >= self._config.templates_max and not self._lasts(needed):
            self._retire(rivals[0])
        self._pools[name] = self._supervisor.child(name, run), needed
        return self._pools[name][0]

    def _lasts(self, needed: Stack) -> bool:
        return set(self._lasting).issuperset(needed)

    def _retire(self, name: str) -> None:
        address, _ = self._pools.pop(name)
        if name in self._supervisor:
            address.tell(pool.Retire())


def _shape(snapshot: Snapshot, mapped: Stack) -> Shape:
    drives_mib = tuple(drive.size_mib for drive in snapshot.drives)
    return Shape(
        snapshot.kit, snapshot.vmm, snapshot.accelerator, snapshot.cpu.model, snapshot.machine, mapped, drives_mib
    )


def _spares_name(shape: Shape) -> str:
    """A memory layer has one kit, VMM, CPU, machine and set of drives, so it stands for the whole shape."""
    return f"spares-{device_of(shape.mapped)}"


async def _worth_sharing(delta: list[Path], clones: int) -> bool:
    """Layers overlap, so their sizes only bound what they hold together; but that bound usually settles it."""
    bound = sum(path.stat().st_size for path in delta)
    return worth_sharing(bound, clones) and worth_sharing(await in_thread(stored_bytes, *delta), clones)


def _alive(vm: Vm) -> bool:
    return not vm.vmm.process.has_ended()


async def _take(address: PoolAddress) -> Any:
    """Shielded, or what was taken could be dropped on the way. A pool that is busy or restarting has nothing."""
    with trio.CancelScope(shield=True):
        try:
            return await address.ask(pool.Take())
        except AgentEnvError:
            return None
