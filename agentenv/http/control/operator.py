"""Routes for whoever runs the node."""

from agentenv.actors.density.drain import Drained, drain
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


@route("POST", "/admin/drain", 200, access="admin")
async def drain_node(call: Call) -> Drained:
    """Start nothing more, and pause every sandbox to the repository. Each resumes at its next request, on any node."""
    return await drain(call.node, call.services.sharing)


@route("DELETE", "/admin/drain", 204, access="admin")
async def reopen_node(call: Call) -> None:
    """Take sandboxes again. A restart of the server does this too."""
    call.node.admission.is_draining = False


class MemoryState(Shape, frozen=True):
    total_mib: int
    available_mib: int
    reserve_mib: int
    waiting: int
    parked: int
    draining: bool
    sunk: dict[str, int]


@route("GET", "/admin/memory", 200, access="admin")
async def describe_memory(call: Call) -> MemoryState:
    """What the node has, who waits for it, and how often each way of freeing some has been used."""
    admission = call.node.admission
    memory = admission.memory.measure()
    return MemoryState(
        total_mib=memory.total_mib,
        available_mib=memory.available_mib,
        reserve_mib=admission.reserve_mib(memory),
        waiting=admission.waiting,
        parked=sum(bool(each.parked) for each in call.node.records.table.all()),
        draining=admission.is_draining,
        sunk=dict(call.services.pressure.counts),
    )
