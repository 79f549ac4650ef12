"""A team's sandboxes at a glance, with what each takes of the host's memory. The dashboard polls it."""

import heapq
from collections import Counter
from collections.abc import Callable
from datetime import datetime
from itertools import islice
from typing import Annotated, Literal

from msgspec import Meta

from agentenv.actors.census import CountMemory, Footprint
from agentenv.http.control.routing import Call, Routes, Shape
from agentenv.http.control.shapes import moment
from agentenv.model import Accelerator, Sandbox

METADATA_PAIRS_SHOWN = 4
METADATA_CHARACTERS_SHOWN = 80

route = Routes()


class OverviewQuery(Shape, frozen=True):
    search: Annotated[str, Meta(max_length=256, description="In the id, the template's name, or the metadata.")] = ""
    state: Literal["live", "running", "paused", "ended"] = "live"
    order: Literal["newest", "memory"] = "newest"
    offset: Annotated[int, Meta(ge=0, le=10**9)] = 0
    limit: Annotated[int, Meta(ge=0, le=200)] = 50


class MemoryUse(Shape, frozen=True):
    allocated_bytes: int
    private_bytes: int
    mapped_bytes: Annotated[int, Meta(description="Resident pages that can be shared, counted for each who maps them.")]
    shared_bytes: Annotated[int, Meta(description="The same pages, each divided among those who map it.")]


class OverviewRow(Shape, frozen=True):
    sandbox_id: str
    state: Annotated[str, Meta(description="A `parked` one is running, but on disk until its next request.")]
    template: str
    started_at: datetime
    end_at: Annotated[datetime, Meta(description="Its deadline, or when it was paused or ended.")]
    cpu_count: int
    memory: MemoryUse
    metadata: Annotated[dict[str, str], Meta(description="The first few pairs, cut short.")]
    reason: str | None
    fault: str | None


class Overview(Shape, frozen=True):
    team: str
    admin: bool
    accelerator: Accelerator
    counts: Annotated[dict[str, int], Meta(description="By state, whatever the filters.")]
    memory: MemoryUse
    matches: int
    sandboxes: list[OverviewRow]


_NOTHING = Footprint(0, 0, 0)


@route("GET", "/overview", 200)
async def overview(call: Call, query: OverviewQuery) -> Overview:
    """The team's totals on this node, and a page of its sandboxes. Memory figures can be some seconds old."""
    footprints = await call.services.census.address.ask(CountMemory())
    own = [each for each in call.node.records.table.all() if each.settings.team == call.team]
    running = [each for each in own if each.state == "running"]
    states, word = ("running", "paused") if query.state == "live" else (query.state,), query.search.strip().lower()
    found = [each for each in own if each.state in states and (not word or _mentions(each, word))]
    orders: dict[str, Callable[[Sandbox], float]] = {
        "newest": lambda each: each.ending.at if each.ending else each.started_at,
        "memory": lambda each: footprints.get(each.id, _NOTHING).private,
    }
    page = heapq.nlargest(query.offset + query.limit, reversed(found), orders[query.order])[query.offset :]
    total = Footprint.sum([footprints[each.id] for each in own if each.vm and each.id in footprints])
    return Overview(
        team=call.team,
        admin=call.node.accounts.authenticate(call.header("X-API-Key") or "").admin,
        accelerator=call.node.accelerator,
        counts=dict(Counter(each.state for each in own)),
        memory=_use(sum(each.snapshot.machine.memory_mib for each in running), total),
        matches=len(found),
        sandboxes=[_row(each, footprints.get(each.id, _NOTHING) if each.vm else _NOTHING) for each in page],
    )


def _mentions(sandbox: Sandbox, word: str) -> bool:
    return (
        word in sandbox.id
        or word in _template(sandbox).lower()
        or any(word in f"{key}={value}".lower() for key, value in sandbox.settings.metadata.items())
    )


def _template(sandbox: Sandbox) -> str:
    return sandbox.settings.alias or sandbox.settings.template_id


def _use(allocated_mib: int, footprint: Footprint) -> MemoryUse:
    return MemoryUse(allocated_mib << 20, footprint.private, footprint.mapped, footprint.share)


def _row(sandbox: Sandbox, footprint: Footprint) -> OverviewRow:
    pairs, ending = islice(sandbox.settings.metadata.items(), METADATA_PAIRS_SHOWN), sandbox.ending
    return OverviewRow(
        sandbox_id=sandbox.id,
        state="parked" if sandbox.parked and sandbox.state == "running" else sandbox.state,
        template=_template(sandbox),
        started_at=moment(sandbox.started_at),
        end_at=moment(ending.at if ending else sandbox.deadline),
        cpu_count=sandbox.snapshot.machine.cpus,
        memory=_use(sandbox.snapshot.machine.memory_mib, footprint),
        metadata={key[:METADATA_CHARACTERS_SHOWN]: value[:METADATA_CHARACTERS_SHOWN] for key, value in pairs},
        reason=ending.reason if ending else None,
        fault=ending.fault if ending else None,
    )
