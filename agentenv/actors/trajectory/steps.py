"""Taking steps and going back to them. A sandbox has an actor for that while there is something to do."""

import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import assert_never

import structlog
import trio
from msgspec.structs import replace

from agentenv.actors.quotas import Quotas
from agentenv.actors.records import Records
from agentenv.actors.sandbox import Capture, Kill, OpenGuest, Rollback, SandboxMessage
from agentenv.actors.storage.layer import Layers
from agentenv.actors.storage.leases import Lease
from agentenv.actors.trajectory.trees import (
    KEPT_MAX,
    METADATA_KEY,
    Add,
    AnnounceRollback,
    Command,
    Kind,
    Prune,
    Step,
    Trees,
    snapshot_of,
    steps_kept,
)
from agentenv.errors import AgentEnvError, Busy, Conflict, Silent
from agentenv.guest import wire
from agentenv.model import Context, Origin, Pins, Sandbox, Snapshot, new_id
from agentenv.storage.database import Database
from agentenv.supervisor import Address, Exit, Mailbox, Message, Restarts, Supervisor
from agentenv.tasks import in_thread, within

COMMANDS_MAX = 256  # Listed in one step.
COMMAND_CHARACTERS_MAX = 4096
PIN_SECONDS_MAX = 60
RELATIVES_SECONDS_MAX = 5  # That a listing waits for their steps, since one of them may hang.

log = structlog.get_logger()


class CatchUp(Message["RecorderMessage", None], frozen=True):
    """Answered once the checkpoints that are owed have been stored, or have failed."""


class Checkpoint(Message["RecorderMessage", Step], frozen=True):
    kind: Kind
    label: str | None = None
    clones: int = 0


class GoBack(Message["RecorderMessage", Step], frozen=True):
    number: int | None  # By default to the head.


RecorderMessage = CatchUp | Checkpoint | GoBack


class _Backlog:
    """What a sandbox has done since its last step. It is kept outside the actor, which comes and goes."""

    def __init__(self, *, is_postponed: bool) -> None:
        self.commands: list[Command] = []
        self.is_postponed = is_postponed  # A checkpoint is owed as soon as the guest runs.
        self.wanted = self.tried = 0
        self._progress = trio.Event()

    def mark_tried(self, wanted: int) -> None:
        self.tried = max(self.tried, wanted)
        self._progress.set()
        self._progress = trio.Event()

    async def wait(self) -> None:
        wanted = self.wanted
        while self.tried < wanted:
            await self._progress.wait()


class Steps:
    def __init__(
        self,
        tree: Supervisor,
        database: Database,
        records: Records,
        quotas: Quotas,
        layers: Layers,
        sandbox: Callable[[str], Address[SandboxMessage]],
        check_room: Callable[[], None],
    ) -> None:
        self._records, self._quotas, self._layers = records, quotas, layers
        self._sandbox, self._check_room = sandbox, check_room
        self._backlogs: dict[str, _Backlog] = {}
        self._recorders = Supervisor(restarts=Restarts(then="abandon"))
        self.trees = Trees(database, records, layers)
        self.keeper = tree.child("step-trees", self.trees.run)
        tree.child("step-recorders", self._recorders)

    def recorder(self, sandbox_id: str) -> Address[RecorderMessage]:
        """Starts the actor if need be, so use the address at once."""
        return self._recorders.child(sandbox_id, partial(self._record, sandbox_id))

    # What traffic and the node report

    def is_automatic(self, sandbox_id: str) -> bool:
        return self._backlog(sandbox_id) is not None

    def note_command(self, sandbox_id: str, pid: int, text: str | None, exit_code: int | None) -> None:
        """Comes before its client hears of its end. The text is None if that client only follows it."""
        if not (backlog := self._backlog(sandbox_id)):
            return
        if text is None and exit_code is not None:
            text = self._left_running(sandbox_id, backlog, pid)
        if text is not None:
            if len(backlog.commands) < COMMANDS_MAX:
                backlog.commands.append(Command(pid, text[:COMMAND_CHARACTERS_MAX], exit_code))
            self._want_checkpoint(sandbox_id, backlog)

    async def settle(self, sandbox_id: str) -> None:
        """Comes before a request touches the guest, so that its effects belong to the next step."""
        if backlog := self._backlog(sandbox_id):
            if backlog.is_postponed:
                self._want_checkpoint(sandbox_id, backlog)
            await backlog.wait()

    def note_exit(self, end: Exit) -> None:
        """Of a sandbox's actor."""
        if (sandbox := self._records.table.get(end.name)) and sandbox.ending:
            self._backlogs.pop(sandbox.id, None)
            self._prune_soon(sandbox.root)

    # For requests

    async def catch_up(self, sandbox_id: str) -> Sandbox:
        """Afterwards `trees` shows every command that a client has seen end."""
        if sandbox_id in self._recorders or self._backlog(sandbox_id):
            await self.settle(sandbox_id)
            await self.recorder(sandbox_id).ask(CatchUp())
        return self._records.find(sandbox_id)

    async def tidy_tree(self, sandbox_id: str) -> Sandbox:
        """As `catch_up`, for its relatives too, and with retention applied."""
        sandbox = await self.catch_up(sandbox_id)
        with trio.move_on_after(RELATIVES_SECONDS_MAX):
            for each in self._records.family(sandbox.root):
                if each.id in self._recorders:
                    await self.recorder(each.id).ask(CatchUp())
        if sandbox.root in self.trees.untidy:
            await self.keeper.ask(Prune(sandbox.root))
        return sandbox

    async def state(self, sandbox_id: str, number: int | None, lease: Lease) -> Step:
        """That step, or one for the present that is not stored. `lease` holds its layers."""
        sandbox = await self.catch_up(sandbox_id)
        if number is not None:
            step = self.trees.find(sandbox, number)
            lease.hold(snapshot_of(step, sandbox).layers)
            return step
        return self._new_step(sandbox, "manual", await self._capture(sandbox_id, lease))

    async def branch(self, sandbox_id: str, number: int | None, clones: int, pins: Pins, lease: Lease) -> Sandbox:
        """The record for forks to copy, with their snapshot and origin. `lease` holds the layers."""
        sandbox, step = await self.catch_up(sandbox_id), None
        if number is not None:
            step = self.trees.find(sandbox, number)
        elif self.trees.head(sandbox):
            step = await self.recorder(sandbox_id).ask(Checkpoint("fork", clones=clones))
        if step:
            sandbox = replace(sandbox, snapshot=snapshot_of(step, sandbox))
            lease.hold(sandbox.snapshot.layers)
        else:
            sandbox = await self._sandbox(sandbox_id).ask(Capture(lease, clones=clones))
        parent = step.sandbox_id if step else sandbox.id
        return replace(sandbox, origin=Origin(sandbox.root, parent, step.id if step else None, time.time(), pins))

    async def confirm_pins(self, fork: Sandbox) -> Sandbox:
        """A fork that only seemed repeatable would be worse than none, so it is ended."""
        if fork.pins == Pins():
            return fork
        try:
            with within(PIN_SECONDS_MAX, lambda: Silent("the fork's agent did not confirm its clock and seed")):
                channel = await self._sandbox(fork.id).ask(OpenGuest())
                if not (await channel.call(wire.Measure(), wire.Usage)).is_pinned:
                    raise Conflict(
                        "the guest cannot pin its clock or seed; if its template is from an older release, rebuild it"
                    )
        except AgentEnvError:
            await self._sandbox(fork.id).ask(Kill())
            raise
        return fork

    def _backlog(self, sandbox_id: str) -> _Backlog | None:
        """None unless the sandbox takes a checkpoint after each command."""
        if sandbox_id not in self._backlogs:
            sandbox = self._records.sandboxes.get(sandbox_id)
            if sandbox and METADATA_KEY in sandbox.settings.metadata and steps_kept(sandbox.settings.metadata):
                self._backlogs[sandbox_id] = _Backlog(is_postponed=not self.trees.head(sandbox))
        return self._backlogs.get(sandbox_id)

    def _left_running(self, sandbox_id: str, backlog: _Backlog, pid: int) -> str | None:
        """The text of the latest command with that pid, unless its end has been listed."""
        steps = self.trees.ancestry(self.trees.head(self._records.table[sandbox_id]))
        for commands in itertools.chain([backlog.commands], (step.commands for step in steps)):
            for command in reversed(commands):
                if command.pid == pid:
                    return command.text if command.exit_code is None else None
        return None

    def _prune_soon(self, root: str) -> None:
        if root in self.trees:
            self.trees.untidy.add(root)
            with suppress(Busy):  # Then it is awake already.
                self.keeper.tell(Prune())

    def _want_checkpoint(self, sandbox_id: str, backlog: _Backlog) -> None:
        backlog.is_postponed = False
        backlog.wanted += 1
        with suppress(Busy):  # It looks at the backlog before any message.
            self.recorder(sandbox_id).tell(CatchUp())

    # The actor

    async def _record(self, sandbox_id: str, mailbox: Mailbox[RecorderMessage]) -> None:
        structlog.contextvars.bind_contextvars(sandbox=sandbox_id)
        backlog = self._backlog(sandbox_id) or _Backlog(is_postponed=False)
        try:
            while len(mailbox):
                await mailbox.answer_next(partial(self._handle, sandbox_id, backlog))
        finally:
            backlog.mark_tried(backlog.wanted)  # However this ends, no request may wait for it.

    async def _handle(self, sandbox_id: str, backlog: _Backlog, message: RecorderMessage) -> Step | None:
        if backlog.tried < backlog.wanted:
            await self._take_owed(sandbox_id, backlog)
        match message:
            case CatchUp():
                return None
            case Checkpoint(kind, label, clones):
                return await self._take(self._records.find(sandbox_id), backlog, kind, label, clones)
            case GoBack(number):
                return await self._go_back(self._records.find(sandbox_id), backlog, number)
            case _:
                assert_never(message)

    async def _take_owed(self, sandbox_id: str, backlog: _Backlog) -> None:
        """If it fails, the commands are listed in the next step."""
        wanted = backlog.wanted
        try:
            taker = self._records.find(sandbox_id)
            await self._take(taker, backlog, "command" if backlog.commands or self.trees.head(taker) else "start")
        except AgentEnvError as error:
            if sandbox := self._records.sandboxes.get(sandbox_id):
                backlog.is_postponed = sandbox.state == "paused"
                if not backlog.is_postponed:
                    log.warning("cannot take a checkpoint", error=str(error))
        finally:
            backlog.mark_tried(wanted)

    async def _take(
        self, sandbox: Sandbox, backlog: _Backlog, kind: Kind, label: str | None = None, clones: int = 0
    ) -> Step:
        wanted, commands, head = backlog.wanted, tuple(backlog.commands), self.trees.head(sandbox)
        if kind == "manual":
            self._check_manual_count(sandbox)
        if kind != "start":
            self._quotas.check_checkpoints(sandbox.settings.team, self.trees.kept_bytes)
        snapshot = sandbox.snapshot
        earlier = (head.snapshot if head else None) or snapshot
        with self._layers.lease(snapshot.layers) as lease:
            # No request has touched it yet, so what it started from will do, unless it then booted or mounted.
            if not (kind == "start" and snapshot.memory and snapshot.mounted is None):
                snapshot = await self._capture(sandbox.id, lease, clones)
            backlog.mark_tried(wanted)  # Requests need not wait for the disk.
            step = replace(self._new_step(sandbox, kind, snapshot), label=label, commands=commands)
            await self._layers.sync(snapshot.layers)
            size = await in_thread(_size_bytes, self._layers.paths(set(snapshot.layers) - set(earlier.layers)))
            step = await self.keeper.ask(Add(replace(step, size_bytes=size)))
        del backlog.commands[: len(commands)]
        backlog.is_postponed = False
        return step

    async def _capture(self, sandbox_id: str, lease: Lease, clones: int = 0) -> Snapshot:
        self._check_room()
        try:
            return (await self._sandbox(sandbox_id).ask(Capture(lease, clones=clones))).snapshot
        except Conflict:
            sandbox = self._records.find(sandbox_id)
            if clones or sandbox.state != "paused" or not sandbox.snapshot.memory:
                raise
            lease.hold(sandbox.snapshot.layers)  # Its pause is exactly its state.
            return sandbox.snapshot

    def _check_manual_count(self, sandbox: Sandbox) -> None:
        steps = self.trees.steps(sandbox.root)
        if (
            sum(1 for each in steps if (each.sandbox_id, each.kind) == (sandbox.id, "manual") and each.snapshot)
            >= KEPT_MAX
        ):
            raise Conflict(f"sandbox {sandbox.id!r} already has {KEPT_MAX} manual checkpoints; delete some")

    def _new_step(self, sandbox: Sandbox, kind: Kind, snapshot: Snapshot) -> Step:
        head = self.trees.head(sandbox)
        return Step(
            id=new_id(),
            parent=head.id if head else None,
            root=sandbox.root,
            sandbox_id=sandbox.id,
            origin=sandbox.origin,
            kind=kind,
            created_at=time.time(),
            snapshot=replace(snapshot, context=Context(), extension_params={}),  # They may be large, and secret.
        )

    async def _go_back(self, sandbox: Sandbox, backlog: _Backlog, number: int | None) -> Step:
        step = self.trees.head(sandbox) if number is None else self.trees.find(sandbox, number)
        if not step:
            raise Conflict(f"sandbox {sandbox.id!r} has no checkpoint; take one, or create it with {METADATA_KEY}")
        snapshot = snapshot_of(step, sandbox)
        try:
            with self._layers.lease(snapshot.layers):
                await self.keeper.ask(AnnounceRollback(sandbox, step))
                await self._sandbox(sandbox.id).ask(Rollback(snapshot))
        finally:
            # Also if it failed only afterwards, as in mounting its volumes.
            if self._records.sandboxes.get(sandbox.id, sandbox).rollbacks > sandbox.rollbacks:
                backlog.commands.clear()  # What ended meanwhile has been undone.
                backlog.is_postponed = False
                backlog.mark_tried(backlog.wanted)
                self._prune_soon(sandbox.root)
        return step


def _size_bytes(layers: list[Path]) -> int:
    return sum(layer.stat().st_blocks * 512 for layer in layers)
