"""The actor that owns the stored steps of every tree: a sandbox, its forks and theirs."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, assert_never

import structlog
import trio
from msgspec import Struct
from msgspec.structs import replace

from agentenv.actors.records import Records
from agentenv.actors.storage.layer import Layers
from agentenv.errors import AgentEnvError, Conflict, Invalid, NotFound
from agentenv.model import Origin, Sandbox, Snapshot
from agentenv.storage.database import Database, Table
from agentenv.supervisor import Mailbox, Message

METADATA_KEY = "agentenv.checkpoints"
KEPT_DEFAULT = 50
KEPT_MAX = 1000
LISTED_MAX = 10_000  # Of one tree. Past this, the oldest that cannot be restored are not even listed.
PRUNE_DELAY_SECONDS = 1  # So that a burst of steps or kills costs one pass.
RETRY_SECONDS = 10

Kind = Literal["start", "command", "manual", "fork"]

log = structlog.get_logger()


class Command(Struct, frozen=True):
    pid: int
    text: str
    exit_code: int | None  # None if it was still running.


class Step(Struct, frozen=True, kw_only=True):
    """Stored. Only `number` is shown, but that is unique only within one tree on one node."""

    version: Literal[1] = 1
    id: str
    number: int = -1
    parent: str | None
    root: str
    sandbox_id: str
    origin: Origin | None  # Of that sandbox.
    kind: Kind
    label: str | None = None
    created_at: float
    commands: tuple[Command, ...] = ()
    size_bytes: int = 0
    snapshot: Snapshot | None  # Durable, and without its context. None once nothing needs it.


class _Return(Struct, frozen=True):
    """Stored: a sandbox's last rollback, before it is tried. The sandbox's own record says whether it happened."""

    step: str
    after: int  # The newest number in the tree at that time.
    rollbacks: int = 0  # The sandbox's count once it has happened.
    otherwise: str | None = None  # The head until then.
    version: Literal[1] = 1


class Add(Message["TreesMessage", Step], frozen=True):
    """Number the step and make it its sandbox's head. The asker holds a lease on its layers."""

    step: Step


class AnnounceRollback(Message["TreesMessage", None], frozen=True):
    """The step becomes the sandbox's head with the commit that records its next rollback, so no crash parts the two."""

    sandbox: Sandbox
    step: Step


class Free(Message["TreesMessage", None], frozen=True):
    step: Step


class Prune(Message["TreesMessage", None], frozen=True):
    """Free what nothing needs: in this tree now, or with no root in all untidy ones soon."""

    root: str | None = None


TreesMessage = Add | AnnounceRollback | Free | Prune


def steps_kept(metadata: dict[str, str]) -> int:
    """How many automatic checkpoints the metadata asks to keep. With 0, none is taken."""
    value = metadata.get(METADATA_KEY, "false").strip().lower()
    if value in ("true", "false"):
        return KEPT_DEFAULT if value == "true" else 0
    if not (value.isascii() and value.isdigit() and len(value) < 10 and int(value) <= KEPT_MAX):
        raise Invalid(f"the metadata {METADATA_KEY} must be true, false, or how many to keep, up to {KEPT_MAX}")
    return int(value)


class Trees:
    """Anyone may read; only the actor writes. It holds a lease for each step that has a snapshot."""

    def __init__(self, database: Database, records: Records, layers: Layers) -> None:
        self._records, self._layers = records, layers
        self._table = Table(database, "steps", Step)
        self._returns = Table(database, "step_returns", _Return)
        self._trees: dict[str, dict[int, Step]] = {}  # By root and number, oldest first.
        self._latest: dict[str, str] = {}  # The last step that each sandbox took.
        self._kept_bytes: Counter[str] = Counter()  # By root, of the steps that can be restored.
        for step in self._table.all():
            self._index(step)
            self._latest[step.sandbox_id] = step.id
        self.untidy = set(self._trees)  # The roots of those that may have steps to free.

    def __contains__(self, root: str) -> bool:
        return root in self._trees

    def get(self, step_id: str | None) -> Step | None:
        return self._table.get(step_id or "")

    def steps(self, root: str) -> list[Step]:
        return list(self._trees.get(root, {}).values())

    def kits(self) -> set[str]:
        return {step.snapshot.kit for step in self._table.all() if step.snapshot}

    def kept_bytes(self, team: str) -> int:
        families = ((self._records.family(root), size) for root, size in self._kept_bytes.items())
        return sum(size for family, size in families if family and family[0].settings.team == team)

    def head(self, sandbox: Sandbox) -> Step | None:
        """The step that the sandbox's present state comes from."""
        latest, last_return = self.get(self._latest.get(sandbox.id)), self._returns.get(sandbox.id)
        if last_return and not (latest and latest.number > last_return.after):
            has_happened = self._records.table.get(sandbox.id, sandbox).rollbacks >= last_return.rollbacks
            return self.get(last_return.step if has_happened else last_return.otherwise)
        return latest or self.get(sandbox.origin.step if sandbox.origin else None)

    def find(self, sandbox: Sandbox, number: int) -> Step:
        if not (step := self._trees.get(sandbox.root, {}).get(number)):
            raise NotFound(f"the tree of sandbox {sandbox.id!r} has no step {number}")
        return step

    def ancestry(self, step: Step | None) -> Iterator[Step]:
        """The step, its parent, and so on."""
        while step:
            yield step
            step = self.get(step.parent)

    async def run(self, mailbox: Mailbox[TreesMessage]) -> None:
        due = math.inf
        while True:
            if self.untidy:
                due = min(due, trio.current_time() + PRUNE_DELAY_SECONDS)
            await mailbox.answer_next(self._handle, until=due)
            if trio.current_time() >= due:
                due = math.inf
                try:
                    for root in list(self.untidy):
                        await trio.lowlevel.checkpoint()  # At the start, every tree is untidy.
                        await self._prune(root)
                    await self._forget_the_ended()
                except AgentEnvError as error:
                    log.warning("cannot free steps", error=str(error))
                    due = trio.current_time() + RETRY_SECONDS

    async def _handle(self, message: TreesMessage) -> Step | None:
        match message:
            case Add(step):
                await self._put(step := replace(step, number=self._newest(step.root) + 1))
                self._latest[step.sandbox_id] = step.id
                self.untidy.add(step.root)
                return step
            case AnnounceRollback(sandbox, step):
                head, newest = self.head(sandbox), self._newest(sandbox.root)
                planned = _Return(step.id, newest, sandbox.rollbacks + 1, head.id if head else None)
                await self._returns.put(sandbox.id, planned)
            case Free(step):
                if step.id in self._table:
                    await self._put(replace(step, snapshot=None))
            case Prune(root):
                if root and root in self.untidy:
                    await self._prune(root)
            case _:
                assert_never(message)
        return None

    def _newest(self, root: str) -> int:
        return next(reversed(self._trees.get(root, {})), -1)

    def _index(self, step: Step) -> None:
        tree = self._trees.setdefault(step.root, {})
        self._kept_bytes[step.root] += _kept_bytes(step) - _kept_bytes(tree.get(step.number))
        tree[step.number] = step
        self._layers.leases.hold(("step", step.id), step.snapshot.layers if step.snapshot else ())

    async def _put(self, step: Step) -> None:
        with self._layers.lease(step.snapshot.layers if step.snapshot else ()):  # The asker may give up meanwhile.
            await self._table.put(step.id, step)
            self._index(step)

    async def _delete(self, step: Step) -> None:
        await self._table.delete(step.id)
        self._layers.leases.release(("step", step.id))
        self._kept_bytes[step.root] -= _kept_bytes(self._trees[step.root].pop(step.number))
        if not self._trees[step.root]:
            del self._trees[step.root], self._kept_bytes[step.root]

    async def _prune(self, root: str) -> None:
        self.untidy.discard(root)  # First, since a sandbox may end meanwhile.
        try:
            await self._free_unneeded(root)
        except BaseException:
            self.untidy.add(root)
            raise

    async def _free_unneeded(self, root: str) -> None:
        steps, living = self.steps(root), self._records.family(root)
        if starting := [each for each in self._records.starting.values() if each.root == root]:
            living += starting  # A fork may wait long for memory, and has no record until it runs.
            self.untidy.add(root)  # Nothing tells of one that fails.
        needed = self._needed(steps, living)
        unneeded = [step for step in steps if step.id not in needed]
        unlisted = max(0, len(steps) - LISTED_MAX) if living else len(steps)
        for index, step in enumerate(unneeded):
            if index < unlisted and not (living and step is steps[-1]):  # The newest number must not be given again.
                await self._delete(step)
            elif step.snapshot:
                await self._put(replace(step, snapshot=None))

    async def _forget_the_ended(self) -> None:
        for sandbox_id in [each for each in self._returns if each not in self._records.sandboxes]:
            await self._returns.delete(sandbox_id)
        self._latest = {sandbox_id: step for sandbox_id, step in self._latest.items() if step in self._table}

    def _needed(self, steps: list[Step], living: list[Sandbox]) -> set[str]:
        """A sandbox needs its head, and of the steps that it took or comes from, the lasting and the newest."""
        taken = defaultdict(list)
        for step in steps:
            taken[step.sandbox_id].append(step)
        needed = {head.id for head in map(self.head, living) if head}
        for sandbox in living:
            room = KEPT_DEFAULT
            with suppress(Invalid):
                room = steps_kept(sandbox.settings.metadata) or room
            forked_from = self.get(sandbox.origin.step) if sandbox.origin else None
            line = itertools.chain(taken[sandbox.id], self.ancestry(forked_from), self.ancestry(self.head(sandbox)))
            for _, step in sorted({each.number: each for each in line if each.snapshot}.items(), reverse=True):
                lasts = step.kind in ("start", "manual")
                if lasts or room:
                    needed.add(step.id)
                    room -= not lasts
        return needed


def _kept_bytes(step: Step | None) -> int:
    return step.size_bytes if step and step.snapshot else 0


def snapshot_of(step: Step, sandbox: Sandbox) -> Snapshot:
    """As that sandbox of its tree would have taken it."""
    if not step.snapshot:
        raise Conflict(
            f"step {step.number} can no longer be restored: it was deleted, its sandbox has ended, or it is older "
            f"than the checkpoints that {METADATA_KEY} keeps"
        )
    return sandbox.with_settings(step.snapshot)
