"""How a sandbox gets, keeps and loses its VM. Only the sandbox's actor calls this."""

import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

import msgspec
import structlog
import trio
from msgspec.structs import replace

from agentenv import full_disk
from agentenv.actors.accounts import Accounts
from agentenv.actors.capture import capture
from agentenv.actors.density.activity import Activity
from agentenv.actors.density.admission import Admission, NoMemory
from agentenv.actors.extension import Extension
from agentenv.actors.quotas import Quotas
from agentenv.actors.records import Records
from agentenv.actors.repository.custody import Custodian
from agentenv.actors.restore import Restorer
from agentenv.actors.sandbox.ledger import Ledger
from agentenv.actors.sandbox.post_mortem import FULL_DISK_BYTES, cause_of_death
from agentenv.actors.storage.layer import Layers
from agentenv.actors.storage.leases import Lease
from agentenv.actors.storage.merger import Merger
from agentenv.actors.vm import Vm, Vms
from agentenv.actors.volumes import Volumes
from agentenv.config import OrchestratorConfig
from agentenv.errors import AgentEnvError, Silent
from agentenv.guest import wire
from agentenv.model import Event, Reason, Sandbox, Snapshot, new_id
from agentenv.storage.database import free_bytes
from agentenv.tasks import ungrouped
from agentenv.vmm.channel import ChannelClosed, GuestError, Pending
from agentenv.vmm.driver import VmmGone
from agentenv.vmm.platform import Platform
from agentenv.volumes.mounting import remount

BREACH_DELAY_SECONDS = 0.5  # So that a guest that keeps breaking the protocol cannot keep the server busy.
SHARED_REFUSAL_SECONDS = 0.5  # Less than a 429's Retry-After.

_NOTES: dict[Event, str] = {"started": "started", "resume": "resumed", "wake": "woken", "rollback": "rolled back"}

log = structlog.get_logger()


class Host(msgspec.Struct, frozen=True):
    """What every sandbox actor works with."""

    config: OrchestratorConfig
    records: Records
    layers: Layers
    vms: Vms
    restorer: Restorer
    accounts: Accounts
    quotas: Quotas
    admission: Admission
    activity: Activity
    extension: Extension
    custodian: Custodian
    expiry_seconds: float  # The operator's, for paused sandboxes.
    volumes: Volumes
    platform: Platform
    merger: Merger


class SandboxVm:
    def __init__(self, host: Host, ledger: Ledger, nursery: trio.Nursery, on_exit: Callable[[], None]) -> None:
        self._host, self._ledger, self._nursery, self._on_exit = host, ledger, nursery, on_exit
        self.vm: Vm | None = None
        self._refused_at = -math.inf

    # Getting one

    async def launch(self, sandbox: Sandbox, event: Event, *, clones: int = 1, popular: bool = False) -> None:
        """Run `sandbox` from its snapshot, on a new VM. One that it has now goes only once that has worked."""
        host, snapshot = self._host, self._host.platform.take_on(sandbox.snapshot)
        with host.layers.lease(snapshot.layers):
            async with self._room_for(snapshot, is_new=event in ("started", "resume")):
                vm = await host.restorer.restore(snapshot, clones=clones, popular=popular)
                async with host.vms.destroying_on_failure(vm):
                    await self._attend(vm, sandbox)
                    if snapshot.memory:
                        await vm.run()
                    else:
                        await vm.boot(self.identity(sandbox))
                        snapshot = replace(snapshot, kernel_note=await _find_kernel_note(vm))
                    await self._record_running(replace(sandbox, snapshot=snapshot), event, vm)
        try:
            await self._mount_volumes(vm)
        except AgentEnvError as error:
            if event == "started":  # Any other has work to lose.
                await self.end("killed", str(error))
            raise

    @asynccontextmanager
    async def _room_for(self, snapshot: Snapshot, *, is_new: bool) -> AsyncIterator[None]:
        """Requests that stood behind a refused one share its fate, or a kill would wait out each one's turn."""
        may_wait = trio.current_time() > self._refused_at + SHARED_REFUSAL_SECONDS
        try:
            async with self._host.admission.room_for(snapshot, is_new=is_new, may_wait=may_wait):
                yield
        except NoMemory:
            if may_wait:
                self._refused_at = trio.current_time()
            raise

    async def thaw(self, sandbox: Sandbox) -> bool:
        """Resume on the frozen VM, if that works. The pause is durable, so the VM is only a short cut."""
        if self.vm and sandbox.snapshot.memory:
            try:
                await self.vm.run()
                await self._record_running(sandbox, "resume", self.vm)
                return True
            except AgentEnvError as error:
                log.warning("cannot thaw the frozen VM", error=str(error))
        return False

    async def _record_running(self, sandbox: Sandbox, event: Event, vm: Vm) -> None:
        """The user's processes thaw only once this is durable, so a crash can never put them back to the snapshot."""
        before = self._ledger.live
        sandbox = replace(sandbox, vm=vm.record, instance=new_id(), parked=None, drained_until=0)
        await self._host.extension.starting(sandbox)
        if sandbox.state != "running":
            sandbox = replace(sandbox, started_at=time.time(), deadline=time.time() + sandbox.timeout_seconds)
        running = self._ledger.moved(event, sandbox, f"{_NOTES[event]} on {sandbox.snapshot.accelerator}")
        await self._ledger.write(running)
        old, self.vm = self.vm, vm
        if old and old is not vm:
            await self._host.vms.destroy(old, "the sandbox was rolled back")
        self._host.activity.note(sandbox.id)
        if not vm.channel.closed:
            vm.channel.greet()
            vm.wake(self.identity(running))
        if before:  # A new one may never be captured.
            self._host.merger.look_ahead(running.snapshot)
        if before and before.is_awake:
            self._nursery.start_soon(self._host.extension.stopped, before)

    async def _adopt(self) -> None:
        sandbox = self._ledger.record
        assert sandbox.vm
        try:
            self.vm = await self._host.vms.adopt(sandbox.vm, sandbox.snapshot.machine)
            welcome = self.vm.channel.greet(after_cut=True)  # Before reading, which may begin with old answers.
            await self._attend(self.vm, sandbox)
            await self.vm.run()  # It may have been left stopped in the middle of a capture.
            await self._wake_after(welcome, self.vm)
            with suppress(AgentEnvError):  # In case its start was cut short.
                await self._mount_volumes(self.vm)
            self._host.activity.note(sandbox.id)
            log.info("adopted")
        except VmmGone:
            # Never from its last pause: its user would not know that it had gone back in time.
            await self.end("host_fault", "its VM ended while the server was not watching")
        except AgentEnvError:
            self.let_go("the sandbox's VM does not answer")
            raise

    async def _attend(self, vm: Vm, sandbox: Sandbox) -> None:
        secrets = partial(self._host.accounts.secret_value, sandbox.settings.team)
        with ungrouped():
            await self._nursery.start(vm.attend, sandbox.settings.egress, secrets, self._on_exit)
            # A guest that has lost its volumes must be told so, or its open files would wait for ever.
            if sandbox.settings.volumes or sandbox.snapshot.mounted is not None:
                granted = {mount.volume_id for mount in sandbox.settings.volumes}
                await vm.serve(self._host.volumes.gateway(granted).serve)

    async def _mount_volumes(self, vm: Vm) -> None:
        sandbox = self._ledger.record
        had, wanted = sandbox.snapshot.mounted or (), sandbox.settings.volumes
        if had != wanted:
            await remount(vm.channel, had, wanted)
            await self._ledger.write(replace(sandbox, snapshot=replace(sandbox.snapshot, mounted=wanted)))

    def identity(self, sandbox: Sandbox) -> wire.Identity:
        context, settings = sandbox.context, sandbox.settings
        env = context.env | {
            "E2B_SANDBOX": "true",
            "E2B_SANDBOX_ID": sandbox.id,
            "E2B_TEMPLATE_ID": settings.template_id,
        }
        mounts = [wire.Mount(drive.mount_path, drive.sub_path, drive.read_only) for drive in sandbox.snapshot.drives]
        trusted_ca = self._host.vms.network.ca_pem if settings.egress.rules else b""
        episode = sandbox.rollbacks, sandbox.pins.clock_ns, sandbox.pins.seed
        return wire.Identity(sandbox.id, env, context.user, context.workdir, mounts, trusted_ca, *episode)

    async def _wake_after(self, welcome: Pending[wire.Welcome], vm: Vm) -> None:
        """For a guest that has been running on its own. One that does not answer is woken whenever it gets to it."""
        with trio.move_on_after(self._host.config.guest_answer_secs), suppress(ChannelClosed):
            await welcome.answer()
        if not vm.channel.closed:
            vm.channel.wake(self.identity(self._ledger.record))

    # Keeping it

    async def check(self) -> None:
        """Adopt a VM that should be running, and notice one that has ended."""
        if self.vm is None and self._ledger.is_awake:
            await self._adopt()
        vm = self.vm
        if vm is None or not self._ledger.live:
            return
        if vm.vmm.process.has_ended() or (vm.channel.closed and not vm.channel.breached):
            if self._ledger.is_awake:
                await self.end(*await cause_of_death(vm, self._host.layers.directory))
            await self.drop()
        elif vm.channel.breached:
            log.warning("starting a new channel", cause=vm.channel.closed)
            await trio.sleep(BREACH_DELAY_SECONDS)
            vm.hang_up("")
            if self._ledger.is_awake:
                await self._wake_after(vm.channel.greet(after_cut=True), vm)

    async def recover(self) -> None:
        """After a request that failed, perhaps in the middle of a capture."""
        if self.vm and self.vm.is_stopped and self._ledger.is_awake:
            try:
                await self.vm.run()
                self.vm.wake()
            except Silent:
                self.let_go("the sandbox's VM does not answer")
            except AgentEnvError:
                pass  # It has ended, as the check finds.
        if self.vm:
            await self.check()

    async def snapshot(
        self, lease: Lease, *, keep_memory: bool, carry_on: bool, clones: int = 1, ask_agent: bool = True
    ) -> Snapshot:
        """Without `carry_on` the guest stays stopped, and the snapshot is synced, since it is then all there is."""
        vm, sandbox, layers = self.vm, self._ledger.record, self._host.layers
        assert vm
        if free_bytes(layers.directory) < FULL_DISK_BYTES:  # Its writes may be waiting, and a stop would wait for them.
            raise full_disk.refusal("a snapshot")
        await vm.stop(flush_disk=not keep_memory, ask_agent=ask_agent)
        parent = sandbox.with_settings(sandbox.snapshot)
        snapshot = await capture(vm, parent, layers, lease, keep_memory=keep_memory, clones=clones, carry_on=carry_on)
        snapshot = await self._host.merger.take_up(snapshot, vm.disks, lease)
        if not carry_on:
            await layers.sync(snapshot.layers)
        return snapshot

    # Losing it

    def let_go(self, why: str) -> None:
        """Close the handles and leave the VM as it is. If it should be running, it is then adopted anew."""
        vm, self.vm = self.vm, None
        if vm:
            vm.close(why)

    async def drop(self, why: str = "the sandbox's VM has stopped") -> None:
        """For a sandbox that is not awake."""
        vm, self.vm = self.vm, None
        sandbox = self._ledger.stored
        self._host.activity.forget(self._ledger.id)
        if vm:
            await self._host.vms.destroy(vm, why)
        elif sandbox and sandbox.vm:
            await self._host.vms.remove(sandbox.vm.id, sandbox.vm.pid)
        if sandbox and sandbox.vm:
            await self._ledger.write(replace(sandbox, vm=None))

    async def end(self, reason: Reason, message: str) -> None:
        sandbox = self._ledger.record
        await self._ledger.write_ending(reason, message)
        log.info("ended", reason=reason, detail=message)
        if self.vm:
            self.vm.vmm.process.kill()
            self.vm.channel.close(f"the sandbox has ended: {message}")
        if sandbox.is_awake:
            await self._host.extension.stopped(sandbox)


async def _find_kernel_note(vm: Vm) -> int | None:
    """Right after the boot, while nothing of the user's has run."""
    with vm.patience("the sandbox's agent"), suppress(GuestError, ValueError), vm.channel.handle() as handle:
        await vm.channel.call(wire.OpenRead(handle, "/sys/kernel/vmcoreinfo", "0"), wire.Entry)
        return int((await vm.channel.call(wire.Read(handle), wire.Data)).data[:18], 16) & (1 << 52) - 1
    return None
