"""Routes that find sandboxes, to list them or to end them."""

import time
from contextlib import suppress
from datetime import datetime
from operator import attrgetter
from typing import Annotated, Literal
from urllib.parse import unquote

from msgspec import Meta

from agentenv.actors.sandbox import Kill
from agentenv.errors import AgentEnvError, Invalid, NotFound
from agentenv.http.control import shapes
from agentenv.http.control.routing import Call, Paging, Reply, Routes, Shape
from agentenv.model import Sandbox
from agentenv.tasks import for_each

KILLS_AT_ONCE = 16

route = Routes()

MetadataFilter = Annotated[str, Meta(description="`key=value&key=value`, each key and value percent-encoded twice.")]
StateFilter = Annotated[str, Meta(pattern="^((running|paused)(,(running|paused))*)?$")]

_start_order = attrgetter("started_at", "id")


def _pairs(metadata: str) -> list[tuple[str, str]]:
    pairs = []
    for pair in filter(None, metadata.split("&")):
        key, equals, value = pair.partition("=")
        if not equals:
            raise Invalid(f"metadata: {pair[:200]!r} is not key=value")
        pairs.append((unquote(unquote(key)), unquote(unquote(value))))
    return pairs


def _find(call: Call, metadata: str, state: str, template: str = "") -> list[Sandbox]:
    """The team's sandboxes that pass every filter that is not empty."""
    team, states = call.team, (state or "running,paused").split(",")
    found = [each for each in call.node.records.table.all() if each.state in states and each.settings.team == team]
    for key, value in set(_pairs(metadata)):
        found = [each for each in found if each.settings.metadata.get(key) == value]
    if template:
        with suppress(NotFound):  # Its sandboxes outlive a deleted template.
            template = call.node.catalog.find(team, template).id
        found = [each for each in found if each.settings.template_id == template]
    return found


class RunningQuery(Shape, frozen=True):
    metadata: MetadataFilter = ""


@route("GET", "/sandboxes", 200)
async def list_running(call: Call, query: RunningQuery) -> list[shapes.Listed]:
    """All running sandboxes, newest first."""
    running = _find(call, query.metadata, "running")
    return [shapes.listed(each) for each in sorted(running, key=_start_order, reverse=True)]


class ListQuery(Paging, frozen=True):
    metadata: MetadataFilter = ""
    state: StateFilter = ""
    order: Literal["asc", "desc"] = "desc"
    started_after: Annotated[datetime, Meta(tz=True)] | None = None
    template: str = ""


@route("GET", "/v2/sandboxes", 200)
async def list_page(call: Call, query: ListQuery) -> Reply[list[shapes.Listed]]:
    """Running and paused sandboxes. The header `X-Next-Token` leads to the next page."""
    found = _find(call, query.metadata, query.state, query.template)
    if after := query.started_after:  # Compared as clients see it, rounded to the microsecond.
        found = [each for each in found if shapes.moment(each.started_at) >= after]
    page, headers = query.page(found, _start_order, newest_first=query.order == "desc")
    return Reply([shapes.listed(each, call.node.config.snapshot.paused_expiry_secs) for each in page], headers=headers)


class KillQuery(Shape, frozen=True, forbid_unknown_fields=True):  # A misspelt filter must not widen the net.
    metadata: MetadataFilter | None = None
    older_than_seconds: Annotated[int, Meta(ge=1, le=2**40, description="Since it started or resumed.")] | None = None
    state: StateFilter | None = None
    template: str | None = None
    dry_run: bool = False


class Killed(Shape, frozen=True):
    deleted: list[str]
    failed: Annotated[dict[str, str], Meta(description="The cause, by sandbox id.")]


@route("DELETE", "/sandboxes", 200)
async def kill_many(call: Call, query: KillQuery) -> Killed:
    """End the team's sandboxes that pass every filter. One of `metadata` and `olderThanSeconds` is needed."""
    if "" in (query.metadata, query.state, query.template):  # Most likely a shell variable that was not set.
        raise Invalid("a filter is empty; give it a value or leave it out")
    if not (_pairs(query.metadata or "") or query.older_than_seconds):
        raise Invalid("say which sandboxes to delete, with metadata or olderThanSeconds")
    found = _find(call, query.metadata or "", query.state or "", query.template or "")
    if query.older_than_seconds:
        before = time.time() - query.older_than_seconds
        found = [each for each in found if each.started_at < before]
    return Killed([each.id for each in found], {}) if query.dry_run else await _kill(call, found)


async def _kill(call: Call, sandboxes: list[Sandbox]) -> Killed:
    killed = Killed([], {})

    async def kill(chosen: Sandbox) -> None:
        try:
            if call.node.records.find(chosen.id).instance != chosen.instance:
                killed.failed[chosen.id] = "it was resumed after it had been chosen"
                return
            await call.node.sandbox(chosen.id).ask(Kill())
            killed.deleted.append(chosen.id)
        except NotFound:  # It has ended meanwhile.
            pass
        except AgentEnvError as error:
            killed.failed[chosen.id] = str(error)

    await for_each(sandboxes, kill, at_once=KILLS_AT_ONCE)
    return killed
