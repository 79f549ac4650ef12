"""Contexts: each runs code one piece at a time, in a process that is replaced when it dies."""

import asyncio
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from agentenv.interpreter import WORKDIR, events
from agentenv.interpreter.languages import Bash, Job, Language, Python
from agentenv.interpreter.process import Process
from agentenv.interpreter.web import Refused

CONTEXTS_MAX = 64
WAITING_RUNS_MAX = 256  # For one context.

# The server is older than its sandbox, so its own variables are the template's. The guest agent keeps this current.
_SANDBOX_ENV_PATH = "/run/agentenv-env.json"


class Run(NamedTuple):
    code: str
    env: dict[str, str]
    output: events.Output
    hung_up: asyncio.Future[None]


class Context:
    def __init__(self, context_id: str, language: Language, cwd: str) -> None:
        self.id, self._language, self._cwd = context_id, language, cwd
        self._turn = asyncio.Lock()
        self._waiting = 0
        self._is_removed = False
        self._process: Process | None = None
        self._count = 0
        self._sandbox_env: dict[str, str] = {}  # As the process knows it.

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": self._language.name, "cwd": self._cwd}

    @contextmanager
    def place_in_line(self) -> Iterator[None]:
        if self._waiting >= WAITING_RUNS_MAX:
            raise Refused(429, f"context {self.id} already has {WAITING_RUNS_MAX} runs waiting")
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1

    async def run(self, run: Run) -> None:
        async with self._turn:
            if run.hung_up.done():
                return
            try:
                if self._process and self._process.has_ended:
                    run.output.send(events.text("stderr", f"[Before this run, {await self._stop()}]\n"))
                process = self._process or await self._start()
            except Refused as refusal:
                run.output.send(events.error("ContextUnavailable", str(refusal)))
                return
            self._count += 1
            run.output.send(events.encode("number_of_executions", execution_count=self._count))
            # Only what is news, so that what the code itself has set lasts.
            news = dict(_sandbox_env().items() - self._sandbox_env.items())
            self._sandbox_env |= news
            job = self._language.encode(Job(run.code, self._count, news, run.env))
            status = await process.run(job, run.output, run.hung_up)
            if status:
                run.output.send(events.error("ExitStatus", str(status)))
            elif status is None and not run.hung_up.done():  # Otherwise the next run is told.
                run.output.send(events.error("ContextDied", await self._stop()))

    async def restart(self) -> None:
        self._kill("was restarted")
        async with self._turn:
            await self._stop()
            await self._start()

    async def remove(self) -> None:
        self._is_removed = True
        self._kill("was removed")
        async with self._turn:
            await self._stop()

    def _kill(self, cause: str) -> None:
        if self._process:
            self._process.kill(cause)

    async def _start(self) -> Process:
        try:
            if not self._is_removed:
                self._process = await Process.start(self._language, self._cwd)
        except OSError as error:
            raise Refused(503, f"cannot start {self._language.name} in {self._cwd}: {error}") from None
        if self._is_removed or not self._process:
            raise Refused(404, f"context {self.id} was removed")
        self._count, self._sandbox_env = 0, {}
        return self._process

    async def _stop(self) -> str:
        """Says what became of the process."""
        process, self._process = self._process, None
        return f"the context {await process.close()}, and its state is lost" if process else ""


class Contexts:
    def __init__(self) -> None:
        self._languages: dict[str, Language] = {"python": Python(), "bash": Bash()}
        self._contexts: dict[str, Context] = {}
        self.default("python")

    def all(self) -> list[Context]:
        return list(self._contexts.values())

    def find(self, context_id: str) -> Context:
        if context_id not in self._contexts:
            raise Refused(404, f"context {context_id[:200]!r} does not exist")
        return self._contexts[context_id]

    def default(self, language_name: str | None) -> Context:
        language = self._language(language_name)
        context_id = f"default-{language.name}"
        return self._contexts.setdefault(context_id, Context(context_id, language, WORKDIR))

    async def create(self, language_name: str | None, cwd: str | None) -> Context:
        language = self._language(language_name)
        if len(self._contexts) >= CONTEXTS_MAX:
            raise Refused(429, f"the sandbox already has {CONTEXTS_MAX} contexts; remove one first")
        context = Context(str(uuid.uuid4()), language, _directory(cwd))
        self._contexts[context.id] = context
        try:
            await context.restart()
        except Refused:
            self._contexts.pop(context.id, None)
            raise
        return context

    async def remove(self, context_id: str) -> None:
        await self._contexts.pop(self.find(context_id).id).remove()

    def _language(self, name: str | None) -> Language:
        if language := self._languages.get((name or "python").lower()):
            return language
        raise Refused(400, f"the language {name!r:.200} is not supported: use {' or '.join(self._languages)}")


def _directory(cwd: str | None) -> str:
    path = os.path.normpath(os.path.join(WORKDIR, cwd or ""))
    if not os.path.isdir(path):
        raise Refused(400, f"cwd {path[:200]!r} is not a directory")
    return path


def _sandbox_env() -> dict[str, str]:
    try:
        with open(_SANDBOX_ENV_PATH, "rb") as file:
            return dict(json.load(file))
    except (OSError, ValueError):  # The sandbox's root may have removed it.
        return {}
