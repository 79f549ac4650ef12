"""Routes for trajectory trees: steps, rollback, diff and grading."""

import hashlib
import stat
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

from msgspec import Meta

from agentenv.actors.trajectory.diff import Change
from agentenv.actors.trajectory.grading import Test
from agentenv.actors.trajectory.steps import Checkpoint, GoBack
from agentenv.actors.trajectory.trees import Free, Kind, Step, Trees
from agentenv.errors import Invalid, NotFound
from agentenv.guest import wire
from agentenv.http.control.routing import Call, Routes, Shape
from agentenv.http.control.shapes import moment
from agentenv.model import Pins, Sandbox

GRADE_SECONDS_MAX = 3600
CLOCK_YEARS = range(1971, 2200)  # Linux sets no time that is before its boot, or near the end of 64 bits.

StepNumber = Annotated[int, Meta(ge=0)]
Seed = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Clock = Annotated[datetime, Meta(tz=True)]
FileType = Literal["file", "directory", "symlink", "other"]

_FILE_TYPES: dict[int, FileType] = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}

route = Routes()


def pins(clock: datetime | None, seed: int | None) -> Pins:
    """From the fields of a fork."""
    if clock and clock.year not in CLOCK_YEARS:
        raise Invalid(f"clock must be in the years {CLOCK_YEARS[0]} to {CLOCK_YEARS[-1]}")
    clock_ns = (clock - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1) * 1000 if clock else None
    return Pins(clock_ns, b"" if seed is None else hashlib.sha256(seed.to_bytes(8)).digest())


class StepCommand(Shape, frozen=True):
    command: str
    exit_code: int | None


class StepInfo(Shape, frozen=True):
    step: int
    parent: int | None
    sandbox_id: str
    kind: Kind
    label: str | None
    created_at: datetime
    commands: list[StepCommand]
    restorable: bool
    size_bytes: int


class Branch(Shape, frozen=True):
    sandbox_id: str
    root_id: str
    parent_id: str | None
    forked_at_step: int | None
    head: int | None
    state: str
    template_id: str
    created_at: datetime


class StepTree(Shape, frozen=True):
    head: int | None
    sandboxes: list[Branch]
    steps: list[StepInfo]


def _number(step: Step | None) -> int | None:
    return step.number if step else None


def _step(trees: Trees, step: Step) -> StepInfo:
    return StepInfo(
        step=step.number,
        parent=_number(trees.get(step.parent)),
        sandbox_id=step.sandbox_id,
        kind=step.kind,
        label=step.label,
        created_at=moment(step.created_at),
        commands=[StepCommand(each.text, each.exit_code) for each in step.commands],
        restorable=step.snapshot is not None,
        size_bytes=step.size_bytes,
    )


def _branch(trees: Trees, sandbox: Sandbox) -> Branch:
    origin = sandbox.origin
    return Branch(
        sandbox_id=sandbox.id,
        root_id=sandbox.root,
        parent_id=origin.parent if origin else None,
        forked_at_step=_number(trees.get(origin.step)) if origin else None,
        head=_number(trees.head(sandbox)),
        state=sandbox.state,
        template_id=sandbox.settings.template_id,
        created_at=moment(origin.at if origin else sandbox.history[0].at if sandbox.history else sandbox.started_at),
    )


def _own(call: Call, sandbox_id: str) -> str:
    return call.node.records.find(sandbox_id, call.team).id


@route("GET", "/sandbox-trees", 200)
async def list_branches(call: Call) -> list[Branch]:
    """The team's sandboxes and those that they were forked from, oldest first."""
    records = call.node.records
    shown = set()
    for living in records.sandboxes.all():
        sandbox: Sandbox | None = living
        while sandbox and sandbox.settings.team == call.team and sandbox.id not in shown:
            shown.add(sandbox.id)
            sandbox = records.table.get(sandbox.origin.parent) if sandbox.origin else None
    return [_branch(call.node.steps.trees, each) for each in records.table.all() if each.id in shown]


@route("GET", "/sandboxes/<sandbox_id>/steps", 200)
async def get_tree(call: Call, sandbox_id: str) -> StepTree:
    """The steps of the sandbox and of all its relatives, oldest first."""
    sandbox, trees = await call.node.steps.tidy_tree(_own(call, sandbox_id)), call.node.steps.trees
    return StepTree(
        _number(trees.head(sandbox)),
        [_branch(trees, each) for each in call.node.records.table.all() if each.root == sandbox.root],
        [_step(trees, each) for each in trees.steps(sandbox.root)],
    )


class CheckpointRequest(Shape, frozen=True):
    label: Annotated[str, Meta(max_length=256)] | None = None


@route("POST", "/sandboxes/<sandbox_id>/steps", 201)
async def take_checkpoint(call: Call, sandbox_id: str, body: CheckpointRequest) -> StepInfo:
    """Take a checkpoint now. Retention does not remove it."""
    steps = call.node.steps
    await steps.settle(_own(call, sandbox_id))
    return _step(steps.trees, await steps.recorder(sandbox_id).ask(Checkpoint("manual", body.label)))


@route("DELETE", "/sandboxes/<sandbox_id>/steps/<step>", 204)
async def delete_step(call: Call, sandbox_id: str, step: str) -> None:
    """Free its layers. It is still listed, but cannot be restored."""
    steps = call.node.steps
    sandbox = await steps.catch_up(_own(call, sandbox_id))
    if not (step.isascii() and step.isdigit() and len(step) < 20):
        raise NotFound(f"there is no step {step[:100]!r}: steps have numbers")
    await steps.keeper.ask(Free(steps.trees.find(sandbox, int(step))))


class RollbackRequest(Shape, frozen=True):
    step: StepNumber | None = None


@route("POST", "/sandboxes/<sandbox_id>/rollback", 200)
async def roll_back(call: Call, sandbox_id: str, body: RollbackRequest) -> StepInfo:
    """Run on from a step of its tree, by default its head, with the same id and tokens. A paused sandbox resumes."""
    steps = call.node.steps
    await steps.catch_up(_own(call, sandbox_id))
    return _step(steps.trees, await steps.recorder(sandbox_id).ask(GoBack(body.step)))


class DiffQuery(Shape, frozen=True):
    before: StepNumber | None = None
    after: StepNumber | None = None
    path: Annotated[str, Meta(max_length=4096)] = "/"
    patch: bool = False


class FileChange(Shape, frozen=True):
    path: str
    change: Literal["added", "removed", "modified"]
    type: FileType
    size_before: int | None
    size_after: int | None
    mode_before: str | None
    mode_after: str | None
    patch: str | None


class StepDiff(Shape, frozen=True):
    changes: list[FileChange]
    truncated: bool


def _file_change(change: Change) -> FileChange:
    before, after = change.before, change.after
    latest = after or before
    assert latest
    return FileChange(
        path=change.path.decode(errors="backslashreplace"),
        change="modified" if before and after else "added" if after else "removed",
        type=_FILE_TYPES.get(stat.S_IFMT(latest.mode), "other"),
        size_before=before.size if before else None,
        size_after=after.size if after else None,
        mode_before=f"{stat.S_IMODE(before.mode):o}" if before else None,
        mode_after=f"{stat.S_IMODE(after.mode):o}" if after else None,
        patch=change.patch,
    )


@route("GET", "/sandboxes/<sandbox_id>/diff", 200)
async def diff(call: Call, sandbox_id: str, query: DiffQuery) -> StepDiff:
    """The files that differ between two steps. By default `after` is the present, and `before` is its parent."""
    if not query.path.startswith("/") or "\0" in query.path:
        raise Invalid("path must be an absolute path")
    found = await call.services.differ.diff(
        _own(call, sandbox_id), query.before, query.after, query.path, patches=query.patch
    )
    return StepDiff([_file_change(each) for each in found.changes], found.truncated)


class GradeRequest(Shape, frozen=True):
    command: Annotated[str, Meta(min_length=1)]
    step: StepNumber | None = None
    files: dict[str, str] | None = None
    binary_files: dict[str, bytes] | None = None
    cwd: str | None = None
    user: str | None = None
    envs: dict[str, str] | None = None
    timeout: Annotated[float, Meta(gt=0, le=GRADE_SECONDS_MAX)] = 60


class Grade(Shape, frozen=True):
    exit_code: int
    stdout: str
    stderr: str
    timed_out: bool


@route("POST", "/sandboxes/<sandbox_id>/grade", 200)
async def grade(call: Call, sandbox_id: str, body: GradeRequest) -> Grade:
    """Write the files and run the command in an offline fork, of a step or of the present, which is then killed."""
    files = {path: text.encode() for path, text in (body.files or {}).items()} | (body.binary_files or {})
    command = wire.Command("/bin/bash", ["-l", "-c", body.command], body.envs or {}, body.cwd)
    verdict = await call.services.grader.grade(
        _own(call, sandbox_id), body.step, Test(command, body.user, files, body.timeout)
    )
    stdout, stderr = (each.decode(errors="replace") for each in (verdict.stdout, verdict.stderr))
    return Grade(max(verdict.exit.code, -1), stdout, stderr, verdict.exit.cause == "deadline")
