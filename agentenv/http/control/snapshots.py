"""Routes for snapshots, which are templates taken from a sandbox."""

from agentenv.actors.node import TakeSnapshot
from agentenv.actors.repository import catalog
from agentenv.http.control.routing import Call, Paging, Reply, Routes, Shape
from agentenv.model import DEFAULT_TAG, Template

route = Routes()


class SnapshotRequest(Shape, frozen=True):
    name: str | None = None
    memory: bool = True


class SnapshotInfo(Shape, frozen=True):
    snapshot_id: str
    names: list[str]


def _info(template: Template, tag: str) -> SnapshotInfo:
    return SnapshotInfo(f"{template.name or template.id}:{tag}", [f"{template.name}:{tag}"] if template.name else [])


@route("POST", "/sandboxes/<sandbox_id>/snapshots", 201)
async def take(call: Call, sandbox_id: str, body: SnapshotRequest) -> SnapshotInfo:
    """Answered once it is in the repository. The sandbox runs on. A name in use moves to the new snapshot."""
    name, tag = catalog.parse_name(body.name) if body.name else (None, DEFAULT_TAG)
    source = call.node.records.find(sandbox_id, call.team)
    request = TakeSnapshot(source.id, call.team, name, tag, body.memory, call.idempotency_key)
    return _info(await call.node.address.ask(request), tag)


class SnapshotQuery(Paging, frozen=True):
    sandbox_id: str = ""
    name: str = ""


@route("GET", "/snapshots", 200)
async def list_page(call: Call, query: SnapshotQuery) -> Reply[list[SnapshotInfo]]:
    """Newest first. The header `X-Next-Token` leads to the next page."""
    name, _, wanted_tag = query.name.lower().partition(":")
    snapshots = call.node.catalog.snapshots
    found = [
        (template, tag)
        for template in call.node.catalog.templates.values()
        if template.team == call.team and template.sandbox_id
        if query.sandbox_id in ("", template.sandbox_id) and name in ("", template.name, template.id)
        for tag in catalog.tags_of(template)
        if wanted_tag in ("", tag)
    ]
    page, headers = query.page(found, lambda each: (snapshots[each[0].tags[each[1]]].created_at, each[1]))
    return Reply([_info(*each) for each in page], headers=headers)
