"""Routes for the repository: waiting for an upload, snapshots in files and registries, and garbage collection."""

from agentenv.actors.repository import catalog
from agentenv.http.control.routing import Call, Download, Routes, Shape
from agentenv.http.control.snapshots import SnapshotInfo
from agentenv.images import snapshot_artifact, snapshot_file
from agentenv.images.credentials import Credentials
from agentenv.images.reference import Reference
from agentenv.storage.garbage import Report

route = Routes()


@route("POST", "/sandboxes/<sandbox_id>/upload", 204)
async def upload(call: Call, sandbox_id: str) -> None:
    """Answered once a paused sandbox is in the shared repository, and at once if the repository is not shared."""
    await call.services.sharing.offer(call.node.records.find(sandbox_id, call.team).id)


@route("GET", "/snapshots/<template_id>/export", 200)
async def export(call: Call, template_id: str) -> Download:
    """A snapshot or a template as one file, with its variables and its memory."""
    _, snapshot = await call.services.sharing.resolve(call.team, template_id)
    return Download(snapshot_file.write(call.services.transfers.export(snapshot, call.team)))


class ImportQuery(Shape, frozen=True):
    name: str


@route("POST", "/snapshots/import", 201)
async def import_disks(call: Call, query: ImportQuery) -> SnapshotInfo:
    """The body is an exported file. Its disks and settings are kept, and sandboxes boot from them."""
    return await _import(call, snapshot_file.read(call.stream), query.name, keep_memory=False)


@route("POST", "/admin/snapshots/import", 201, access="admin")
async def import_whole(call: Call, query: ImportQuery) -> SnapshotInfo:
    """As `/snapshots/import`, with the memory and the device state too. The repository must have the file's kit."""
    return await _import(call, snapshot_file.read(call.stream), query.name, keep_memory=True)


class PushRequest(Shape, frozen=True, forbid_unknown_fields=True):
    image: str
    credentials: Credentials | None = None


class Pushed(Shape, frozen=True):
    image: str
    digest: str


@route("POST", "/snapshots/<template_id>/push", 201)
async def push(call: Call, template_id: str, body: PushRequest) -> Pushed:
    """Export a snapshot or a template to a registry, with its variables and its memory."""
    reference, config = Reference.parse(body.image), call.node.config.image.resolver
    _, snapshot = await call.services.sharing.resolve(call.team, template_id)
    parts = call.services.transfers.export(snapshot, call.team)
    return Pushed(str(reference), await snapshot_artifact.push(parts, reference, config, body.credentials))


class PullRequest(Shape, frozen=True, forbid_unknown_fields=True):
    image: str
    name: str
    credentials: Credentials | None = None


@route("POST", "/snapshots/pull", 201)
async def pull_disks(call: Call, body: PullRequest) -> SnapshotInfo:
    """As `/snapshots/import`, from a registry that the snapshot was pushed to."""
    return await _pull(call, body, keep_memory=False)


@route("POST", "/admin/snapshots/pull", 201, access="admin")
async def pull_whole(call: Call, body: PullRequest) -> SnapshotInfo:
    """As `/admin/snapshots/import`, from a registry that the snapshot was pushed to."""
    return await _pull(call, body, keep_memory=True)


async def _pull(call: Call, body: PullRequest, *, keep_memory: bool) -> SnapshotInfo:
    parts = snapshot_artifact.pull(Reference.parse(body.image), call.node.config.image.resolver, body.credentials)
    return await _import(call, parts, body.name, keep_memory=keep_memory)


async def _import(call: Call, parts: snapshot_file.Parts, reference: str, *, keep_memory: bool) -> SnapshotInfo:
    name, tag = catalog.parse_name(reference)
    await call.services.transfers.import_(parts, call.team, name, tag, keep_memory=keep_memory)
    return SnapshotInfo(f"{name}:{tag}", [f"{name}:{tag}"])


@route("GET", "/admin/repository", 200, access="admin")
async def usage(call: Call) -> Report:
    """What the repository holds, what a collection would delete, and which nodes use it."""
    return await call.services.collector.collect(dry_run=True)


class CollectRequest(Shape, frozen=True, forbid_unknown_fields=True):
    dry_run: bool = False


@route("POST", "/admin/repository/gc", 200, access="admin")
async def collect(call: Call, body: CollectRequest) -> Report:
    """Delete what no template, paused sandbox or node needs."""
    return await call.services.collector.collect(dry_run=body.dry_run)


@route("DELETE", "/admin/repository/nodes/<node_id>", 204, access="admin")
async def forget_node(call: Call, node_id: str) -> None:
    """Let the next collection take what only this node held. It must never start with its old home again."""
    await call.services.collector.forget(node_id)
