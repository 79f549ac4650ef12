"""Makes one answer of every node's. No I/O happens here."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

from agentenv.cluster.protocol import Place
from agentenv.http.control.routing import Paging
from agentenv.http.traffic.request import Request


class Part(NamedTuple):
    place: Place
    value: Any
    has_more: bool


Merged = tuple[object, dict[str, str]]  # With its headers.
Merger = Callable[[list[Part], Request], Merged]


def _start_order(sandbox: dict[str, Any]) -> tuple[float, str]:
    return datetime.fromisoformat(sandbox["startedAt"]).timestamp(), sandbox["sandboxID"]


def _distinct(parts: list[Part]) -> list[Any]:
    """Every node lists a pause that is on offer. One that resumes just now may show twice, and the later counts."""
    everything = sorted((each for part in parts for each in part.value), key=_start_order)
    return list({each["sandboxID"]: each for each in everything}.values())


def _running(parts: list[Part], _: Request) -> Merged:
    return sorted(_distinct(parts), key=_start_order, reverse=True), {}


def _page(parts: list[Part], request: Request) -> Merged:
    found, newest_first = _distinct(parts), request.query.get("order") != "asc"
    limit = int(float(request.query.get("limit", Paging().limit)))  # The nodes have checked it.
    if len(found) <= limit and any(part.has_more for part in parts):
        found.append((min if newest_first else max)(found, key=_start_order))  # Stands for those that are to come.
    return Paging(limit).page(found, _start_order, newest_first=newest_first)


def _killed(parts: list[Part], _: Request) -> Merged:
    deleted = {each for part in parts for each in part.value["deleted"]}
    failed = {each: why for part in parts for each, why in part.value["failed"].items() if each not in deleted}
    return {"deleted": sorted(deleted), "failed": failed}, {}


def _metrics(parts: list[Part], _: Request) -> Merged:
    return {"sandboxes": {each: sample for part in parts for each, sample in part.value["sandboxes"].items()}}, {}


def _trees(parts: list[Part], _: Request) -> Merged:
    branches = sorted((each for part in parts for each in part.value), key=lambda each: each["state"] == "running")
    distinct = {each["sandboxID"]: each for each in branches}
    return sorted(distinct.values(), key=lambda each: datetime.fromisoformat(each["createdAt"])), {}


def _nodes(parts: list[Part], _: Request) -> Merged:
    return [each | {"status": part.place.status} for part in parts for each in part.value], {}


MERGERS: dict[tuple[str, str], Merger] = {
    ("GET", "/sandboxes"): _running,
    ("GET", "/v2/sandboxes"): _page,
    ("DELETE", "/sandboxes"): _killed,
    ("GET", "/sandboxes/metrics"): _metrics,
    ("GET", "/sandbox-trees"): _trees,
    ("GET", "/nodes"): _nodes,
}
