"""Routes that find sandboxes."""

from datetime import datetime
from typing import Annotated, Literal
from urllib.parse import unquote

from msgspec import Meta

from agentenv.errors import Invalid, NotFound
from agentenv.http.control import shapes
from agentenv.http.control.routing import Call, Paging, Reply, Routes, Shape
from agentenv.model import Sandbox

route = Routes()

MetadataFilter = Annotated[str, Meta(description="`key=value&key=value`, each key and value percent-encoded twice.")]


def with_metadata(call: Call, metadata: str) -> list[Sandbox]:
    """The team's sandboxes that have all the given pairs."""
    wanted = {}
    for pair in filter(None, metadata.split("&")):
        key, equals, value = pair.partition("=")
        if not equals:
            raise Invalid(f"metadata: {pair[:200]!r} is not key=value")
        wanted[unquote(unquote(key))] = unquote(unquote(value))
    return [
        each
        for each in call.node.records.sandboxes.all()
        if each.settings.team == call.team and wanted.items() <= each.settings.metadata.items()
    ]


class RunningQuery(Shape, frozen=True):
    metadata: MetadataFilter = ""


@route("GET", "/sandboxes", 200)
async def list_running(call: Call, query: RunningQuery) -> list[shapes.Listed]:
    """All running sandboxes, newest first."""
    running = (each for each in with_metadata(call, query.metadata) if each.state == "running")
    return [shapes.listed(each) for each in sorted(running, key=lambda each: -each.started_at)]


class ListQuery(Paging, frozen=True):
    metadata: MetadataFilter = ""
    state: Annotated[str, Meta(pattern="^((running|paused)(,(running|paused))*)?$")] = ""
    order: Literal["asc", "desc"] = "desc"
    started_after: Annotated[datetime, Meta(tz=True)] | None = None
    template: str = ""


@route("GET", "/v2/sandboxes", 200)
async def list_page(call: Call, query: ListQuery) -> Reply[list[shapes.Listed]]:
    """Running and paused sandboxes. The header `X-Next-Token` leads to the next page."""
    found = with_metadata(call, query.metadata)
    if query.state:
        found = [each for each in found if each.state in query.state]
    if after := query.started_after:
        found = [each for each in found if shapes.moment(each.started_at) >= after]
    if query.template:
        try:
            template_id = call.node.catalog.find(call.team, query.template).id
        except NotFound:  # Its sandboxes outlive a deleted template.
            template_id = query.template
        found = [each for each in found if each.settings.template_id == template_id]
    page, headers = query.page(found, lambda each: (each.started_at, each.id), newest_first=query.order == "desc")
    return Reply([shapes.listed(each) for each in page], headers=headers)
