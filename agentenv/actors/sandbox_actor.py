"""An actor for each sandbox. It takes requests one at a time, and is the only writer of its sandbox's record.

It starts by making the world agree with the record, so a first start, its own restart and the server's are one path.
A sandbox with no VM needs no actor: this one then returns, and the next request starts another.
"""

import math
import re
import time
from contextlib import suppress
from functools import partial
from typing import Any, assert_never

import msgspec
import structlog
import trio
from msgspec.structs import replace

from agentenv.actors.accounts import Accounts
from agentenv.actors.capture import capture
from agentenv.actors.custody import Custodian
from agentenv.actors.extension import Extension, Params
from agentenv.actors.layer import Layers, Lease
from agentenv.actors.quotas import Quotas
from agentenv.actors.records import Records
from agentenv.actors.restore import Restorer
from agentenv.actors.sandbox import (
    Capture,
    Check,
    Connect,
    Follow,
    Kill,
    Offer,
    OpenGuest,
    PatchParams,
    Pause,
    SandboxMessage,
    SetEgress,
    SetRetention,
    SetTimeout,
    Start,
)
from agentenv.actors.vm import Vm, Vms
from agentenv.actors.volumes import Volumes
from agentenv.config import OrchestratorConfig
from agentenv.errors import AgentEnvError, AgentSilent, Conflict, GuestUnresponsive, NotFound, Silent
from agentenv.guest import wire
from agentenv.model import (
    TRANSITIONS,
    Accelerator,
    Context,
    Ending,
    Event,
    Happening,
    Reason,
    Sandbox,
    Settings,
    Snapshot,
    new_id,
)
from agentenv.net.policy import Policy
from agentenv.supervisor import Address, Mailbox
from agentenv.tasks import ungrouped
from agentenv.vmm.channel import Channel, ChannelClosed, Pending
from agentenv.vmm.qmp import VmmGone
from agentenv.volumes.gateway import Gateway
from agentenv.volumes.mounting import remount

RETRY_SECONDS = 10  # After a deadline that could not be acted on.
BREACH_DELAY_SECONDS = 0.5  # So that a guest that keeps breaking the protocol cannot keep the server busy.
MISSES_MAX = 3
HISTORY_MAX = 32
MOVED = "another node has taken it over"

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
    extension: Extension
    custodian: Custodian
    expiry_seconds: float  # The operator's, for paused sandboxes.
    volumes: Volumes
    kit: str
    accelerator: Accelerator


async def run_sandbox(host: Host, sandbox_id: str, mailbox: Mailbox[SandboxMessage]) -> None:
    structlog.contextvars.bind_contextvars(sandbox=sandbox_id)
    with host.layers.lease() as lease:
        async with trio.open_nursery() as nursery:
            await _Actor(host, sandbox_id, mailbox, lease, nursery).run()
            nursery.cancel_scope.cancel()


class _Actor:
    def __init__(
        self, host: Host, sandbox_id: str, mailbox: Mailbox[SandboxMessage], lease: Lease, nursery: trio.Nursery
    ) -> None:
        self._host, self._id, self._mailbox, self._lease, self._nursery = host, sandbox_id, mailbox, lease, nursery
        self._vm: Vm | None = None
        self._misses = 0  # Alarms in a row that could not be acted on.
        self._not_before = 0.0  # When to drop a frozen VM, or to try the deadline again.

    @property
    def _record(self) -> Sandbox:
        return self._host.records.find(self._id)

    @property
    def _is_running(self) -> bool:
        sandbox = self._host.records.sandboxes.get(self._id)
        return sandbox is not None and sandbox.state == "running"

    async def run(self) -> None:
        try:
            await self._reconcile()
            while self._vm or self._is_running or len(self._mailbox):
                if not await self._mailbox.answer_next(self._handle, until=self._alarm()):
                    await self._on_alarm()
                if self._id not in self._host.records.sandboxes:  # After the reply, which need not wait for it.
                    await self._drop_vm()
        finally:
            self._let_go("the sandbox's actor is restarting")

    async def _handle(self, message: SandboxMessage) -> object:
        if not isinstance(message, Kill):
            await self._check_vm()
        try:
            return await self._dispatch(message)
        except AgentEnvError:
            if self._vm and self._vm.is_stopped and self._is_running:
                await self._carry_on(self._vm)
            if self._vm:
                await self._check_vm()
            if self._id in self._host.records.table and not isinstance(message, Follow):
                self._host.records.find(self._id)  # If it has just ended, that is the cause to give.
            raise

    async def _dispatch(self, message: SandboxMessage) -> object:
        match message:
            case Start(new, clones, popular):
                if self._id not in self._host.records.table:
                    with self._host.quotas.admitting(new):
                        await self._launch(new, "started", clones=clones, popular=popular)
                return self._record
            case Pause(keep_memory):
                await self._pause(keep_memory=keep_memory)
            case Connect(seconds, keep_memory):
                if paused := self._record.state == "paused":
                    await self._resume(seconds, keep_memory=keep_memory)
                else:
                    await self._set_timeout(seconds, only_later=True)
                return self._record, paused
            case SetTimeout(seconds, only_later):
                await self._set_timeout(seconds, only_later=only_later)
            case SetEgress(policy):
                await self._set_egress(policy)
            case SetRetention(seconds_max):
                await self._set_retention(seconds_max)
            case PatchParams(patch):
                return await self._patch_params(patch)
            case Capture(lease, keep_memory, clones):
                return await self._capture(lease, keep_memory=keep_memory, clones=clones)
            case OpenGuest(may_resume):
                return await self._open_guest(may_resume=may_resume)
            case Kill():
                await self._take()
                await self._end("killed", "it was killed")
            case Offer(snapshot_id):
                await self._offer(snapshot_id)
            case Follow():
                await self._follow()
            case Check():
                await self._end_if_past_retention()
            case _:
                assert_never(message)
        return None

    # The record

    def _moved(self, event: Event, sandbox: Sandbox | None = None, note: str = "", **changes: Any) -> Sandbox:
        """The record as it would be after `event`, or an error if the table has no such move."""
        sandbox = sandbox or self._record
        if event not in TRANSITIONS[sandbox.state]:
            why = "is already paused" if event == "pause" else f"is {sandbox.state}; resume it first"
            raise Conflict(f"sandbox {self._id!r} {why}")
        history = (*sandbox.history, Happening(time.time(), note))[-HISTORY_MAX:] if note else sandbox.history
        return replace(sandbox, state=TRANSITIONS[sandbox.state][event], history=history, **changes)

    async def _write(self, sandbox: Sandbox) -> None:
        await self._host.records.table.put(self._id, sandbox)
        self._lease.hold(sandbox.snapshot.layers)

    def _running_vm(self, event: Event) -> Vm:
        self._moved(event)
        assert self._vm
        return self._vm

    # Getting and losing a VM

    async def _reconcile(self) -> None:
        sandbox = self._host.records.table.get(self._id)
        if sandbox is None:
            return
        self._lease.hold(sandbox.snapshot.layers)
        if not self._is_running:  # If it is, the alarm goes off at once and adopts its VM.
            await self._drop_vm()

    async def _adopt(self) -> None:
        sandbox = self._record
        assert sandbox.vm
        try:
            self._vm = await self._host.vms.adopt(sandbox.vm, sandbox.snapshot.machine)
            welcome = self._vm.channel.greet(after_cut=True)  # Before reading, which may begin with old answers.
            await self._attend(self._vm, sandbox)
            await self._vm.run()  # It may have been left stopped in the middle of a capture.
            await self._wake_after(welcome, self._vm)
            with suppress(AgentEnvError):  # In case its start was cut short.
                await self._mount_volumes(self._vm)
            log.info("adopted")
        except VmmGone:
            # Never from its last pause: its user would not know that it had gone back in time.
            await self._end("host_fault", "its VM ended while the server was not watching")
        except AgentEnvError:
            self._let_go("the sandbox's VM does not answer")
            raise

    def _let_go(self, why: str) -> None:
        """Close the handles and leave the VM as it is. If it should be running, it is then adopted anew."""
        vm, self._vm = self._vm, None
        if vm:
            vm.close(why)

    async def _carry_on(self, vm: Vm) -> None:
        """After a capture that failed."""
        try:
            await vm.run()
            vm.wake()
        except Silent:
            self._let_go("the sandbox's VM does not answer")
        except AgentEnvError:
            pass  # It has ended, as the next check finds.

    async def _launch(self, sandbox: Sandbox, event: Event, *, clones: int = 1, popular: bool = False) -> None:
        host, snapshot = self._host, sandbox.snapshot
        if not snapshot.memory:  # A disk alone boots on whatever this host has.
            snapshot = replace(snapshot, kit=host.kit, accelerator=host.accelerator, mounted=None)
        elif snapshot.accelerator != host.accelerator:
            raise Conflict(f"the snapshot was made with {snapshot.accelerator}, and this host runs {host.accelerator}")
        with host.layers.lease(snapshot.layers):
            vm = await host.restorer.restore(snapshot, clones=clones, popular=popular)
            async with host.vms.destroying_on_failure(vm):
                await self._attend(vm, sandbox)
                await (vm.run() if snapshot.memory else vm.boot(self._identity(sandbox)))
                await self._record_running(replace(sandbox, snapshot=snapshot), event, vm)
        try:
            await self._mount_volumes(vm)
        except AgentEnvError as error:
            if event == "started":  # One that was resumed has work to lose.
                await self._end("killed", str(error))
            raise

    async def _mount_volumes(self, vm: Vm) -> None:
        sandbox = self._record
        had, wanted = sandbox.snapshot.mounted or (), sandbox.settings.volumes
        if had != wanted:
            await remount(vm.channel, had, wanted)
            await self._write(replace(sandbox, snapshot=replace(sandbox.snapshot, mounted=wanted)))

    async def _record_running(self, sandbox: Sandbox, event: Event, vm: Vm) -> None:
        """The user's processes thaw only once this is durable, so a crash can never put them back to the snapshot."""
        sandbox = replace(sandbox, vm=vm.record, instance=new_id())
        await self._host.extension.starting(sandbox)
        now, note = time.time(), f"{'resumed' if event == 'resume' else 'started'} on {sandbox.snapshot.accelerator}"
        running = self._moved(event, sandbox, note, started_at=now, deadline=now + sandbox.timeout_seconds)
        await self._write(running)
        self._vm, self._not_before, self._misses = vm, 0, 0
        if not vm.channel.closed:
            vm.channel.greet()
            vm.wake(self._identity(running))

    async def _attend(self, vm: Vm, sandbox: Sandbox) -> None:
        check = partial(Address(self._mailbox).tell, Check())
        secrets = partial(self._host.accounts.secret_value, sandbox.settings.team)
        with ungrouped():
            await self._nursery.start(vm.attend, sandbox.settings.egress, secrets, check)
            # A guest that has lost its volumes must be told so, or its open files would wait for ever.
            if sandbox.settings.volumes or sandbox.snapshot.mounted is not None:
                granted = {mount.volume_id for mount in sandbox.settings.volumes}
                await vm.serve(Gateway(granted, self._host.volumes.using).serve)

    def _identity(self, sandbox: Sandbox) -> wire.Identity:
        context, settings = sandbox.context, sandbox.settings
        env = context.env | {
            "E2B_SANDBOX": "true",
            "E2B_SANDBOX_ID": sandbox.id,
            "E2B_TEMPLATE_ID": settings.template_id,
        }
        mounts = [wire.Mount(drive.mount_path, drive.sub_path, drive.read_only) for drive in sandbox.snapshot.drives]
        trusted_ca = self._host.vms.network.ca_pem if settings.egress.rules else b""
        return wire.Identity(sandbox.id, env, context.user, context.workdir, mounts, trusted_ca)

    async def _wake_after(self, welcome: Pending[wire.Welcome], vm: Vm) -> None:
        """For a guest that has been running on its own. One that does not answer is woken whenever it gets to it."""
        with trio.move_on_after(self._host.config.guest_answer_secs), suppress(ChannelClosed):
            await welcome.answer()
        if not vm.channel.closed:
            vm.channel.wake(self._identity(self._record))

    async def _check_vm(self) -> None:
        if self._vm is None and self._is_running:
            await self._adopt()
        vm = self._vm
        if vm is None or self._id not in self._host.records.sandboxes:
            return
        if vm.vmm.process.has_ended() or (vm.channel.closed and not vm.channel.breached):
            if self._record.state == "running":
                await self._end(*await _cause_of_death(vm))
            await self._drop_vm()
        elif vm.channel.breached:
            log.warning("starting a new channel", cause=vm.channel.closed)
            await trio.sleep(BREACH_DELAY_SECONDS)
            vm.hang_up("")
            if self._record.state == "running":
                await self._wake_after(vm.channel.greet(after_cut=True), vm)

    async def _drop_vm(self) -> None:
        """For a sandbox that is not running."""
        vm, self._vm = self._vm, None
        sandbox = self._host.records.table.get(self._id)
        if vm:
            await self._host.vms.destroy(vm)
        elif sandbox and sandbox.vm:
            await self._host.vms.remove(sandbox.vm.id, sandbox.vm.pid)
        if sandbox and sandbox.vm:
            await self._write(replace(sandbox, vm=None))

    async def _end(self, reason: Reason, message: str) -> None:
        # The record stays for a while, but not the layers or the settings, which may be secret.
        sandbox = self._record
        remains = replace(
            sandbox,
            snapshot=replace(sandbox.snapshot, disk=(), drives=(), memory=(), device_state=None, context=Context()),
            settings=Settings(team=sandbox.settings.team, template_id=sandbox.settings.template_id),
            context=Context(),
            offer=None,
        )
        await self._write(self._moved("end", remains, f"ended: {message}", ending=Ending(reason, message, time.time())))
        log.info("ended", reason=reason, detail=message)
        if self._vm:
            self._vm.vmm.process.kill()
            self._vm.channel.close(f"the sandbox has ended: {message}")
        if sandbox.state == "running":
            await self._host.extension.stopped(sandbox)

    # Other nodes

    async def _offer(self, snapshot_id: str) -> None:
        sandbox = self._record
        if (sandbox.state, sandbox.snapshot.id) != ("paused", snapshot_id):
            raise Conflict(f"sandbox {self._id!r} was resumed before its upload had ended")
        if not sandbox.offer:  # Durable first, so that after a crash this node does not resume it unasked.
            await self._write(replace(sandbox, offer="begun", offer_id=new_id()))
        if self._record.offer == "begun":
            await self._host.custodian.offer(self._record)
            await self._write(replace(self._record, offer="made"))

    async def _take(self) -> None:
        """Before any change to a paused sandbox. With no offer there is nobody to ask."""
        if not (sandbox := self._record).offer:
            return
        if not await self._host.custodian.take(sandbox):
            await self._end("moved", MOVED)
            raise NotFound(f"sandbox {self._id!r} was not found: {MOVED}")
        await self._write(replace(sandbox, offer=None))

    async def _follow(self) -> None:
        sandbox = self._host.records.table.get(self._id)
        if sandbox and not sandbox.offer and not (sandbox.ending and sandbox.ending.reason == "moved"):
            return
        custody = await self._host.custodian.look_up(self._id)
        if sandbox and not sandbox.ending:
            if self._host.custodian.stands(sandbox, custody):
                if custody and not custody.offer and sandbox.offer == "made":  # Taken here, just before a crash.
                    await self._take()
                return
            await self._end("moved", MOVED)
        if custody and custody.offer:
            await self._drop_vm()
            await self._write(custody.offer)

    # Requests

    async def _pause(self, *, keep_memory: bool, agent_answers: bool = True) -> None:
        vm = self._running_vm("pause")
        with self._host.layers.lease() as lease:
            await vm.stop(flush_disk=not keep_memory, ask_agent=agent_answers)
            snapshot = await self._snapshot(vm, lease, keep_memory=keep_memory, clones=1, carry_on=False)
            await self._host.layers.sync(snapshot.layers)
            paused = self._moved("pause", note="paused", snapshot=snapshot, deadline=time.time())
            await self._write(replace(paused, unresponsive_at_pause=not agent_answers))
        vm.hang_up("the sandbox was paused")
        self._not_before = time.time() + (self._host.config.frozen_secs if keep_memory else 0)
        await self._host.extension.stopped(paused)

    async def _resume(self, seconds: float, *, keep_memory: bool = True) -> None:
        sandbox = self._record
        if sandbox.unresponsive_at_pause and keep_memory:
            raise GuestUnresponsive(
                f"sandbox {self._id!r} did not answer at its deadline, so only its disk was kept; "
                "connect with memory=false to boot it from that"
            )
        await self._take()
        sandbox = replace(self._record, timeout_seconds=seconds, unresponsive_at_pause=False)
        if not keep_memory:
            sandbox = replace(sandbox, snapshot=replace(sandbox.snapshot, memory=(), device_state=None))
        with self._host.quotas.admitting(sandbox):
            if self._vm and sandbox.snapshot.memory:
                try:
                    await self._vm.run()
                    return await self._record_running(sandbox, "resume", self._vm)
                except AgentEnvError as error:  # It is durable, so the frozen VM was only a short cut.
                    log.warning("cannot thaw the frozen VM", error=str(error))
            await self._drop_vm()
            return await self._launch(sandbox, "resume")

    async def _capture(self, lease: Lease, *, keep_memory: bool, clones: int) -> Sandbox:
        vm = self._running_vm("capture")
        with self._host.layers.lease() as own_lease:
            await vm.stop(flush_disk=not keep_memory)
            snapshot = await self._snapshot(vm, own_lease, keep_memory=keep_memory, clones=clones, carry_on=True)
            lease.hold(snapshot.layers)
            # Its next capture compares its memory with the last that was saved.
            latest = snapshot if keep_memory else self._record.snapshot
            await self._write(self._moved("capture", note=f"captured as {snapshot.id}", snapshot=latest))
        return replace(self._record, snapshot=snapshot)

    async def _snapshot(self, vm: Vm, lease: Lease, *, keep_memory: bool, clones: int, carry_on: bool) -> Snapshot:
        sandbox, layers = self._record, self._host.layers
        parent = replace(sandbox.snapshot, context=sandbox.context, extension_params=sandbox.settings.extension_params)
        return await capture(vm, parent, layers, lease, keep_memory=keep_memory, clones=clones, carry_on=carry_on)

    async def _set_timeout(self, seconds: float, *, only_later: bool) -> None:
        changed = self._moved("update", timeout_seconds=seconds, deadline=time.time() + seconds)
        if not only_later or changed.deadline > self._record.deadline:
            await self._write(changed)

    async def _set_retention(self, seconds_max: int | None) -> None:
        """For a paused sandbox the time counts from now."""
        await self._take()
        sandbox = self._record
        settings = replace(
            sandbox.settings, lifecycle=replace(sandbox.settings.lifecycle, paused_seconds_max=seconds_max)
        )
        deadline = time.time() if sandbox.state == "paused" else sandbox.deadline
        await self._write(self._moved("retain", settings=settings, deadline=deadline))

    async def _patch_params(self, patch: Params) -> Params:
        params = await self._host.extension.patch(self._moved("update"), patch)
        await self._write(self._moved("update", settings=replace(self._record.settings, extension_params=params)))
        return params

    async def _set_egress(self, policy: Policy) -> None:
        vm, old = self._running_vm("update"), self._record.settings
        await vm.egress.update(policy)
        try:
            await self._write(self._moved("update", note="network updated", settings=replace(old, egress=policy)))
        except AgentEnvError:
            await vm.egress.update(old.egress)
            raise
        if policy.rules:  # The guest must now trust the authority that signs for those hosts.
            vm.channel.wake(self._identity(self._record), set_clock=False)

    async def _open_guest(self, *, may_resume: bool) -> Channel:
        sandbox = self._record
        if sandbox.state == "paused":
            if not (may_resume and sandbox.settings.lifecycle.auto_resume and sandbox.snapshot.memory):
                raise NotFound(f"sandbox {self._id!r} was not found among the running ones: it is paused")
            await self._resume(max(sandbox.timeout_seconds, self._host.config.auto_resume_min_sandbox_timeout_secs))
        assert self._vm
        return self._vm.channel

    # Time

    async def _end_if_past_retention(self) -> None:
        """If this fails, the caretaker's next round asks again."""
        sandbox = self._host.records.sandboxes.get(self._id)
        if sandbox and sandbox.is_past_retention(time.time(), self._host.expiry_seconds):
            await self._take()
            await self._end("retention", "it stayed paused for longer than it was to be kept")

    def _alarm(self) -> float:
        if not (self._vm or self._is_running):
            return math.inf
        deadline = self._record.deadline if self._vm and self._is_running else 0
        return trio.current_time() + max(deadline, self._not_before) - time.time()

    async def _on_alarm(self) -> None:
        try:
            if not self._is_running:
                await self._drop_vm()
            elif time.time() < self._record.deadline:
                await self._check_vm()
            else:
                await self._expire()
            self._misses = 0
        except AgentEnvError as error:
            log.error("cannot act on a sandbox in time", error=str(error))
            self._misses += 1
            self._not_before = time.time() + min(RETRY_SECONDS, self._host.config.guest_answer_secs)

    async def _expire(self) -> None:
        """A busy host can make anything seem silent for a while, but silence must not outlast the deadline for ever."""
        lifecycle, patience_is_over = self._record.settings.lifecycle, self._misses >= MISSES_MAX
        if lifecycle.on_timeout == "kill":
            return await self._end("deadline", "its timeout ran out")
        try:
            await self._handle(Pause(lifecycle.keep_memory))
        except (AgentSilent, ChannelClosed):
            if not patience_is_over:
                raise
            await self._pause(keep_memory=False, agent_answers=False)
        except Silent:
            if not patience_is_over:
                raise
            await self._end("host_fault", "its VMM had stopped answering when its timeout ran out")
        return None


async def _cause_of_death(vm: Vm) -> tuple[Reason, str]:
    with trio.move_on_after(5):
        if await vm.vmm.guest_shut_down():
            panic = re.search(r"Kernel panic[^\r\n]{0,200}", vm.console())
            return "guest_shutdown", f"its guest stopped: {panic[0]}" if panic else "its guest rebooted or powered off"
    return "host_fault", "its VMM ended unexpectedly"
