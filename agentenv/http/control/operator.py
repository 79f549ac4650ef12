"""Routes for whoever runs the node."""

from agentenv.http.control.routing import Call, Routes, Shape
from agentenv.supervisor import Listing

route = Routes()


@route("GET", "/health", 204, access="public")
async def health(call: Call) -> None:
    """Answers once the server can create sandboxes."""


@route("GET", "/admin/actors", 200, access="admin")
async def list_actors(call: Call) -> list[Listing]:
    """The supervision tree, with each actor's restarts and waiting messages."""
    return call.node.supervisor.tree()


@route("DELETE", "/admin/actors/<path:actor>", 204, access="admin")
async def restart_actor(call: Call, actor: str) -> None:
    """Make an actor such as `sandboxes/<id>` fail, so that it is restarted. No sandbox is lost."""
    call.node.supervisor.kill(actor)


class PoolLevel(Shape, frozen=True):
    ready: int
    wanted: int


@route("GET", "/admin/pools", 200, access="admin")
async def list_pools(call: Call) -> dict[str, PoolLevel]:
    """How full each pool is."""
    return {name: PoolLevel(*counts) for name, counts in (await call.node.restorer.counts()).items()}
