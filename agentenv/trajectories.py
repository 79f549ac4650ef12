"""Checkpoints, rollback, forks, diffs and grading for a stock E2B sandbox.

It is installed without the server's dependencies, so it imports only `e2b`, what that brings, and the standard library.
"""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, Literal, TypedDict, TypeVar, Unpack, cast

import httpx
from e2b import AsyncSandbox, NotFoundException, Sandbox
from e2b.api import api_exception_from_code, client_async, client_sync, handle_api_exception

WAIT_SECONDS = 600  # For any answer, beyond a test's own time. The server gives up sooner.

Json = dict[str, Any]
S = TypeVar("S", bound=Sandbox)
A = TypeVar("A", bound=AsyncSandbox)


def checkpoints(keep: int | None = None) -> dict[str, str]:
    """The metadata that gives a new sandbox a checkpoint after every command, and keeps the latest `keep`."""
    return {"agentenv.checkpoints": "true" if keep is None else str(keep)}


@dataclass(frozen=True)
class Command:
    text: str
    exit_code: int | None  # None if it was still running, and -1 if a signal ended it.


@dataclass(frozen=True)
class Step:
    number: int
    parent: int | None
    sandbox_id: str
    kind: Literal["start", "command", "manual", "fork"]
    label: str | None
    created_at: datetime
    commands: tuple[Command, ...]
    restorable: bool
    size_bytes: int


@dataclass(frozen=True)
class Tree:
    steps: dict[int, Step]  # By number, oldest first, of the sandbox and all its relatives.
    head: Step | None  # The one that the sandbox's present state comes from.

    def path_to(self, step: Step | int) -> list[Step]:
        """From the first step to this one."""
        path = [self.steps[_number(step)]]
        while (parent := path[-1].parent) is not None:
            path.append(self.steps[parent])
        return path[::-1]


@dataclass(frozen=True)
class Change:
    path: str
    change: Literal["added", "removed", "modified"]
    type: Literal["file", "directory", "symlink", "other"]
    size_before: int | None
    size_after: int | None
    mode_before: str | None
    mode_after: str | None
    patch: str | None


@dataclass(frozen=True)
class Diff:
    changes: list[Change]
    truncated: bool


@dataclass(frozen=True)
class Grade:
    exit_code: int
    stdout: str
    stderr: str
    timed_out: bool

    @property
    def passed(self) -> bool:
        return self.exit_code == 0


class ForkOptions(TypedDict, total=False):
    count: int
    timeout: int
    clock: datetime  # With a time zone.
    seed: int


class GradeOptions(TypedDict, total=False):
    files: Mapping[str, str | bytes]  # Written to the fork first.
    cwd: str
    user: str
    envs: dict[str, str]
    timeout: float


class Trajectory(Generic[S]):
    """Failures raise the `e2b` package's exceptions."""

    def __init__(self, sandbox: S) -> None:
        self.sandbox = sandbox
        self._http = client_sync.get_api_client(sandbox.connection_config).get_httpx_client()

    def tree(self) -> Tree:
        return _tree(self._call("GET", "steps"))

    def checkpoint(self, label: str | None = None) -> Step:
        """Take one now. It works without the metadata too, and retention does not remove it."""
        return _step(self._call("POST", "steps", json={"label": label}))

    def delete(self, step: Step | int) -> None:
        self._call("DELETE", f"steps/{_number(step)}")

    def rollback(self, step: Step | int | None = None) -> Step:
        """By default to the head. `sandbox` stays valid."""
        return _step(self._call("POST", "rollback", json=_steps(step=step)))

    def fork(self, step: Step | int | None = None, **options: Unpack[ForkOptions]) -> list[S]:
        """By default of the present. If one of them cannot start, the others are killed."""
        started, failure = _forks(self._call("POST", "fork", json=_fork_body(step, options)))
        forks = [cast(S, type(self.sandbox).connect(each, **_connection(self.sandbox))) for each in started]
        if failure:
            for each in forks:
                each.kill()
            raise failure
        return forks

    def diff(
        self, before: Step | int | None = None, after: Step | int | None = None, *, path: str = "/", patch: bool = False
    ) -> Diff:
        """By default `after` is the present, and `before` is the step that it comes from."""
        return _diff(self._call("GET", "diff", params=_steps(before=before, after=after) | _scope(path, patch)))

    def grade(self, command: str, step: Step | int | None = None, **options: Unpack[GradeOptions]) -> Grade:
        """Run the command in an offline fork of the step, or of the present, which is then killed."""
        return _grade(self._call("POST", "grade", **_grade_request(command, step, options)))

    def _call(self, method: str, route: str, **request: Any) -> Any:
        url = f"/sandboxes/{self.sandbox.sandbox_id}/{route}"
        request.setdefault("timeout", WAIT_SECONDS)
        return _answer(self._http.request(method, url, **request))


class AsyncTrajectory(Generic[A]):
    """As `Trajectory`, for an `AsyncSandbox`."""

    def __init__(self, sandbox: A) -> None:
        self.sandbox = sandbox
        self._http = client_async.get_api_client(sandbox.connection_config).get_async_httpx_client()

    async def tree(self) -> Tree:
        return _tree(await self._call("GET", "steps"))

    async def checkpoint(self, label: str | None = None) -> Step:
        return _step(await self._call("POST", "steps", json={"label": label}))

    async def delete(self, step: Step | int) -> None:
        await self._call("DELETE", f"steps/{_number(step)}")

    async def rollback(self, step: Step | int | None = None) -> Step:
        return _step(await self._call("POST", "rollback", json=_steps(step=step)))

    async def fork(self, step: Step | int | None = None, **options: Unpack[ForkOptions]) -> list[A]:
        started, failure = _forks(await self._call("POST", "fork", json=_fork_body(step, options)))
        forks = [cast(A, await type(self.sandbox).connect(each, **_connection(self.sandbox))) for each in started]
        if failure:
            for each in forks:
                await each.kill()
            raise failure
        return forks

    async def diff(
        self, before: Step | int | None = None, after: Step | int | None = None, *, path: str = "/", patch: bool = False
    ) -> Diff:
        return _diff(await self._call("GET", "diff", params=_steps(before=before, after=after) | _scope(path, patch)))

    async def grade(self, command: str, step: Step | int | None = None, **options: Unpack[GradeOptions]) -> Grade:
        return _grade(await self._call("POST", "grade", **_grade_request(command, step, options)))

    async def _call(self, method: str, route: str, **request: Any) -> Any:
        url = f"/sandboxes/{self.sandbox.sandbox_id}/{route}"
        request.setdefault("timeout", WAIT_SECONDS)
        return _answer(await self._http.request(method, url, **request))


# Requests


def _number(step: Step | int) -> int:
    return step.number if isinstance(step, Step) else step


def _steps(**steps: Step | int | None) -> Json:
    return {name: _number(step) for name, step in steps.items() if step is not None}


def _scope(path: str, patch: bool) -> Json:
    return {"path": path, "patch": patch}


def _fork_body(step: Step | int | None, options: ForkOptions) -> Json:
    clock = options.get("clock")
    return {**options, **_steps(step=step), "clock": clock.isoformat() if clock else None}


def _grade_request(command: str, step: Step | int | None, options: GradeOptions) -> Json:
    files = {
        path: base64.b64encode(content.encode() if isinstance(content, str) else content).decode()
        for path, content in options.get("files", {}).items()
    }
    body = {**options, **_steps(step=step), "command": command, "files": None, "binaryFiles": files}
    return {"json": body, "timeout": WAIT_SECONDS + options.get("timeout", 60)}


def _connection(sandbox: Sandbox | AsyncSandbox) -> Json:
    """Connecting only ever moves a deadline later, so a short one leaves the fork's own."""
    return {**sandbox.connection_config.get_api_params(), "timeout": 1}


# Answers


def _answer(response: httpx.Response) -> Any:
    if response.status_code == 404:
        raise NotFoundException(str(handle_api_exception(response)))
    if not response.is_success:
        raise handle_api_exception(response)
    return response.json() if response.content else None


def _step(step: Json) -> Step:
    return Step(
        number=step["step"],
        parent=step["parent"],
        sandbox_id=step["sandboxID"],
        kind=step["kind"],
        label=step["label"],
        created_at=datetime.fromisoformat(step["createdAt"]),
        commands=tuple(Command(each["command"], each["exitCode"]) for each in step["commands"]),
        restorable=step["restorable"],
        size_bytes=step["sizeBytes"],
    )


def _tree(tree: Json) -> Tree:
    steps = {step.number: step for step in map(_step, tree["steps"])}
    return Tree(steps, steps.get(tree["head"]))


def _forks(results: list[Json]) -> tuple[list[str], Exception | None]:
    """The ids of those that started, and the first failure."""
    error = next((each["error"] for each in results if "error" in each), None)
    started = [each["sandbox"]["sandboxID"] for each in results if "sandbox" in each]
    return started, api_exception_from_code(error["code"], error["message"]) if error else None


def _diff(diff: Json) -> Diff:
    fields = ("path", "change", "type", "sizeBefore", "sizeAfter", "modeBefore", "modeAfter", "patch")
    return Diff([Change(*(each[name] for name in fields)) for each in diff["changes"]], diff["truncated"])


def _grade(grade: Json) -> Grade:
    return Grade(grade["exitCode"], grade["stdout"], grade["stderr"], grade["timedOut"])
