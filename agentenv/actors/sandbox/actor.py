"""An actor for each sandbox. It takes requests one at a time, and is the only writer of its sandbox's record.

It starts by making the world agree with the record, so a first start, its own restart and the server's are one path.
A paused sandbox with no VM needs no actor: this one then returns, and the next request starts another.
"""

import math
import time
import uuid
from functools import partial
from typing import assert_never

import structlog
import trio
from msgspec.structs import replace

from agentenv.actors.density.activity import is_at_rest
from agentenv.actors.extension import Params
from agentenv.actors.sandbox import (
    Capture,
    Check,
    Connect,
    Drain,
    Follow,
    Kill,
    Offer,
    OpenGuest,
    PatchParams,
    Pause,
    Rollback,
    SandboxMessage,
    SetEgress,
    SetRetention,
    SetTimeout,
    Sink,
    Start,
    Sunk,
)
from agentenv.actors.sandbox.handover import Handover
from agentenv.actors.sandbox.ledger import Ledger
from agentenv.actors.sandbox.machine import Host, SandboxVm
from agentenv.actors.storage.leases import Lease
from agentenv.errors import AgentEnvError, AgentSilent, GuestUnresponsive, NotFound, Silent
from agentenv.guest import wire
from agentenv.model import Sandbox, Snapshot
from agentenv.net.policy import Policy
from agentenv.supervisor import Address, Mailbox
from agentenv.vmm.channel import Channel, ChannelClosed

RETRY_SECONDS = 10  # After a deadline that could not be acted on.
ROOM_POLL_SECONDS = 0.25
MISSES_MAX = 3

log = structlog.get_logger()


async def run_sandbox(host: Host, sandbox_id: str, mailbox: Mailbox[SandboxMessage]) -> None:
    structlog.contextvars.bind_contextvars(sandbox=sandbox_id)
    with host.layers.lease() as lease:
        async with trio.open_nursery() as nursery:
            await _Actor(host, Ledger(host.records, sandbox_id, lease), mailbox, nursery).run()
            nursery.cancel_scope.cancel()


class _Actor:
    def __init__(self, host: Host, ledger: Ledger, mailbox: Mailbox[SandboxMessage], nursery: trio.Nursery) -> None:
        self._host, self._ledger, self._mailbox, self._id = host, ledger, mailbox, ledger.id
        self._machine = SandboxVm(host, ledger, nursery, partial(Address(mailbox).tell, Check()))
        self._handover = Handover(host.custodian, ledger, self._machine)
        self._misses = 0  # Pauses at its deadline, in a row, that met silence.
        self._not_before = 0.0  # When to drop a frozen VM, or to try the deadline again.

    async def run(self) -> None:
        ledger, machine = self._ledger, self._machine
        try:
            if not ledger.is_awake:  # If it is, the alarm goes off at once and adopts its VM.
                await machine.drop()
            while machine.vm or ledger.is_running or len(self._mailbox):
                if not await self._mailbox.answer_next(self._handle, until=self._alarm()):
                    await self._on_alarm()
                if not ledger.live:  # After the reply, which need not wait for it.
                    await machine.drop()
        finally:
            machine.let_go("the sandbox's actor is restarting")

    async def _handle(self, message: SandboxMessage) -> object:
        if not isinstance(message, Kill):
            await self._machine.check()
        if isinstance(message, Check | Connect | OpenGuest | Rollback):  # The caretaker's round may come too late.
            await self._end_if_overdue()
        try:
            return await self._dispatch(message)
        except AgentEnvError:
            await self._machine.recover()
            if self._ledger.stored and not isinstance(message, Follow):
                self._host.records.find(self._id)  # If it has just ended, that is the cause to give.
            raise

    async def _dispatch(self, message: SandboxMessage) -> object:
        if isinstance(message, SetTimeout | SetEgress | PatchParams | Capture):
            await self._resume_if_drained()
        match message:
            case Start(new, clones, popular):
                if not self._ledger.stored:
                    self._host.admission.check_open()
                    with self._host.quotas.admitting(new):
                        await self._machine.launch(new, "started", clones=clones, popular=popular)
                return self._ledger.record
            case Pause(keep_memory):
                await self._pause(keep_memory=keep_memory)
            case Connect(seconds, keep_memory):
                await self._resume_if_drained()
                if paused := self._ledger.record.state == "paused":
                    await self._resume(seconds, keep_memory=keep_memory)
                else:
                    await self._set_timeout(seconds, only_later=True)
                return self._ledger.record, paused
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
            case Rollback(snapshot):
                with self._host.activity.using(self._id):  # It may wait for memory, so it cannot be asked for any.
                    return await self._roll_back(snapshot)
            case OpenGuest(may_resume):
                return await self._open_guest(may_resume=may_resume)
            case Sink(even_if_busy):
                return await self._sink(even_if_busy=even_if_busy)
            case Drain():
                return await self._drain()
            case Kill():
                await self._handover.take()
                await self._machine.end("killed", "it was killed")
            case Offer(snapshot_id):
                await self._handover.offer(snapshot_id)
            case Follow():
                await self._handover.follow()
            case Check():
                pass
            case _:
                assert_never(message)
        return None

    # Pausing and resuming

    async def _pause(self, *, keep_memory: bool, agent_answers: bool = True, drained_until: float = 0) -> None:
        ledger, machine = self._ledger, self._machine
        if ledger.record.is_drained(time.time()) and keep_memory:  # To its client it was still running.
            await self._handover.take()
            return await ledger.write(replace(ledger.record, drained_until=0))
        await self._resume_if_drained()
        ledger.moved("pause")
        if not keep_memory:  # Only the guest can make its disk whole.
            await self._wake()
        before, snapshot = ledger.record, ledger.record.snapshot
        with self._host.layers.lease() as lease:
            if before.is_awake:
                snapshot = await machine.snapshot(
                    lease, keep_memory=keep_memory, carry_on=False, ask_agent=agent_answers
                )
            note = "paused to drain its node" if drained_until else "paused"
            paused = ledger.moved("pause", note=note, snapshot=snapshot, deadline=time.time(), parked=None)
            await ledger.write(replace(paused, unresponsive_at_pause=not agent_answers, drained_until=drained_until))
        self._misses, self._not_before = 0, time.time() + (self._host.config.frozen_secs if keep_memory else 0)
        if machine.vm and before.is_awake:
            if keep_memory:
                machine.vm.note_saved()
            machine.vm.hang_up("the sandbox was paused")
            await self._host.extension.stopped(paused)
        return None

    async def _resume(self, seconds: float, *, keep_memory: bool = True, snapshot: Snapshot | None = None) -> None:
        """With `snapshot`, it is a rollback."""
        if self._ledger.record.unresponsive_at_pause and keep_memory and not snapshot:
            raise GuestUnresponsive(
                f"sandbox {self._id!r} did not answer at its deadline, so only its disk was kept; "
                "connect with memory=false to boot it from that"
            )
        self._host.admission.check_open()
        with self._host.quotas.admitting(self._ledger.record):
            await self._handover.take()
            sandbox = replace(self._ledger.record, timeout_seconds=seconds, unresponsive_at_pause=False)
            if snapshot:
                sandbox = _rolled_back(sandbox, snapshot)
            elif not keep_memory:
                sandbox = replace(sandbox, snapshot=replace(sandbox.snapshot, memory=(), device_state=None))
            self._not_before = 0
            if snapshot or not await self._machine.thaw(sandbox):
                await self._machine.drop()
                await self._machine.launch(sandbox, "resume")

    def _unasked_timeout(self) -> float:
        """For a resume whose request names none. The last one may have been next to nothing, to make it pause."""
        return max(self._ledger.record.timeout_seconds, self._host.config.auto_resume_min_sandbox_timeout_secs)

    async def _drain(self) -> bool:
        if was_running := self._ledger.is_running:
            await self._pause(keep_memory=True, drained_until=self._ledger.record.deadline)
        await self._machine.drop()
        return was_running

    async def _resume_if_drained(self) -> None:
        sandbox, now = self._ledger.record, time.time()
        if sandbox.is_drained(now):
            await self._resume(sandbox.drained_until - now)

    # Parking

    async def _sink(self, *, even_if_busy: bool) -> Sunk | None:
        ledger, machine = self._ledger, self._machine
        if not machine.vm:
            return None
        if not ledger.is_awake:
            await machine.drop()
            return "dropped"
        if not (even_if_busy or (self._is_unused() and await is_at_rest(machine.vm.channel) and self._is_unused())):
            return None
        outcome: Sunk = "spilled" if even_if_busy else "parked"
        with self._host.layers.lease() as lease:
            snapshot = await machine.snapshot(lease, keep_memory=True, carry_on=False)
            parked = ledger.moved("update", note=f"{outcome} to free memory", snapshot=snapshot, parked=outcome)
            await ledger.write(parked)
        await machine.drop("the node was out of memory, so the sandbox's went to disk; it carries on")
        await self._host.extension.stopped(parked)
        log.info(outcome)
        return outcome

    def _is_unused(self) -> bool:
        return self._host.activity.idle_seconds(self._id) >= self._host.config.park_after_idle_secs

    async def _wake(self) -> None:
        if (sandbox := self._ledger.record).parked:
            await self._machine.drop()
            await self._machine.launch(replace(sandbox, vm=None), "wake")

    async def _open_guest(self, *, may_resume: bool) -> Channel:
        if may_resume:
            await self._resume_if_drained()
            await self._wake()
            sandbox = self._ledger.record
            if sandbox.state == "paused" and sandbox.settings.lifecycle.auto_resume and sandbox.snapshot.memory:
                await self._resume(self._unasked_timeout())
        if not (self._ledger.record.is_awake and self._machine.vm):
            raise NotFound(f"sandbox {self._id!r} was not found among the running ones: it is paused")
        if may_resume:
            self._host.activity.note(self._id)
        return self._machine.vm.channel

    # Snapshots

    async def _capture(self, lease: Lease, *, keep_memory: bool, clones: int) -> Sandbox:
        ledger = self._ledger
        sandbox = ledger.moved("capture")
        if sandbox.parked and keep_memory:  # It has not changed since it was saved.
            lease.hold(sandbox.snapshot.layers)
            copy = replace(sandbox.snapshot, id=str(uuid.uuid4()), parent=sandbox.snapshot.id, created_at=time.time())
            return replace(sandbox, snapshot=sandbox.with_settings(copy))
        await self._wake()
        if not sandbox.settings.team and self._machine.vm:  # A builder: what runs now is the template's own.
            self._machine.vm.channel.tell(wire.Settle())
        with self._host.layers.lease() as own_lease:
            snapshot = await self._machine.snapshot(own_lease, keep_memory=keep_memory, clones=clones, carry_on=True)
            lease.hold(snapshot.layers)
            # Its next capture compares its memory with the last that was saved.
            latest = snapshot if keep_memory else ledger.record.snapshot
            await ledger.write(ledger.moved("capture", note=f"captured as {snapshot.id}", snapshot=latest))
        if keep_memory and self._machine.vm:
            self._machine.vm.note_saved()
        self._host.merger.look_ahead(snapshot)
        return replace(ledger.record, snapshot=snapshot)

    async def _roll_back(self, snapshot: Snapshot) -> Sandbox:
        await self._resume_if_drained()
        sandbox = self._ledger.record
        if sandbox.state == "paused":
            await self._resume(self._unasked_timeout(), snapshot=snapshot)
        else:
            await self._machine.launch(_rolled_back(sandbox, snapshot), "rollback")
        return self._ledger.record

    # Settings

    async def _set_timeout(self, seconds: float, *, only_later: bool) -> None:
        changed = self._ledger.moved("update", timeout_seconds=seconds, deadline=time.time() + seconds)
        if not only_later or changed.deadline > self._ledger.record.deadline:
            await self._ledger.write(changed)
            self._misses = 0

    async def _set_retention(self, seconds_max: int | None) -> None:
        """For a paused sandbox the time counts from now."""
        await self._handover.take()
        sandbox = self._ledger.record
        settings = replace(
            sandbox.settings, lifecycle=replace(sandbox.settings.lifecycle, paused_seconds_max=seconds_max)
        )
        deadline = time.time() if sandbox.state == "paused" else sandbox.deadline
        await self._ledger.write(self._ledger.moved("retain", settings=settings, deadline=deadline))

    async def _patch_params(self, patch: Params) -> Params:
        ledger = self._ledger
        params = await self._host.extension.patch(ledger.moved("update"), patch)
        await ledger.write(ledger.moved("update", settings=replace(ledger.record.settings, extension_params=params)))
        return params

    async def _set_egress(self, policy: Policy) -> None:
        vm, old = self._machine.vm, self._ledger.record.settings
        changed = self._ledger.moved("update", note="network updated", settings=replace(old, egress=policy))
        if not vm:  # It is parked, and gets the policy when it wakes.
            return await self._ledger.write(changed)
        await vm.egress.update(policy)
        try:
            await self._ledger.write(changed)
        except AgentEnvError:
            await vm.egress.update(old.egress)
            raise
        if policy.rules:  # The guest must now trust the authority that signs for those hosts.
            vm.channel.wake(self._machine.identity(changed), set_clock=False)
        return None

    # Time

    async def _end_if_overdue(self) -> None:
        """If this fails, the caretaker's next round asks again."""
        sandbox = self._ledger.live
        if sandbox and (reason := sandbox.overdue(time.time(), self._host.expiry_seconds)):
            await self._handover.take()
            too_long = "it stayed paused for longer than it was to be kept"
            await self._machine.end(reason, too_long if reason == "retention" else "its timeout ran out")

    def _alarm(self) -> float:
        sandbox, has_vm = self._ledger.live, self._machine.vm is not None
        if not (has_vm or self._ledger.is_running):
            return math.inf
        is_settled = sandbox and (sandbox.parked == "parked" or (sandbox.is_awake and has_vm))
        deadline = sandbox.deadline if sandbox and is_settled else 0
        return trio.current_time() + max(deadline, self._not_before) - time.time()

    async def _on_alarm(self) -> None:
        try:
            if not self._ledger.is_running:
                await self._machine.drop()
            elif time.time() >= self._ledger.record.deadline:
                await self._expire()
            elif self._ledger.record.parked != "spilled":
                await self._machine.check()
            elif self._host.admission.could_wake_one:  # It has work to do, whether or not a request comes.
                await self._wake()
            else:  # Not in the queue, where it would hear of no kill, drain or deadline.
                self._not_before = time.time() + ROOM_POLL_SECONDS
        except AgentEnvError as error:
            log.error("cannot act on a sandbox in time", error=str(error))
            self._not_before = time.time() + min(RETRY_SECONDS, self._host.config.guest_answer_secs)

    async def _expire(self) -> None:
        """A busy host can make anything seem silent for a while, but silence must not outlast the deadline for ever."""
        lifecycle = self._ledger.record.settings.lifecycle
        if lifecycle.on_timeout == "kill":
            if self._ledger.record.parked == "spilled":
                return await self._machine.end("host_fault", "its timeout ran out while its work waited for memory")
            return await self._machine.end("deadline", "its timeout ran out")
        began = trio.current_time()
        try:
            await self._handle(Pause(lifecycle.keep_memory))
        except (Silent, ChannelClosed) as error:
            if self._host.activity.was_held_since(self._id, began):  # It had no fair chance to answer.
                raise
            self._misses = self._misses + 1 if self._host.admission.guests_may_run() else 0
            if self._misses <= MISSES_MAX:
                raise
            if isinstance(error, AgentSilent | ChannelClosed):
                await self._pause(keep_memory=False, agent_answers=False)
            else:
                await self._machine.end("host_fault", "its VMM had stopped answering when its timeout ran out")
        return None


def _rolled_back(sandbox: Sandbox, snapshot: Snapshot) -> Sandbox:
    return replace(sandbox, snapshot=snapshot, rollbacks=sandbox.rollbacks + 1)
