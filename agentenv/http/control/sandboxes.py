"""Routes that make sandboxes and move them between states."""

from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from agentenv.actors import sandbox
from agentenv.actors.node import Create, Fork
from agentenv.actors.records import Ended
from agentenv.errors import AgentEnvError, Invalid
from agentenv.http.control import shapes, steps, volumes
from agentenv.http.control.routing import Call, Reply, Routes, Shape
from agentenv.http.control.shapes import Connection, Detail, Seconds
from agentenv.model import Cpus, Machine, MemoryMib, Sandbox, Settings, Snapshot
from agentenv.supervisor import Address

TIMEOUT_SECONDS = 300
FORKS_MAX = 100

route = Routes()


def actor_of(call: Call, sandbox_id: str) -> Address[sandbox.SandboxMessage]:
    return call.node.sandbox(call.node.records.find(sandbox_id, call.team).id)


def _connection(call: Call, record: Sandbox) -> Connection:
    return shapes.connection(record, call.node.config.domains[0])


@route("POST", "/sandboxes", 201)
@route("POST", "/v2/sandboxes", 201)
async def create(call: Call, body: shapes.NewSandbox) -> Reply[Connection]:
    """Start a sandbox from a template or a snapshot. Repeating an `Idempotency-Key` gives the same sandbox."""
    image_key = call.node.config.image.metadata_key
    if image_key and (image := (body.metadata or {}).get(image_key)):
        with call.node.layers.lease() as lease:
            snapshot = await call.services.images.snapshot(
                image, team=call.team, lease=lease, cpus=body.cpu_count, memory_mib=body.memory_mb
            )
            return await start(call, body, snapshot, image)
    template, snapshot = await call.services.sharing.resolve(call.team, body.template_id)
    machine = _sized(snapshot.machine, body, fixed=bool(snapshot.memory))
    return await start(call, body, replace(snapshot, machine=machine), template.id, template.name)


def _sized(machine: Machine, body: "shapes.SandboxOptions | ConnectRequest", *, fixed: bool) -> Machine:
    wanted = replace(machine, cpus=body.cpu_count or machine.cpus, memory_mib=body.memory_mb or machine.memory_mib)
    if fixed and wanted != machine:
        sizes = f"cpuCount {machine.cpus} and memoryMB {machine.memory_mib}"
        raise Invalid(f"this machine has already been started, so its size is fixed at {sizes}")
    return wanted


async def start(
    call: Call, body: shapes.SandboxOptions, snapshot: Snapshot, template_id: str, alias: str | None = None
) -> Reply[Connection]:
    shapes.refuse_unsupported(iam=body.iam)
    network, params = body.network or shapes.Network(), body.custom_extension_params
    settings = Settings(
        team=call.team,
        template_id=template_id,
        alias=alias,
        metadata=body.metadata or {},
        lifecycle=body.lifecycle(call.node.config.orchestrator.default_on_timeout),
        egress=network.policy(body),
        ingress=network.ingress(),
        volumes=volumes.mounts(call, body.volume_mounts or ()),
        extension_params=snapshot.extension_params if params is None else params,
    )
    seconds = TIMEOUT_SECONDS if body.timeout is None else body.timeout
    made = await call.node.address.ask(Create(snapshot, settings, body.env_vars or {}, seconds, call.idempotency_key))
    return Reply(_connection(call, made), headers={"X-Agentenv-Sandbox-Id": made.id})


@route("GET", "/sandboxes/<sandbox_id>", 200)
async def get(call: Call, sandbox_id: str) -> Detail:
    """Describe a running or paused sandbox. For one that has ended, the 404 says why."""
    found, config = await call.services.sharing.find(sandbox_id, call.team), call.node.config
    return shapes.detail(found, config.domains[0], config.snapshot.paused_expiry_secs)


@route("GET", "/sandboxes/<sandbox_id>/ending", 200)
async def get_ending(call: Call, sandbox_id: str) -> shapes.EndingDetail | None:
    """Why a sandbox ended, and whose fault that was. It is null while the sandbox is running or paused."""
    try:
        await call.services.sharing.find(sandbox_id, call.team)
    except Ended as ended:
        return shapes.ending(ended.ending)
    return None


@route("DELETE", "/sandboxes/<sandbox_id>", 204)
async def kill(call: Call, sandbox_id: str) -> None:
    """End a running or paused sandbox."""
    await call.services.sharing.find(sandbox_id, call.team)
    await actor_of(call, sandbox_id).ask(sandbox.Kill())


class PauseRequest(Shape, frozen=True):
    memory: bool = True
    wait_for_upload: bool = False


@route("POST", "/sandboxes/<sandbox_id>/pause", 204)
async def pause(call: Call, sandbox_id: str, body: PauseRequest) -> None:
    """Answered once it is durable on this node, or also in a shared repository. Without `memory` its disk is kept."""
    await actor_of(call, sandbox_id).ask(sandbox.Pause(body.memory))
    if body.wait_for_upload:
        await call.services.sharing.offer(sandbox_id)


class ConnectRequest(Shape, frozen=True):
    timeout: Seconds = TIMEOUT_SECONDS
    memory: bool = True
    cpu_count: Cpus | None = None
    memory_mb: MemoryMib | None = None


@route("POST", "/sandboxes/<sandbox_id>/connect", 200, 201)
@route("POST", "/v2/sandboxes/<sandbox_id>/connect", 200, 201)
async def connect(call: Call, sandbox_id: str, body: ConnectRequest) -> Reply[Connection]:
    """Resume the sandbox if it is paused (201). The deadline of a running one only ever moves later."""
    _sized((await call.services.sharing.find(sandbox_id, call.team)).snapshot.machine, body, fixed=True)
    record, resumed = await actor_of(call, sandbox_id).ask(sandbox.Connect(body.timeout, body.memory))
    return Reply(_connection(call, record), 201 if resumed else 200)


@route("POST", "/sandboxes/<sandbox_id>/resume", 201)
async def resume(call: Call, sandbox_id: str, body: ConnectRequest) -> Connection:
    """As `connect`, for older clients."""
    return (await connect(call, sandbox_id, body)).value


class TimeoutRequest(Shape, frozen=True):
    timeout: Seconds


@route("POST", "/sandboxes/<sandbox_id>/timeout", 204)
async def set_timeout(call: Call, sandbox_id: str, body: TimeoutRequest) -> None:
    """The deadline becomes this many seconds from now, even if that is sooner."""
    await actor_of(call, sandbox_id).ask(sandbox.SetTimeout(body.timeout))


class RefreshRequest(Shape, frozen=True):
    duration: Annotated[int, Meta(ge=0, le=3600)] = 15


@route("POST", "/sandboxes/<sandbox_id>/refreshes", 204)
async def refresh(call: Call, sandbox_id: str, body: RefreshRequest) -> None:
    """Keep the sandbox running for at least this many seconds."""
    await actor_of(call, sandbox_id).ask(sandbox.SetTimeout(body.duration, only_later=True))


@route("PUT", "/sandboxes/<sandbox_id>/network", 204)
async def update_network(call: Call, sandbox_id: str, body: shapes.NetworkUpdate) -> None:
    """Replace the egress policy, all at once. Connections that it now forbids are cut."""
    await actor_of(call, sandbox_id).ask(sandbox.SetEgress(body.policy(body)))


class RetentionRequest(Shape, frozen=True):
    paused_retention_seconds: shapes.Retention | None


@route("PUT", "/sandboxes/<sandbox_id>/paused-retention", 204)
async def set_retention(call: Call, sandbox_id: str, body: RetentionRequest) -> None:
    """How long the sandbox may stay paused before it is ended. With null it is kept for ever."""
    await actor_of(call, sandbox_id).ask(sandbox.SetRetention(body.paused_retention_seconds))


@route("GET", "/sandboxes/<sandbox_id>/custom-extension-params", 200)
async def get_params(call: Call, sandbox_id: str) -> dict[str, Any]:
    """What the operator's extension is told of this sandbox."""
    return call.node.records.find(sandbox_id, call.team).settings.extension_params


@route("PATCH", "/sandboxes/<sandbox_id>/custom-extension-params", 200)
async def patch_params(call: Call, sandbox_id: str, body: dict[str, Any]) -> dict[str, Any]:
    """Pass a change to the extension, which answers with the whole new value."""
    return await actor_of(call, sandbox_id).ask(sandbox.PatchParams(body))


class ForkRequest(Shape, frozen=True):
    count: Annotated[int, Meta(ge=1, le=FORKS_MAX)] = 1
    timeout: Seconds | None = None
    step: steps.StepNumber | None = None
    clock: steps.Clock | None = None
    seed: steps.Seed | None = None


class ForkError(Shape, frozen=True):
    code: int
    message: str


class Forked(Shape, frozen=True):
    sandbox: Connection | None = None
    error: ForkError | None = None


@route("POST", "/sandboxes/<sandbox_id>/fork", 201)
async def fork(call: Call, sandbox_id: str, body: ForkRequest) -> list[Forked]:
    """Start copies of a running sandbox, which runs on, or of a step of its tree. Each succeeds or fails by itself."""
    parent = call.node.records.find(sandbox_id, call.team)
    pins = steps.pins(body.clock, body.seed)
    request = Fork(parent.id, body.count, body.timeout, body.step, pins, call.idempotency_key)
    return [
        Forked(error=ForkError(child.status, str(child)))
        if isinstance(child, AgentEnvError)
        else Forked(sandbox=_connection(call, child))
        for child in await call.node.address.ask(request)
    ]
