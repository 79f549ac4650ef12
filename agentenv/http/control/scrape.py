"""`GET /metrics`: what has been counted, and what the node holds now."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from agentenv import metrics
from agentenv.actors.census import CountFiles, CountMemory, Files, Footprint
from agentenv.actors.density.admission import Admission
from agentenv.actors.density.pressure import Pressure
from agentenv.actors.node import Node
from agentenv.http.control.routing import Call, Routes, Text, bearer_token
from agentenv.model import Reason
from agentenv.storage.database import free_bytes
from agentenv.supervisor import Listing
from agentenv.tasks import in_thread

route = Routes()


@route("GET", "/metrics", 200, access="public")
async def scrape(call: Call) -> Text:
    """For Prometheus. If `metrics.access` is `admin`, it needs an admin's key, which may be a bearer token."""
    node, census = call.node, call.services.census.address
    if node.config.metrics.access == "admin":
        node.accounts.authenticate(call.header("X-API-Key") or bearer_token(call.header("Authorization")), admin=True)
    now = _Collected(
        *_sandboxes(node),
        *_admission(node.admission, call.services.pressure),
        *_pools(await node.restorer.counts()),
        *_memory((await census.ask(CountMemory())).values()),
        *_storage(node, await census.ask(CountFiles())),
        *_actors(node.supervisor.tree()),
    )
    for reason in get_args(Reason):  # A series that begins at 1 shows no increase, and so sets off no alert.
        metrics.ENDINGS.labels(reason)
    text = await in_thread(lambda: generate_latest(metrics.REGISTRY) + generate_latest(now))
    return Text(text, CONTENT_TYPE_PLAIN_0_0_4)


class _Collected:
    def __init__(self, *families: Metric) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"agentenv_{name}", meaning, value)


def _labelled(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    meaning: str,
    label: str,
    values: Mapping[str, float],
) -> Metric:
    family = kind(f"agentenv_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


_gauges, _counters = partial(_labelled, GaugeMetricFamily), partial(_labelled, CounterMetricFamily)


def _sandboxes(node: Node) -> Iterator[Metric]:
    count = {"starting": node.quotas.starting_count, "running": 0, "parked": 0, "paused": 0}
    cpus = memory_mib = 0
    for each in node.records.sandboxes.all():
        count["parked" if each.parked and each.state == "running" else each.state] += 1
        if each.state == "running":
            cpus, memory_mib = cpus + each.snapshot.machine.cpus, memory_mib + each.snapshot.machine.memory_mib
    yield _gauges("sandboxes", "Sandboxes on this node.", "state", count)
    yield _gauge("allocated_cpus", "What running sandboxes were promised.", cpus)
    yield _gauge("allocated_memory_bytes", "What running sandboxes were promised.", memory_mib << 20)
    starts = {"ok": node.starts[True], "error": node.starts[False]}
    yield _counters("sandbox_starts", "Creates, and children of forks.", "status", starts)


def _admission(admission: Admission, pressure: Pressure) -> Iterator[Metric]:
    memory = admission.memory.measure()
    yield _gauge("node_memory_total_bytes", "The host's memory, or the server's limit.", memory.total_mib << 20)
    yield _gauge("node_memory_available_bytes", "What is left of it.", memory.available_mib << 20)
    yield _gauge("node_memory_reserve_bytes", "What a start must leave.", admission.reserve_mib(memory) << 20)
    yield _gauge("admission_waiting", "Starts that wait for memory.", admission.waiting)
    yield CounterMetricFamily("agentenv_admission_refusals", "Starts refused for want of memory.", admission.refusals)
    reliefs = dict.fromkeys(("dropped", "parked", "spilled"), 0) | pressure.counts
    yield _counters("memory_reliefs", "Times that a sandbox's memory was freed.", "action", reliefs)
    yield _gauge("draining", "1 while the node is draining.", admission.is_draining)


def _pools(counts: Mapping[str, tuple[int, int]]) -> Iterator[Metric]:
    ready, wanted = Counter[str](), Counter[str]()
    for name, (its_ready, its_wanted) in counts.items():
        kind = name.partition("-")[0]
        ready[kind] += its_ready
        wanted[kind] += its_wanted
    yield _gauges("pool_ready", "What the pools hold.", "pool", ready)
    yield _gauges("pool_wanted", "What the pools would hold if full.", "pool", wanted)


def _memory(footprints: Collection[Footprint]) -> Iterator[Metric]:
    total = Footprint.sum(footprints)
    kinds = {"private": total.private, "shared": total.share}
    yield _gauges(
        "sandbox_memory_bytes", "What sandboxes' VMs take of the host, each page counted once.", "kind", kinds
    )
    yield _gauge("sandbox_memory_saved_bytes", "What they would take more without sharing.", total.mapped - total.share)


def _storage(node: Node, stores: Mapping[str, Files]) -> Iterator[Metric]:
    yield _gauges("store_bytes", "Disk space in use.", "store", {name: each.bytes for name, each in stores.items()})
    yield _gauges(
        "store_files", "Layers, or cached chunks.", "store", {name: each.count for name, each in stores.items()}
    )
    yield _gauge("disk_free_bytes", "Free space in the server's home.", free_bytes(node.config.home))
    yield _gauge("repository_templates", "Templates and named or unnamed snapshots.", len(node.catalog.templates))
    yield _gauge("repository_snapshots", "The snapshots that their tags lead to.", len(node.catalog.snapshots))
    paused = (each for each in node.records.table.all() if each.state == "paused") if node.repository.shared else ()
    waiting = sum(each.offer != "made" and not each.settings.volumes for each in paused)
    yield _gauge("repository_uploads_waiting", "Paused sandboxes that are not yet in the shared repository.", waiting)


def _actors(tree: list[Listing]) -> Iterator[Metric]:
    for branch in tree:
        metrics.ACTOR_RESTARTS.labels(branch.name)
    branches = {branch.name: list(_descend(branch)) for branch in tree}
    yield _gauges("actors", "Actors in each branch.", "actor", {name: len(its) for name, its in branches.items()})
    mail = {name: sum(each.mail for each in its) for name, its in branches.items()}
    yield _gauges("actor_mailbox_messages", "Messages waiting or in hand, in each branch.", "actor", mail)


def _descend(actor: Listing) -> Iterator[Listing]:
    yield actor
    for child in actor.children:
        yield from _descend(child)
