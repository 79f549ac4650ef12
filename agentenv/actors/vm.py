"""A VM and all that goes with it. It is no actor: a pool owns it first, and then a sandbox."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from signal import Signals

import msgspec
import structlog
import trio
from msgspec.structs import replace

from agentenv import files
from agentenv.actors.storage import device
from agentenv.actors.storage.device import DeviceMessage, Devices
from agentenv.actors.storage.memory import Memories
from agentenv.errors import AgentEnvError, AgentSilent, Invalid, Silent
from agentenv.guest import wire
from agentenv.model import Accelerator, CpuModel, Machine, Stack, VmmName, VmRecord, new_id
from agentenv.net.network import Egress, Network
from agentenv.net.policy import Policy
from agentenv.net.requests import Secrets
from agentenv.net.slot import Slot
from agentenv.supervisor import Address
from agentenv.tasks import gather, in_thread, within
from agentenv.vmm import process
from agentenv.vmm.cgroups import Cgroups
from agentenv.vmm.channel import Channel, ChannelClosed, GuestError, Pending
from agentenv.vmm.console import adopt_console, open_console, read_console
from agentenv.vmm.driver import Hardware, VmmGone
from agentenv.vmm.jail import Jail
from agentenv.vmm.kit import require_supported
from agentenv.vmm.platform import DRIVERS

BOOT_SECONDS_MAX = 300

log = structlog.get_logger()


def host_name(home: Path) -> str:
    """What sets this home's processes and cgroups apart from another server's."""
    return "aenv-" + files.path_digest(home)[:8]


class Shape(msgspec.Struct, frozen=True):
    """What a VMM is fixed to once it is spawned."""

    kit: str
    vmm: VmmName
    accelerator: Accelerator
    cpu: CpuModel
    machine: Machine
    mapped: Stack  # Empty for one that boots.
    drives_mib: tuple[int, ...]


class Vm:
    """Handles only: closing them, or dying with them, leaves the VM as it is."""

    def __init__(self, vms: "Vms", record: VmRecord, machine: Machine, slot: Slot, console_fd: int | None) -> None:
        self.record = record
        self.machine = machine
        self.vmm = DRIVERS[record.vmm](record.pid, vms.sockets / record.id)
        self.slot = slot
        self.egress: Egress
        self.state_to_load: bytes | None = None
        self.once_awake: Callable[[Vm], Awaitable[None]] | None = None  # Started by the first `wake`.
        self.is_stopped = False  # By `stop`.
        self._never_stopped = False
        self.flattened_bytes = 0  # How much it had written when its memory was last saved as a flat layer.
        self._vms = vms
        self._console_fd = console_fd
        self._attending: trio.CancelScope | None = None
        self._nursery: trio.Nursery
        self._closed = False

    @property
    def channel(self) -> Channel:
        return self.vmm.channel

    @property
    def disks(self) -> list[Address[DeviceMessage]]:
        return [self._vms.devices.leases.owner(name) for name in self.record.devices]

    @property
    def memory_bytes(self) -> int:
        return self.machine.memory_mib << 20

    def console(self) -> str:
        return "" if self._console_fd is None else read_console(self._console_fd)

    async def attend(
        self, policy: Policy, secrets: Secrets, on_exit: Callable[[], None], *, task_status: trio.TaskStatus[None]
    ) -> None:
        """Put the policy in force, then carry the channel and serve the network until closed or cancelled."""
        self._attending = trio.CancelScope()
        try:
            with self._attending:
                async with trio.open_nursery() as self._nursery:
                    self.egress = await self._nursery.start(self._vms.network.serve, self.slot, policy, secrets)
                    self._nursery.start_soon(self.channel.run)
                    task_status.started()
                    await self.vmm.process.wait()
                    on_exit()
                    await trio.sleep_forever()
        finally:
            self._attending = None
            if self._closed:
                self.slot.close()

    async def serve(self, service: Callable[..., Awaitable[None]]) -> None:
        """Start a service on the slot, for as long as the VM is attended."""
        await self._nursery.start(service, self.slot)

    def hang_up(self, why: str) -> None:
        """Fail all that is using the channel. The next user greets the guest anew."""
        self.vmm.hang_up(why)
        self._start_soon(self.channel.run)

    def _start_soon(self, job: Callable[[], Awaitable[None]]) -> None:
        """An owner that is cancelled during a commit gets here when `attend` has ended. The next one adopts the VM."""
        with suppress(RuntimeError):
            self._nursery.start_soon(job)

    async def run(self) -> None:
        """Let the CPUs run. The guest's user processes stay frozen until `wake`."""
        state, self.state_to_load = self.state_to_load, None
        with self.patience("the VMM"):
            await (self.vmm.load_and_run(state) if state else self.vmm.run())
        self.is_stopped = False

    async def boot(self, identity: wire.Identity) -> None:
        """Instead of `run`, for a VM with no memory to continue from."""
        with self.patience("the VMM"):
            await self.vmm.boot(self.machine, self.record.disks)
        with trio.move_on_after(BOOT_SECONDS_MAX), suppress(ChannelClosed):
            await self.channel.wait_for_boot()
            self.channel.greet()
            try:
                await self.channel.wake(identity).answer()
            except GuestError as error:
                raise Invalid(f"the guest cannot start: {error}") from None
            self._never_stopped = True
            return
        raise AgentEnvError(f"the guest did not boot; its console ends:\n{self.console()[-2000:]}")

    def wake(self, identity: wire.Identity | None = None) -> None:
        """Follows `run`. No need to wait: the agent takes requests in order, so any later one finds it awake."""
        awake = self.channel.wake(identity, continued_ns=None if self._never_stopped else self.vmm.continued_ns)
        self._never_stopped = False
        job, self.once_awake = self.once_awake, None
        self._start_soon(partial(self._follow_wake, awake, job))

    async def _follow_wake(self, awake: Pending[wire.Done], job: Callable[["Vm"], Awaitable[None]] | None) -> None:
        try:
            await awake.answer()
        except GuestError as error:
            log.warning("the guest did not wake properly", error=str(error)[:500])
        except ChannelClosed:
            pass
        else:
            if job:
                await job(self)

    async def stop(self, *, flush_disk: bool = False, ask_agent: bool = True) -> None:
        """Bring the guest to rest: from the return on nothing writes to its disk, nor, if asked, to its memory."""
        try:
            if ask_agent:
                with self.patience("the sandbox's agent"):
                    await self.channel.quiesce(flush_disk=flush_disk).answer()
        except (Silent, GuestError) as error:
            self.channel.wake(set_clock=False)
            raise AgentSilent(f"the sandbox could not be brought to rest, and runs on: {error}") from None
        self.is_stopped = True
        with self.patience("the VMM"):
            await self.vmm.stop()

    def note_saved(self) -> None:
        """Its record now names the memory that was last captured, so the next capture builds on that."""
        if self.vmm.forget_written():
            self.flattened_bytes = 0

    def patience(self, who: str) -> AbstractContextManager[None]:
        seconds = self._vms.answer_seconds
        return within(seconds, lambda: Silent(f"{who} did not answer within {seconds:g} s"))

    def close(self, why: str) -> None:
        if not self._closed:
            self._closed = True
            self.vmm.close(why)
            if self._attending is None:
                self.slot.close()
            else:  # A thread may be using the slot's descriptor, so `attend` closes that once it has ended.
                self._attending.cancel()
            if self._console_fd is not None:
                os.close(self._console_fd)


class Vms:
    """Makes, finds and removes VMs. All that a VM has on the host goes by its id, so removing one needs only that."""

    def __init__(
        self, home: Path, kits: Path, network: Network, devices: Devices, memories: Memories, patience: float
    ) -> None:
        self.sockets = home / "vms"
        self.sockets.mkdir(exist_ok=True)
        self.network = network
        self.devices = devices
        self.answer_seconds = patience
        self.cgroups = Cgroups(host_name(home))
        self._prefix = f"{host_name(home)}-"
        self._kits = kits
        self._memories = memories
        self._jails: dict[tuple[str, VmmName], Jail] = {}

    def hold(self, vm: VmRecord) -> None:
        self.devices.leases.hold(vm.id, vm.devices)
        self._memories.hold(vm.id, vm.mapped)

    async def spawn(self, shape: Shape, slot: Slot, *, idle: bool) -> Vm:
        """A VMM that has never run, with empty disks. It takes over the slot. An `idle` one is not yet confined."""
        plan = VmRecord(new_id(), 0, shape.mapped, 1 + len(shape.drives_mib), shape.vmm)
        self.hold(plan)
        with trio.CancelScope(shield=True):  # So that no descriptor or process is made and then not known of.
            try:
                vm = await self._spawn(plan, shape, slot)
            except Exception:
                await in_thread(slot.close)
                await self.remove(plan.id, (await in_thread(self.running)).get(plan.id))
                raise
        async with self.destroying_on_failure(vm):
            place = partial(self.cgroups.run_when_idle, vm.record.pid)
            try:
                with vm.patience("the VMM"):
                    await gather(vm.vmm.attach, partial(in_thread, place) if idle else partial(self.confine, vm))
            except VmmGone:
                raise AgentEnvError(f"the VMM did not start: {vm.console()[-2000:]}") from None
        return vm

    async def confine(self, vm: Vm) -> None:
        most = replace(vm.machine, memory_mib=vm.machine.memory_mib * vm.vmm.memory_copies)
        await in_thread(self.cgroups.confine, vm.record.id, vm.record.pid, most)

    async def adopt(self, record: VmRecord, machine: Machine) -> Vm:
        """Take hold of a VM that an earlier actor, or an earlier server, had. Raises VmmGone."""
        with ExitStack() as on_failure:
            try:
                if process.name_of(record.pid) != self._prefix + record.id:
                    raise FileNotFoundError
                slot = await self.network.adopt_slot(record.pid)
            except (FileNotFoundError, ProcessLookupError):
                raise VmmGone("the VMM has ended") from None
            on_failure.callback(slot.close)
            vm = Vm(self, record, machine, slot, adopt_console(record.pid))
            on_failure.callback(vm.close, "the server could not take the sandbox over")
            with vm.patience("the VMM"):
                await vm.vmm.attach()
            on_failure.pop_all()
        return vm

    @asynccontextmanager
    async def destroying_on_failure(self, vm: Vm) -> AsyncIterator[Vm]:
        """For a VM that no record names yet, so that nobody else would remove it."""
        try:
            yield vm
        except BaseException:
            await self.destroy(vm)
            raise

    async def destroy(self, vm: Vm, why: str = "the sandbox's VM has stopped") -> None:
        vm.close(why)
        await self.remove(vm.record.id, vm.record.pid)

    async def remove(self, vm_id: str, pid: int | None) -> None:
        """End the VMM and release all it had. Can be repeated, and cannot be cancelled."""
        # The devices go while it dies, since a read that waits for an absent repository would keep it alive.
        self.devices.leases.release(vm_id)
        self._memories.hold(vm_id, ())
        with trio.CancelScope(shield=True):
            if pid:
                await process.end(pid, self._prefix + vm_id)
            await in_thread(self._remove_files, vm_id)

    def signal(self, vm: VmRecord, how: Signals) -> None:
        """Unless the VMM has ended."""
        if process.name_of(vm.pid) == self._prefix + vm.id:
            with suppress(ProcessLookupError):
                os.kill(vm.pid, how)

    def running(self) -> dict[str, int]:
        """The pid of each of this home's VMMs. Blocks."""
        return process.named(self._prefix)

    def known(self) -> dict[str, int | None]:
        """Every VM of this home that has left any trace on the host, with its pid if it has one. Blocks."""
        return {**dict.fromkeys({*os.listdir(self.sockets), *self.cgroups.vms()}), **self.running()}

    def close(self) -> None:
        while self._jails:
            self._jails.popitem()[1].close()

    async def _spawn(self, plan: VmRecord, shape: Shape, slot: Slot) -> Vm:
        assert slot.tap_fd is not None
        driver, jail_key = DRIVERS[shape.vmm], (shape.kit, shape.vmm)
        if jail_key not in self._jails:
            require_supported(self._kits / shape.kit)
            jail = await in_thread(Jail, self._kits / shape.kit, driver.devices)
            if self._jails.setdefault(jail_key, jail) is not jail:
                jail.close()
        with ExitStack() as lent, ExitStack() as on_failure:
            disk_fds = []
            for name, size_mib in zip(plan.devices, (shape.machine.disk_mib, *shape.drives_mib), strict=True):
                disk_fds.append(await self.devices.leases.owner(name).ask(device.Open(size_mib << 20)))
                lent.callback(os.close, disk_fds[-1])
            memory = (
                await self._memories.open(shape.mapped, whole_file=not driver.takes_layers) if shape.mapped else None
            )
            if memory:
                lent.callback(os.close, memory.fd)
            console_fd = open_console()
            on_failure.callback(os.close, console_fd)
            hardware = Hardware(shape.machine, shape.accelerator, memory, disk_fds, slot.net_fd, slot.tap_fd, shape.cpu)
            jail, name = self._jails[jail_key], self._prefix + plan.id
            pid = await in_thread(
                partial(driver.spawn, jail, name, self.sockets / plan.id, hardware, console_fd, boot=not memory)
            )
            slot.close_tap()
            vm = Vm(self, replace(plan, pid=pid), shape.machine, slot, console_fd)
            on_failure.pop_all()
            return vm

    def _remove_files(self, vm_id: str) -> None:
        self.cgroups.release(vm_id)
        files.remove(self.sockets / vm_id)
