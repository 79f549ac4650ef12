"""Template builds: an actor that keeps their records, and one for each build under way.

A build's request is never stored, so a build whose actor starts again can only be ended, with its builder removed.
"""

import time
import uuid
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal, assert_never

import structlog
import trio
from msgspec import Struct
from msgspec.structs import replace

from agentenv import files
from agentenv.actors.building import build_log
from agentenv.actors.building.build_log import BuildLog
from agentenv.actors.building.cache import BuildCache
from agentenv.actors.building.run import BUILD_KEY, Job, Run, Site, Size, Turns
from agentenv.actors.building.uploads import Uploads
from agentenv.actors.imaging.images import Images
from agentenv.actors.node import Node
from agentenv.actors.repository import catalog
from agentenv.actors.sandbox import Kill
from agentenv.errors import AgentEnvError, Busy, Conflict, Invalid, NotFound
from agentenv.images.steps import BadStep
from agentenv.model import Snapshot, Template, new_id
from agentenv.storage.database import Table
from agentenv.supervisor import Mailbox, Message, Restarts, Supervisor
from agentenv.tasks import in_thread

WAITING_SECONDS_MAX = 4 * 3600  # For the uploads, between registering a build and starting it.
TIDY_SECONDS = 60
_INTERRUPTED = "the build was interrupted by a restart of the server; start it again"

Status = Literal["waiting", "building", "ready", "error"]

log = structlog.get_logger()


class Build(Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    id: str  # Also that of the snapshot that it makes.
    team: str | None
    template_id: str
    name: str | None
    tags: tuple[str, ...]
    size: Size
    status: Status
    created_at: float
    finished_at: float | None = None
    failure: str = ""
    failed_step: str | None = None
    idempotency_key: str | None = None


class Register(Message["BuildsMessage", Build], frozen=True):
    team: str
    name: str
    tags: tuple[str, ...]
    size: Size


class Begin(Message["BuildsMessage", None], frozen=True):
    build_id: str
    job: Job
    idempotency_key: str | None = None


class Forget(Message["BuildsMessage", None], frozen=True):
    """End a template's builds, and drop their records."""

    template_id: str


BuildsMessage = Register | Begin | Forget


class _UnderWay:
    def __init__(self, request: Begin | None) -> None:
        self.request = request
        self.log = BuildLog()
        self.scope = trio.CancelScope()
        self.why_stopped = _INTERRUPTED
        self.ended = trio.Event()

    async def stop(self, why: str) -> None:
        self.why_stopped = why
        self.scope.cancel()
        await self.ended.wait()


class Builds:
    """Anyone may read. A record is written by its build's actor while there is one, and otherwise by the keeper."""

    def __init__(self, node: Node, images: Images) -> None:
        self._node, self._config = node, node.config.build
        self._records = Table(node.database, "builds", Build)
        self._by_template: defaultdict[str, set[str]] = defaultdict(set)
        for each in self._records.values():
            self._by_template[each.template_id].add(each.id)
        self._under_way: dict[str, _UnderWay] = {}
        self._actors = Supervisor(restarts=Restarts(then="abandon"))
        self.uploads = Uploads(node.config.home, self._config)
        cache = BuildCache(node.database, node.layers, self._config)
        cache_keeper = node.supervisor.child("build-cache", cache.run)
        self._site = Site(node, images, self.uploads, cache, cache_keeper, Turns(self._config.running_max))
        node.supervisor.child("builds", self._actors)
        self.address = node.supervisor.child("build-records", self._keep_records)

    # Reading

    def templates(self, team: str) -> list[Template]:
        """The team's own. One whose builds have not yet succeeded has no tags, and is not in the catalog."""
        known = {each.id: each for each in self._node.catalog.templates.values() if each.team == team}
        for each in self._records.values():
            if each.team == team and each.status != "ready" and each.template_id not in known:
                unbuilt = Template(id=each.template_id, team=team, name=each.name, created_at=each.created_at, tags={})
                known[unbuilt.id] = unbuilt
        return list(known.values())

    def template(self, team: str, reference: str) -> Template:
        """As `Catalog.find`, but also those that are not yet built."""
        try:
            return self._node.catalog.find(team, reference)
        except NotFound:
            name = reference.lower().partition(":")[0]
            if found := [each for each in self.templates(team) if name in (each.id, each.name)]:
                return found[-1]
            raise

    def of(self, template: Template) -> list[Build]:
        """Oldest first. A snapshot counts as a build even if it has no record, or none any more."""
        snapshots = self._node.catalog.snapshots
        found = {each: _as_build(template, snapshots[each]) for each in template.tags.values()}
        found |= {each: self._records[each] for each in self._by_template.get(template.id, ())}
        return sorted(found.values(), key=lambda each: each.created_at)

    def find(self, team: str, template_id: str, build_id: str) -> Build:
        build = self._records.get(build_id)
        if build and (build.team, build.template_id) == (team, template_id):
            return build
        for each in self.of(self.template(team, template_id)):
            if each.id == build_id:
                return each
        raise NotFound(f"build {build_id[:100]!r} of template {template_id!r} does not exist")

    async def log_of(self, build: Build) -> list[build_log.Entry]:
        if under_way := self._under_way.get(build.id):
            return under_way.log.entries
        return await in_thread(build_log.load, self._log_path(build.id))

    # The keeper of the records

    async def _keep_records(self, mailbox: Mailbox[BuildsMessage]) -> None:
        unfinished = {each.id for each in self._records.values() if each.status == "building"}
        for build_id in (unfinished | set(self._builders().values())) - self._under_way.keys():
            self._launch(build_id, None)
        while True:
            await self._tidy()
            deadline = trio.current_time() + min(TIDY_SECONDS, self._config.history_secs, self._config.upload_secs)
            while await mailbox.answer_next(self._handle, until=deadline):
                pass

    async def _handle(self, message: BuildsMessage) -> Build | None:
        match message:
            case Register():
                return await self._register(message)
            case Begin():
                await self._begin(message)
            case Forget(template_id):
                for build_id in list(self._by_template.get(template_id, ())):
                    await self._drop(build_id)
            case _:
                assert_never(message)
        return None

    async def _register(self, request: Register) -> Build:
        team, limit = request.team, self._config.unfinished_per_team_max
        if sum(each.team == team and not each.finished_at for each in self._records.values()) >= limit:
            # Harnesses wait for a free place when they see "maximum number of concurrent".
            raise Busy(f"team {team!r} has reached its maximum number of concurrent template builds ({limit})")
        quota, memory_mib = self._node.accounts.quotas.get(team), request.size.memory_mib or 0
        if quota and quota.running_memory_mib is not None and memory_mib > quota.running_memory_mib:
            raise Invalid(f"memoryMB is more than all the {quota.running_memory_mib} MiB that team {team!r} may use")
        self._node.catalog.check_quota(team, request.name, request.tags)
        build = Build(
            id=str(uuid.uuid4()),
            team=team,
            template_id=next((each.id for each in self.templates(team) if each.name == request.name), new_id()),
            name=request.name,
            tags=request.tags,
            size=request.size,
            status="waiting",
            created_at=time.time(),
        )
        await self._records.put(build.id, build)
        self._by_template[build.template_id].add(build.id)
        await self._trim_history()
        return build

    async def _begin(self, request: Begin) -> None:
        build = self._records.get(request.build_id)
        if build is None or build.status != "waiting":
            if build and request.idempotency_key and request.idempotency_key == build.idempotency_key:
                return
            raise Invalid(f"build {request.build_id} is not waiting to be started; register a new one")
        for rival_id, under_way in list(self._under_way.items()):
            rival, its = self._records.get(rival_id), under_way.request
            if not (rival and its and rival.template_id == build.template_id and rival.status == "building"):
                continue
            if (rival.tags, rival.size, its.job.fingerprint) == (build.tags, build.size, request.job.fingerprint):
                await self._drop(build.id)
                raise Conflict(f"an identical build of {build.name!r} is already in progress: {rival.id}")
            if set(rival.tags) <= set(build.tags):  # Or it could finish last, and take the tags back.
                await under_way.stop(f"the build was superseded by build {build.id}")
        await self._records.put(build.id, replace(build, status="building", idempotency_key=request.idempotency_key))
        self._launch(build.id, request)

    async def _tidy(self) -> None:
        for each in self._records.all():
            if each.status == "waiting" and each.created_at < time.time() - WAITING_SECONDS_MAX:
                failure = f"the build was not started within {WAITING_SECONDS_MAX} s"
                await self._records.put(
                    each.id, replace(each, status="error", finished_at=time.time(), failure=failure)
                )
        await self._trim_history()
        await in_thread(self.uploads.expire)

    async def _trim_history(self) -> None:
        ended = sorted((each.finished_at, each.id) for each in self._records.values() if each.finished_at)
        for newer, (finished_at, build_id) in enumerate(reversed(ended)):
            if newer >= self._config.history_max or finished_at < time.time() - self._config.history_secs:
                await self._drop(build_id)

    async def _drop(self, build_id: str) -> None:
        if under_way := self._under_way.get(build_id):
            await under_way.stop("the template was deleted")
        await in_thread(files.remove, self._log_path(build_id))
        template_id = self._records[build_id].template_id
        await self._records.delete(build_id)
        self._by_template[template_id].discard(build_id)
        if not self._by_template[template_id]:
            del self._by_template[template_id]

    # A build's own actor

    def _launch(self, build_id: str, request: Begin | None) -> None:
        self._under_way[build_id] = _UnderWay(request)
        self._actors.child(build_id, partial(self._run, build_id))

    async def _run(self, build_id: str, _: Mailbox[None]) -> None:
        structlog.contextvars.bind_contextvars(build=build_id)
        if not (under_way := self._under_way.get(build_id)):
            return
        build, failure = self._records.get(build_id), None
        try:
            if build and under_way.request:
                with under_way.scope:
                    await self._build(build, under_way.request.job, under_way.log)
            else:
                await self._remove_left_builders(build_id)
        except AgentEnvError as error:
            failure = error
        except Exception:
            failure = AgentEnvError("the server failed; its log has the cause")
            raise
        finally:
            with trio.CancelScope(shield=True):
                try:
                    if build and build.status == "building":
                        await self._conclude(build, under_way, failure)
                finally:
                    del self._under_way[build_id]
                    under_way.ended.set()

    def _builders(self) -> dict[str, str]:
        """The build of each builder sandbox. They belong to no team, so no user sees them."""
        teamless = (each for each in self._node.records.sandboxes.all() if not each.settings.team)
        return {each.id: build_id for each in teamless if (build_id := each.settings.metadata.get(BUILD_KEY))}

    async def _remove_left_builders(self, build_id: str) -> None:
        for sandbox_id, its_build in self._builders().items():
            if its_build == build_id:
                with suppress(AgentEnvError):  # At worst its deadline removes it.
                    await self._node.sandbox(sandbox_id).ask(Kill())

    async def _build(self, build: Build, job: Job, said: BuildLog) -> None:
        assert build.team
        with self._node.layers.lease() as lease:
            snapshot = await Run(self._site, build.id, build.team, build.size, job, said).build(lease)
            await self._node.layers.publish(snapshot.layers)
            name = catalog.Name(
                snapshot,
                build.team,
                build.name,
                build.tags[0],
                more_tags=build.tags[1:],
                template_id=build.template_id,
                superseded_kept=self._config.superseded_kept,
            )
            with trio.CancelScope(shield=True):  # So that the record and the catalog agree.
                await self._node.templates.ask(name)

    async def _conclude(self, build: Build, under_way: _UnderWay, failure: AgentEnvError | None) -> None:
        said, build = under_way.log, replace(build, finished_at=time.time())
        if build.id in self._node.catalog.snapshots:
            build = replace(build, status="ready")
            said.say(f"Template {build.name} is ready")
        elif failure:
            said.step = step = failure.step if isinstance(failure, BadStep) else said.step
            what = {"base": "preparing the base", "finalize": "finishing the template"}.get(step, f"step {step}")
            build = replace(build, status="error", failure=f"{what} failed: {failure}", failed_step=step)
        else:
            build = replace(build, status="error", failure=under_way.why_stopped)
        if build.failure:
            said.say(build.failure, "error")
        log.info("build ended", status=build.status, step=build.failed_step)
        with suppress(AgentEnvError):  # A full disk must not keep the build from ending.
            await in_thread(said.save, self._log_path(build.id))
        await self._records.put(build.id, build)

    def _log_path(self, build_id: str) -> Path:
        return self._node.config.home / "builds" / "logs" / f"{build_id}.json"


def _as_build(template: Template, snapshot: Snapshot) -> Build:
    return Build(
        id=snapshot.id,
        team=template.team,
        template_id=template.id,
        name=template.name,
        tags=tuple(tag for tag, to in catalog.tags_of(template).items() if to == snapshot.id),
        size=Size(snapshot.machine.cpus, snapshot.machine.memory_mib),
        status="ready",
        created_at=snapshot.created_at,
        finished_at=snapshot.created_at,
    )
