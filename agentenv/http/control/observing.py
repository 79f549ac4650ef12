"""Routes for a sandbox's metrics and its log. Neither resumes it."""

from datetime import datetime
from functools import partial
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta

from agentenv.actors.monitoring import Read
from agentenv.errors import Invalid
from agentenv.http.control.routing import Call, Routes, Shape
from agentenv.http.control.shapes import moment
from agentenv.model import Sandbox
from agentenv.tasks import gather

SANDBOXES_MAX = 100

route = Routes()

UnixSeconds = Annotated[int, Meta(ge=0, description="Unix time in seconds.")]
UnixMilliseconds = Annotated[int, Meta(ge=0, description="Unix time in milliseconds.")]
Level = Literal["debug", "info", "warn", "error"]


class Metric(Shape, frozen=True):
    """Sizes are bytes."""

    timestamp: datetime
    timestamp_unix: int
    cpu_count: int
    cpu_used_pct: float
    mem_used: int
    mem_total: int
    mem_cache: int
    disk_used: int
    disk_total: int


async def _metrics(call: Call, sandbox: Sandbox, *, latest_only: bool = False) -> list[Metric]:
    samples = await call.services.monitoring.address.ask(Read(sandbox.id))
    return [
        Metric(
            timestamp=moment(sample.at),
            timestamp_unix=int(sample.at),
            cpu_count=sandbox.snapshot.machine.cpus,
            cpu_used_pct=sample.cpu_percent,
            mem_used=sample.usage.memory_used,
            mem_total=sample.usage.memory_total,
            mem_cache=sample.usage.memory_cache,
            disk_used=sample.usage.disk_used,
            disk_total=sample.usage.disk_total,
        )
        for sample in (samples[-1:] if latest_only else samples)
    ]


class Window(Shape, frozen=True):
    start: UnixSeconds = 0
    end: UnixSeconds | None = None


@route("GET", "/sandboxes/<sandbox_id>/metrics", 200)
async def get_metrics(call: Call, sandbox_id: str, query: Window) -> list[Metric]:
    """Recent samples, oldest first. A sandbox is sampled while it is busy, and when it is asked about."""
    if query.end is not None and query.end < query.start:
        raise Invalid("start is after end")
    return [
        each
        for each in await _metrics(call, call.node.records.find(sandbox_id, call.team))
        if each.timestamp_unix >= query.start and (query.end is None or each.timestamp_unix <= query.end)
    ]


class ManyQuery(Shape, frozen=True, rename=None):
    sandbox_ids: Annotated[str, Meta(description=f"Up to {SANDBOXES_MAX}, separated by commas.")]


class LatestMetrics(Shape, frozen=True):
    sandboxes: dict[str, Metric]


@route("GET", "/sandboxes/metrics", 200)
async def get_latest_metrics(call: Call, query: ManyQuery) -> LatestMetrics:
    """The latest sample of each. Sandboxes that are unknown or have none are left out."""
    wanted = set(query.sandbox_ids.split(","))
    if len(wanted) > SANDBOXES_MAX:
        raise Invalid(f"sandbox_ids names {len(wanted)} sandboxes, which is over the limit of {SANDBOXES_MAX}")
    own = [each for each in map(call.node.records.sandboxes.get, wanted) if each and each.settings.team == call.team]
    latest = await gather(*(partial(_metrics, call, each, latest_only=True) for each in own))
    return LatestMetrics({each.id: found[0] for each, found in zip(own, latest, strict=True) if found})


class LogEntry(Shape, frozen=True):
    timestamp: datetime
    message: str
    level: Level
    fields: dict[str, str]


class LogQuery(Shape, frozen=True):
    cursor: UnixMilliseconds | None = None
    limit: Annotated[int, Meta(ge=0, le=1000)] = 1000
    direction: Literal["forward", "backward"] = "forward"
    level: Level = "debug"
    search: Annotated[str, Meta(max_length=256)] = ""


class Log(Shape, frozen=True):
    logs: list[LogEntry]


@route("GET", "/v2/sandboxes/<sandbox_id>/logs", 200)
async def get_log(call: Call, sandbox_id: str, query: LogQuery) -> Log:
    """What has happened to the sandbox, also after it has ended. The output of commands is not here."""
    sandbox = call.node.records.table.get(sandbox_id)
    if sandbox is None or sandbox.settings.team != call.team:
        sandbox = call.node.records.find(sandbox_id, call.team)  # Raises the usual 404.
    levels = get_args(Level)
    sign = 1 if query.direction == "forward" else -1
    entries = [
        entry
        for entry in _entries(sandbox)[::sign]
        if query.cursor is None or sign * (int(entry.timestamp.timestamp() * 1000) - query.cursor) >= 0
        if levels.index(entry.level) >= levels.index(query.level) and query.search in entry.message
    ]
    return Log(entries[: query.limit])


def _entries(sandbox: Sandbox) -> list[LogEntry]:
    entries = [LogEntry(moment(each.at), each.what, "info", {}) for each in sandbox.history]
    if (ending := sandbox.ending) and entries:
        level: Level = "error" if ending.fault == "host" else "info"
        entries[-1] = LogEntry(entries[-1].timestamp, entries[-1].message, level, {"reason": ending.reason})
    return entries


class OldLogQuery(Shape, frozen=True):
    start: UnixMilliseconds = 0
    limit: Annotated[int, Meta(ge=0)] = 1000


class LogLine(Shape, frozen=True):
    timestamp: datetime
    line: str


class OldLog(Shape, frozen=True):
    logs: list[LogLine]
    log_entries: list[LogEntry]


@route("GET", "/sandboxes/<sandbox_id>/logs", 200)
async def get_old_log(call: Call, sandbox_id: str, query: OldLogQuery) -> OldLog:
    """As `/v2`, for older clients."""
    entries = (await get_log(call, sandbox_id, LogQuery(query.start, query.limit))).logs
    return OldLog([LogLine(each.timestamp, _line(each)) for each in entries], entries)


def _line(entry: LogEntry) -> str:
    """E2B's CLI reads it as JSON, and needs the level."""
    return msgspec.json.encode({"level": entry.level, "message": entry.message, **entry.fields}).decode()
