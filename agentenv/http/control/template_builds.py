"""Routes that start builds and follow them."""

import hashlib
from datetime import datetime
from functools import partial
from typing import Annotated, Literal, get_args
from urllib.parse import urlencode

import msgspec
from msgspec import Meta
from quart import request

from agentenv.actors.building import build_log, builds
from agentenv.actors.building.run import Job, Size
from agentenv.actors.repository import catalog
from agentenv.errors import Invalid
from agentenv.http.control import shapes
from agentenv.http.control.routing import Call, Routes, Shape
from agentenv.images import dockerfile, steps, steps_e2b
from agentenv.images.credentials import Credentials
from agentenv.images.steps import STEPS_MAX
from agentenv.model import DEFAULT_TAG, Cpus, MemoryMib
from agentenv.tasks import in_thread

TAGS_MAX = 100
LOG_PAGE_MAX = 100
REASON_ENTRIES_MAX = 50

Tags = Annotated[list[str], Meta(max_length=TAGS_MAX)]
route = Routes()


class NewBuild(Shape, frozen=True):
    name: str | None = None
    alias: str | None = None
    tags: Tags | None = None
    cpu_count: Cpus | None = None
    memory_mb: MemoryMib | None = None
    max_cpu_count: int | None = None
    max_memory_mb: int | None = None
    min_free_disk: Annotated[int, Meta(ge=0, le=1 << 22)] | None = msgspec.field(default=None, name="minFreeDiskMb")


class Registered(Shape, frozen=True):
    template_id: str
    build_id: str
    public: bool
    names: list[str]
    aliases: list[str]
    tags: tuple[str, ...]


@route("POST", "/v3/templates", 202)
async def register(call: Call, body: NewBuild) -> Registered:
    """Announce a build of `name` or `name:tag`. The tags move to it only once it has succeeded."""
    if body.max_cpu_count not in (None, body.cpu_count) or body.max_memory_mb not in (None, body.memory_mb):
        raise Invalid("a template's size is fixed, so maxCpuCount and maxMemoryMB are not supported")
    reference = body.name or body.alias or ""
    name, tag = catalog.parse_name(reference)
    tags = catalog.parse_tags([tag] * (":" in reference) + (body.tags or [])) or (DEFAULT_TAG,)
    size = Size(body.cpu_count, body.memory_mb, body.min_free_disk)
    build = await call.services.builds.address.ask(builds.Register(call.team, name, tags, size))
    return Registered(build.template_id, build.id, False, [name], [name], tags)


class UploadLink(Shape, frozen=True):
    present: bool
    url: str


@route("GET", "/templates/<template_id>/files/<files_hash>", 201)
async def upload_link(call: Call, template_id: str, files_hash: str) -> UploadLink:
    """Whether the team has uploaded these files, and where to PUT them as a tar or tar.gz, with no key."""
    call.services.builds.template(call.team, template_id)
    uploads = call.services.builds.uploads
    expires, signature = uploads.permit(call.team, files_hash)
    scheme = "https" if call.header("X-Forwarded-Proto") == "https" else request.scheme
    query = urlencode({"team": call.team, "expires": expires, "signature": signature})
    url = f"{scheme}://{request.host}/template-files/{files_hash}?{query}"
    return UploadLink(uploads.has(call.team, files_hash), url)


class Permit(Shape, frozen=True):
    team: str
    expires: int
    signature: str


@route("PUT", "/template-files/<files_hash>", 204, access="public")
async def upload(call: Call, files_hash: str, query: Permit) -> None:
    """Take an archive. The URL is its own authority."""
    uploads = call.services.builds.uploads
    uploads.check_permit(query.team, files_hash, query.expires, query.signature)
    await uploads.receive(query.team, files_hash, call.stream)


class Registry(Shape, frozen=True):
    type: Literal["registry", "gcp", "aws"]
    username: str = ""
    password: str = ""
    service_account_json: str = ""

    def credentials(self) -> Credentials:
        if self.type == "aws":
            raise Invalid("AWS keys are not supported: give the user AWS and what `aws ecr get-login-password` prints")
        if self.type == "gcp":
            return Credentials("_json_key", self.service_account_json)
        return Credentials(self.username, self.password)


class Start(Shape, frozen=True):
    force: bool | None = False
    start_cmd: str | None = None
    ready_cmd: str | None = None
    from_image_registry: Registry | None = None


class StartSteps(Start, frozen=True):
    from_image: str | None = None
    from_template: str | None = None
    steps: Annotated[list[steps_e2b.Instruction], Meta(max_length=STEPS_MAX)] | None = None


@route("POST", "/v2/templates/<template_id>/builds/<build_id>", 202)
async def start(call: Call, template_id: str, build_id: str, body: StartSteps) -> None:
    """Start a build from an image or a template. 409 if an identical one is in progress."""
    build = call.services.builds.find(call.team, template_id, build_id)
    if body.from_image and body.from_template:
        raise Invalid("give fromImage or fromTemplate, not both")
    image = steps.Image(body.from_image or call.node.config.image.resolver.default_image)
    base = steps.FromTemplate(body.from_template) if body.from_template else image
    await _begin(call, build, body, (steps_e2b.stage(base, body.steps or []),))


class StartDockerfile(Start, frozen=True):
    dockerfile: Annotated[str | None, Meta(description="Its text. By default it is read from the context.")] = None
    dockerfile_path: str = "Dockerfile"
    context_hash: Annotated[str | None, Meta(description="That of an uploaded archive.")] = None
    build_args: dict[str, str] = msgspec.field(default_factory=dict)
    target: str | None = None


@route("POST", "/templates/<template_id>/builds/<build_id>/dockerfile", 202)
async def start_dockerfile(call: Call, template_id: str, build_id: str, body: StartDockerfile) -> None:
    """Start a build from a Dockerfile, with Docker's defaults."""
    build, uploads = call.services.builds.find(call.team, template_id, build_id), call.services.builds.uploads
    text, context = body.dockerfile, None
    if body.context_hash:
        with uploads.opened(call.team, body.context_hash) as file:
            read = partial(dockerfile.read_context, file, uploads.bytes_max, body.dockerfile_path, text)
            text, ignored = await in_thread(read)
        context = steps.Uploaded(body.context_hash, True, ignored)
    if text is None:
        raise Invalid("give dockerfile, or the contextHash of an archive that has one")
    await _begin(call, build, body, await in_thread(dockerfile.stages, text, context, body.build_args, body.target))


async def _begin(call: Call, build: builds.Build, body: Start, stages: tuple[steps.Stage, ...]) -> None:
    recipe = steps.Recipe(stages, bool(body.force), body.start_cmd, body.ready_cmd)
    credentials = body.from_image_registry.credentials() if body.from_image_registry else None
    job = Job(recipe, hashlib.sha256(msgspec.json.encode(body)).hexdigest(), credentials)
    await call.services.builds.address.ask(builds.Begin(build.id, job, call.header("Idempotency-Key")))


class LogEntry(Shape, frozen=True):
    timestamp: datetime
    level: build_log.Level
    message: str
    step: str


class Reason(Shape, frozen=True):
    message: str
    log_entries: list[LogEntry]
    step: str | None = None


class Progress(Shape, frozen=True):
    template_id: str
    build_id: str
    status: builds.Status
    logs: list[str]
    log_entries: list[LogEntry]
    reason: Reason | None = None


class LogQuery(Shape, frozen=True):
    limit: Annotated[int, Meta(ge=0, le=LOG_PAGE_MAX)] = LOG_PAGE_MAX
    level: build_log.Level = "debug"

    def wanted(self, entries: list[build_log.Entry]) -> list[build_log.Entry]:
        levels = get_args(build_log.Level)
        levels = levels[levels.index(self.level) :]
        return [each for each in entries if each.level in levels]


class StatusQuery(LogQuery, frozen=True):
    logs_offset: Annotated[int, Meta(ge=0)] = 0


def _shown(entries: list[build_log.Entry]) -> list[LogEntry]:
    return [LogEntry(shapes.moment(each.at), each.level, each.message, each.step) for each in entries]


@route("GET", "/templates/<template_id>/builds/<build_id>/status", 200)
async def status(call: Call, template_id: str, build_id: str, query: StatusQuery) -> Progress:
    """How far a build is, and its log from `logsOffset` on."""
    build = call.services.builds.find(call.team, template_id, build_id)
    entries, reason = await call.services.builds.log_of(build), None
    if build.failure:
        its = [each for each in entries if each.step == build.failed_step]
        reason = Reason(build.failure, _shown(its[-REASON_ENTRIES_MAX:]), build.failed_step)
    page = query.wanted(entries)[query.logs_offset : query.logs_offset + query.limit]
    return Progress(build.template_id, build.id, build.status, [], _shown(page), reason)


class LogsQuery(LogQuery, frozen=True):
    cursor: Annotated[int | None, Meta(description="Unix milliseconds.")] = None
    direction: Literal["forward", "backward"] = "forward"


class Logs(Shape, frozen=True):
    logs: list[LogEntry]


@route("GET", "/templates/<template_id>/builds/<build_id>/logs", 200)
async def logs(call: Call, template_id: str, build_id: str, query: LogsQuery) -> Logs:
    """A build's log by time."""
    build = call.services.builds.find(call.team, template_id, build_id)
    entries, sign = query.wanted(await call.services.builds.log_of(build)), 1 if query.direction == "forward" else -1
    if query.cursor is not None:
        entries = [each for each in entries if sign * (int(each.at * 1000) - query.cursor) >= 0]
    return Logs(_shown(entries[::sign][: query.limit]))
