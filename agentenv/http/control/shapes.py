"""A sandbox as E2B's clients describe it, and the translation to and from ours."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from agentenv.errors import Invalid
from agentenv.http.control.routing import Shape
from agentenv.model import Cpus, Ending, Ingress, Lifecycle, MemoryMib, Reason, Sandbox
from agentenv.net.policy import Policy, Rule

ENVD_VERSION = "0.6.4"  # The lowest that opens every feature gate in the clients.
METADATA_BYTES_MAX = 128 * 1024
ENV_BYTES_MAX = 256 * 1024
MOUNTS_MAX = 16

Seconds = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Retention = Annotated[int, Meta(ge=1, le=100 * 366 * 86400)]
Port = Annotated[int, Meta(ge=1, le=65535)]
EnvName = Annotated[str, Meta(pattern="^[^=\x00]+$")]
EnvValue = Annotated[str, Meta(pattern="^[^\x00]*$", max_length=128 * 1024)]

# E2B spells this one field unlike its neighbours, so people write it both ways.
_SNAKE_CASE: Any = msgspec.field(default=None, name="allow_internet_access")


class Egress(Shape, frozen=True):
    allow_out: tuple[str, ...] | None = None
    deny_out: tuple[str, ...] | None = None
    dns_servers: tuple[str, ...] | None = None
    rules: dict[str, tuple[Rule, ...]] | None = None
    egress_proxy: Any = None

    def policy(self, switches: "SandboxOptions | NetworkUpdate") -> Policy:
        allow_internet = False not in (switches.allow_internet_access, switches.allow_internet_in_snake_case)
        refuse_unsupported(egressProxy=self.egress_proxy)
        return Policy(
            allow_internet, self.allow_out or (), self.deny_out or (), self.dns_servers, self.rules or {}
        ).checked()


class NetworkUpdate(Egress, frozen=True, forbid_unknown_fields=True):
    allow_internet_access: bool | None = None
    allow_internet_in_snake_case: bool | None = _SNAKE_CASE


class Network(Egress, frozen=True, forbid_unknown_fields=True):
    allow_public_traffic: bool | None = None
    expose_localhost_ports: bool | None = None
    mask_request_host: Annotated[str, Meta(pattern=r"^[!-~]{1,255}$")] | None = None
    https_ports: Annotated[tuple[Port, ...], Meta(max_length=1024)] | None = None

    def ingress(self) -> Ingress:
        refuse_unsupported(**{"exposeLocalhostPorts: false": self.expose_localhost_ports is False})
        return Ingress(self.allow_public_traffic is not False, self.mask_request_host, self.https_ports or ())


class AutoResume(Shape, frozen=True):
    enabled: bool = False


class Mount(Shape, frozen=True):
    name: str
    path: Annotated[str, Meta(max_length=1024)]


class SandboxOptions(Shape, frozen=True):
    timeout: Seconds | None = None
    metadata: dict[str, str] | None = None
    env_vars: dict[EnvName, EnvValue] | None = None
    cpu_count: Cpus | None = None
    memory_mb: MemoryMib | None = None
    paused_retention_seconds: Retention | None = None
    custom_extension_params: dict[str, Any] | None = None
    auto_pause: bool | None = None
    auto_pause_memory: bool = True
    auto_resume: AutoResume | None = None
    allow_internet_access: bool | None = None
    allow_internet_in_snake_case: bool | None = _SNAKE_CASE
    network: Network | None = None
    volume_mounts: Annotated[tuple[Mount, ...], Meta(max_length=MOUNTS_MAX)] | None = None
    iam: Any = None

    def __post_init__(self) -> None:
        for name, pairs, limit in (
            ("metadata", self.metadata, METADATA_BYTES_MAX),
            ("envVars", self.env_vars, ENV_BYTES_MAX),
        ):
            if (size := len(msgspec.json.encode(pairs))) > limit:
                raise ValueError(f"{name} has {size} bytes, which is over the limit of {limit}")

    def lifecycle(self, default: Literal["pause", "kill"]) -> Lifecycle:
        on_timeout = default if self.auto_pause is None else "pause" if self.auto_pause else "kill"
        auto_resume = bool(self.auto_resume and self.auto_resume.enabled)
        if not self.auto_pause_memory and (on_timeout == "kill" or auto_resume):
            raise Invalid("autoPauseMemory: false needs autoPause, and cannot go with autoResume")
        return Lifecycle(on_timeout, self.auto_pause_memory, auto_resume, self.paused_retention_seconds)


class NewSandbox(SandboxOptions, frozen=True):
    template_id: str = "base"


class Described(Shape, frozen=True, kw_only=True):
    template_id: str
    sandbox_id: str
    client_id: str
    envd_version: str
    cpu_count: int
    memory_mb: int
    alias: str | None = None


class Connection(Described, frozen=True, kw_only=True):
    envd_access_token: str
    traffic_access_token: str | None = None
    domain: str


class Listed(Described, frozen=True, kw_only=True):
    started_at: datetime
    end_at: datetime
    disk_size_mb: int
    state: str
    metadata: dict[str, str]
    paused_retention_seconds: int | None
    expires_at: Annotated[datetime, Meta(description="When a paused sandbox's retention runs out.")] | None
    volume_mounts: list[Mount]
    envd_unresponsive_at_pause: bool = False


class LifecycleDetail(Shape, frozen=True):
    auto_resume: bool
    on_timeout: str


class Detail(Listed, frozen=True, kw_only=True):
    envd_access_token: str
    domain: str
    allow_internet_access: bool
    network: Network
    lifecycle: LifecycleDetail
    pause_mode: Literal["full", "filesystem"] | None = None
    accelerator: Annotated[str, Meta(description="`tcg` is emulation, which is about 10 times slower than `kvm`.")]


class EndingDetail(Shape, frozen=True):
    reason: Reason
    fault: Annotated[Literal["user", "host"], Meta(description="An episode that the host ended deserves no reward.")]
    message: str
    ended_at: datetime


def ending(ending: Ending) -> EndingDetail:
    return EndingDetail(ending.reason, ending.fault, ending.message, moment(ending.at))


def refuse_unsupported(**fields: object) -> None:
    """What we would not enforce is refused, never ignored."""
    for name, value in fields.items():
        if value:
            raise Invalid(f"{name} is not supported by this server")


def connection(sandbox: Sandbox, domain: str) -> Connection:
    traffic_token = None if sandbox.settings.ingress.public else sandbox.traffic_token
    return Connection(
        **_described(sandbox), envd_access_token=sandbox.envd_token, traffic_access_token=traffic_token, domain=domain
    )


def listed(sandbox: Sandbox, expiry_seconds: float = 0) -> Listed:
    retention = sandbox.settings.lifecycle.paused_seconds_max
    return Listed(
        **_described(sandbox),
        started_at=moment(sandbox.started_at),
        end_at=moment(sandbox.deadline),
        disk_size_mb=sandbox.snapshot.machine.disk_mib,
        state=sandbox.state,
        metadata=sandbox.settings.metadata,
        paused_retention_seconds=retention,
        expires_at=moment(end) if (end := sandbox.expires_at(expiry_seconds)) else None,
        volume_mounts=[Mount(mount.name, mount.path) for mount in sandbox.settings.volumes],
        envd_unresponsive_at_pause=sandbox.unresponsive_at_pause,
    )


def detail(sandbox: Sandbox, domain: str, expiry_seconds: float) -> Detail:
    egress, ingress, lifecycle = sandbox.settings.egress, sandbox.settings.ingress, sandbox.settings.lifecycle
    network = Network(
        allow_out=egress.allow_out or None,
        deny_out=egress.deny_out or None,
        dns_servers=egress.dns_servers,
        rules=egress.shown_rules() or None,
        allow_public_traffic=ingress.public,
        expose_localhost_ports=True,
        mask_request_host=ingress.mask_host,
        https_ports=ingress.https_ports or None,
    )
    return Detail(
        **msgspec.structs.asdict(listed(sandbox, expiry_seconds)),
        envd_access_token=sandbox.envd_token,
        domain=domain,
        allow_internet_access=egress.allow_internet,
        network=network,
        lifecycle=LifecycleDetail(lifecycle.auto_resume, lifecycle.on_timeout),
        pause_mode=None if sandbox.state != "paused" else "full" if sandbox.snapshot.memory else "filesystem",
        accelerator=sandbox.snapshot.accelerator,
    )


def moment(unix_seconds: float) -> datetime:
    return datetime.fromtimestamp(unix_seconds, UTC)


def _described(sandbox: Sandbox) -> dict[str, Any]:
    return {
        "template_id": sandbox.settings.template_id,
        "sandbox_id": sandbox.id,
        "client_id": "agentenv",
        "envd_version": ENVD_VERSION,
        "cpu_count": sandbox.snapshot.machine.cpus,
        "memory_mb": sandbox.snapshot.machine.memory_mib,
        "alias": sandbox.settings.alias,
    }
