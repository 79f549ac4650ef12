"""Routes for the repository: waiting for an upload, and the operator's garbage collection."""

from agentenv.http.control.routing import Call, Routes, Shape
from agentenv.storage.garbage import Report

route = Routes()


@route("POST", "/sandboxes/<sandbox_id>/upload", 204)
async def upload(call: Call, sandbox_id: str) -> None:
    """Answered once a paused sandbox is in the shared repository, and at once if the repository is not shared."""
    await call.services.sharing.offer(call.node.records.find(sandbox_id, call.team).id)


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
