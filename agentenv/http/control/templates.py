"""Routes that find, describe, tag and delete templates."""

import uuid
from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from agentenv.actors.building import builds
from agentenv.actors.building.builds import Build, Status
from agentenv.actors.repository import catalog
from agentenv.errors import Invalid, NotFound
from agentenv.http.control import template_builds
from agentenv.http.control.routing import Call, Paging, Reply, Routes, Shape
from agentenv.http.control.shapes import ENVD_VERSION, moment
from agentenv.model import DEFAULT_TAG, Machine, Template

route = Routes()


class BuildInfo(Shape, frozen=True):
    build_id: str
    status: Status
    created_at: datetime
    updated_at: datetime
    cpu_count: int
    memory_mb: int
    disk_size_mb: int
    envd_version: str
    tags: list[str]
    finished_at: datetime | None = None


class Info(Shape, frozen=True):
    """E2B has three overlapping shapes for a template. This is all of them."""

    template_id: str
    names: list[str]
    aliases: list[str]
    public: bool
    is_default: bool
    created_at: datetime
    updated_at: datetime
    created_by: None
    last_spawned_at: None
    spawn_count: int
    build_count: int
    build_status: Status
    build_id: str
    cpu_count: int
    memory_mb: int
    disk_size_mb: int
    envd_version: str
    default_build: BuildInfo | None = None
    builds: list[BuildInfo] | None = None


def _build_info(call: Call, template: Template, build: Build) -> BuildInfo:
    default, snapshot = call.node.config.machine, call.node.catalog.snapshots.get(build.id)
    wanted = Machine(build.size.cpus or default.vcpu_count, build.size.memory_mib or default.mem_size_mib, 0)
    machine = snapshot.machine if snapshot else wanted
    return BuildInfo(
        build_id=build.id,
        status=build.status,
        created_at=moment(build.created_at),
        updated_at=moment(build.finished_at or build.created_at),
        cpu_count=machine.cpus,
        memory_mb=machine.memory_mib,
        disk_size_mb=machine.disk_mib,
        envd_version=ENVD_VERSION,
        tags=[tag for tag, to in catalog.tags_of(template).items() if to == build.id],
        finished_at=moment(build.finished_at) if build.finished_at else None,
    )


def _info(call: Call, template: Template, **more: Any) -> Info:
    its = call.services.builds.of(template)
    default = next((each for each in its if each.id == template.tags.get(DEFAULT_TAG)), None)
    latest = next((each for each in reversed(its) if DEFAULT_TAG in each.tags), its[-1])
    shown, names = _build_info(call, template, default or latest), [template.name] if template.name else []
    return Info(
        template_id=template.id,
        names=names,
        aliases=names,
        public=template.team is None,
        is_default=template.team is None,
        created_at=moment(template.created_at),
        updated_at=moment(max(each.finished_at or each.created_at for each in its)),
        created_by=None,
        last_spawned_at=None,
        spawn_count=0,
        build_count=len(its),
        build_status=latest.status,
        build_id=shown.build_id,
        cpu_count=shown.cpu_count,
        memory_mb=shown.memory_mb,
        disk_size_mb=shown.disk_size_mb,
        envd_version=ENVD_VERSION,
        default_build=shown if default else None,
        **more,
    )


def _own(call: Call) -> list[Template]:
    return [each for each in call.services.builds.templates(call.team) if not each.sandbox_id]


@route("GET", "/templates", 200)
async def list_all(call: Call) -> list[Info]:
    """The team's templates, newest first, without the snapshots of sandboxes."""
    return [_info(call, each) for each in sorted(_own(call), key=lambda each: -each.created_at)]


@route("GET", "/v2/templates", 200)
async def list_page(call: Call, query: Paging) -> Reply[list[Info]]:
    """The same in pages. The header `X-Next-Token` leads to the next."""
    page, headers = query.page(_own(call), lambda each: (each.created_at, each.id))
    return Reply([_info(call, each) for each in page], headers=headers)


@route("GET", "/default-templates", 200)
async def list_stock(call: Call) -> list[Info]:
    """The templates that every team may start."""
    return [_info(call, each) for _, each in sorted(call.node.catalog.templates.items()) if each.team is None]


@route("GET", "/v2/templates/<template_id>", 200)
async def describe(call: Call, template_id: str) -> Info:
    """A template, by id or name."""
    return _info(call, call.services.builds.template(call.team, template_id))


class BuildsQuery(Paging, frozen=True):
    statuses: str = ""
    tags: str = ""


@route("GET", "/templates/<template_id>/builds", 200)
async def list_builds(call: Call, template_id: str, query: BuildsQuery) -> Reply[list[BuildInfo]]:
    """Newest first. Both filters are lists joined by commas."""
    template = call.services.builds.template(call.team, template_id)
    tagged = {template.tags.get(tag) for tag in query.tags.lower().split(",")}
    found = [
        each
        for each in call.services.builds.of(template)
        if (not query.statuses or each.status in query.statuses.split(",")) and (not query.tags or each.id in tagged)
    ]
    page, headers = query.page(found, lambda each: (each.created_at, each.id))
    return Reply([_build_info(call, template, each) for each in page], headers=headers)


@route("GET", "/templates/<template_id>", 200)
async def describe_with_builds(call: Call, template_id: str, query: BuildsQuery) -> Reply[Info]:
    """A template with a page of its builds."""
    page = await list_builds(call, template_id, query)
    template = call.services.builds.template(call.team, template_id)
    return Reply(_info(call, template, builds=page.value), headers=page.headers)


class Update(Shape, frozen=True):
    public: bool = False


class Names(Shape, frozen=True):
    names: list[str]


@route("PATCH", "/templates/<template_id>", 200)
@route("PATCH", "/v2/templates/<template_id>", 200)
async def update(call: Call, template_id: str, body: Update) -> Names:
    """Templates are private, and stay so."""
    template = call.services.builds.template(call.team, template_id)
    if body.public != (template.team is None):
        raise Invalid("only stock templates are public, and that cannot be changed")
    return Names([template.name] if template.name else [])


@route("DELETE", "/templates/<path:reference>", 204)
async def delete(call: Call, reference: str) -> None:
    """Delete a snapshot or a template with its builds, or with `:tag` one tag. Sandboxes made from it go on."""
    template = call.services.builds.template(call.team, reference)
    if ":" not in reference:
        await call.services.builds.address.ask(builds.Forget(template.id))
    if ":" in reference or template.id in call.node.catalog.templates:
        await call.node.templates.ask(catalog.Delete(call.team, reference))


class Alias(Shape, frozen=True):
    template_id: str
    public: bool


@route("GET", "/templates/aliases/<path:reference>", 200)
async def find_alias(call: Call, reference: str) -> Alias:
    """The template that a name stands for, once it is being built. With `:tag`, only once that can be started."""
    if ":" in reference:
        template, _ = call.node.catalog.resolve(call.team, reference)
    else:
        template, _ = _tagged(call, reference)
    return Alias(template.id, template.team is None)


# Tags


def _tagged(call: Call, reference: str) -> tuple[Template, dict[str, Build]]:
    """A tag that nothing has yet leads to the build in progress, so that a second client can wait for that."""
    template = call.services.builds.template(call.team, reference)
    its = {each.id: each for each in call.services.builds.of(template)}
    tags = {tag: each for each in its.values() if each.status == "building" for tag in each.tags}
    tags |= {tag: its[to] for tag, to in catalog.tags_of(template).items()}
    if not tags:
        raise NotFound(f"template {reference!r} does not exist")
    return template, tags


class TagInfo(Shape, frozen=True):
    tag: str
    build_id: str
    created_at: datetime


@route("GET", "/templates/<template_id>/tags", 200)
async def list_tags(call: Call, template_id: str) -> list[TagInfo]:
    """Each tag, and the build that it leads to."""
    return [TagInfo(tag, each.id, moment(each.created_at)) for tag, each in _tagged(call, template_id)[1].items()]


class Assignment(Shape, frozen=True):
    target: str
    tags: template_builds.Tags


class Assigned(Shape, frozen=True):
    tags: tuple[str, ...]
    build_id: str


@route("POST", "/templates/tags", 201)
async def assign_tags(call: Call, body: Assignment) -> Assigned:
    """Make tags lead to the build that `name`, `name:tag` or `name:<build id>` does."""
    tags, kept = catalog.parse_tags(body.tags), call.node.config.build.superseded_kept
    return Assigned(tags, (await call.node.templates.ask(catalog.Tag(call.team, body.target, tags, kept))).id)


class Removal(Shape, frozen=True):
    name: str
    tags: template_builds.Tags


@route("DELETE", "/templates/tags", 204)
async def remove_tags(call: Call, body: Removal) -> None:
    """A build goes with its last tag, and so does the template."""
    await call.node.templates.ask(catalog.Untag(call.team, body.name, catalog.parse_tags(body.tags)))


def _ready_tags(call: Call, reference: str) -> dict[str, Build]:
    return {tag: each for tag, each in _tagged(call, reference)[1].items() if each.status == "ready"}


class TagCount(Shape, frozen=True):
    total: int


@route("GET", "/templates/<template_id>/tags/count", 200)
async def count_tags(call: Call, template_id: str) -> TagCount:
    """How many tags can be started."""
    return TagCount(len(_ready_tags(call, template_id)))


class TagQuery(Shape, frozen=True):
    tag: str


class TagExists(Shape, frozen=True):
    exists: bool
    normalized_tag: str


@route("GET", "/templates/<template_id>/tags/exists", 200)
async def tag_exists(call: Call, template_id: str, query: TagQuery) -> TagExists:
    """Whether a tag can be started."""
    (tag,) = catalog.parse_tags([query.tag])
    return TagExists(tag in _ready_tags(call, template_id), tag)


class Assignee(Shape, frozen=True):
    assignment: str = field(name="assignmentId")
    build: str = field(name="buildId")
    assigned_at: datetime
    build_created_at: datetime
    build_finished_at: datetime


def _assignee(tag: str, build: Build) -> Assignee:
    finished = moment(build.finished_at or build.created_at)
    return Assignee(str(uuid.uuid5(uuid.UUID(build.id), tag)), build.id, finished, moment(build.created_at), finished)


class Assignees(Shape, frozen=True):
    data: list[Assignee]
    next_cursor: None


@route("GET", "/templates/<template_id>/tags/<tag>/assignments", 200)
async def list_assignments(call: Call, template_id: str, tag: str) -> Assignees:
    """Only the present one is kept."""
    build = _ready_tags(call, template_id).get(tag.lower())
    return Assignees([_assignee(tag.lower(), build)] if build else [], None)


class GroupsQuery(Shape, frozen=True):
    search: str = ""
    sort: Literal["latest_desc", "latest_asc", "name_asc", "name_desc"] = "latest_desc"
    tags_limit: Annotated[int, Meta(ge=1, le=100)] = 100
    tags_cursor: str = ""


class TagGroup(Shape, frozen=True):
    tag: str
    assignments: list[Assignee]
    has_more: bool


class TagGroups(Shape, frozen=True):
    tags: list[TagGroup]
    next_cursor: str | None


@route("GET", "/templates/<template_id>/tags/groups", 200)
async def list_tag_groups(call: Call, template_id: str, query: GroupsQuery) -> TagGroups:
    """The tags in pages, each with its present assignment."""
    found = [item for item in _ready_tags(call, template_id).items() if query.search.lower() in item[0]]
    page, headers = Paging(query.tags_limit, query.tags_cursor).page(
        found,
        lambda item: (item[1].created_at if query.sort.startswith("latest") else 0, item[0]),
        newest_first=query.sort.endswith("desc"),
    )
    return TagGroups([TagGroup(tag, [_assignee(tag, each)], False) for tag, each in page], headers.get("X-Next-Token"))
