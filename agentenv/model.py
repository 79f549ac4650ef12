"""What the server keeps: snapshots, templates and sandboxes, and the moves a sandbox may make.

These types are stored. A new field needs a default; any other change needs a new version and a migration.
"""

import base64
import os
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct
from msgspec.structs import replace

from agentenv.net.policy import Policy

LayerId = str
Stack = tuple[LayerId, ...]  # Bottom first.
Accelerator = Literal["kvm", "tcg"]
VmmName = Literal["qemu", "firecracker"]
CpuModel = Literal["host", "x86-64-v2", "x86-64-v3", "x86-64-v4"]
Cpus = Annotated[int, Meta(ge=1, le=64)]
MemoryMib = Annotated[int, Meta(ge=128, le=1 << 20)]
DiskMib = Annotated[int, Meta(ge=64, le=1 << 23)]

DEFAULT_TEAM = "default"
DEFAULT_TAG = "default"


def new_id(random_bytes: bytes | None = None) -> str:
    """20 of `[a-z2-7]`: it fits a host name, and it cannot be guessed, since knowing one opens public ports."""
    return base64.b32encode(random_bytes or os.urandom(15)).decode().lower()[:20]


class Machine(Struct, frozen=True):
    cpus: Cpus
    memory_mib: MemoryMib
    disk_mib: DiskMib


class Cpu(Struct, frozen=True):
    """What a guest on KVM has seen of its host's CPU. Under emulation its kit decides that, and this is empty."""

    model: CpuModel = "host"
    vendor: str = ""
    features: tuple[str, ...] = ()


class Context(Struct, frozen=True):
    """What commands get unless they say otherwise, and what else their image said."""

    user: str = "root"
    workdir: str | None = None
    env: dict[str, str] = {}
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    ports: tuple[str, ...] = ()
    volumes: tuple[str, ...] = ()
    labels: dict[str, str] = {}


class Drive(Struct, frozen=True):
    """A disk beside the root."""

    id: str
    mount_path: str
    sub_path: str  # The directory of the disk that appears there.
    read_only: bool
    size_mib: int
    stack: Stack


class VolumeMount(Struct, frozen=True):
    volume_id: str
    name: str
    path: str


class Snapshot(Struct, frozen=True, kw_only=True):
    """Immutable. One with no device state and no memory is only a disk, and restoring it is a boot."""

    version: Literal[1] = 1
    id: str
    parent: str | None = None
    created_at: float
    kit: str
    vmm: VmmName = "qemu"
    accelerator: Accelerator
    cpu: Cpu = Cpu()
    machine: Machine
    context: Context
    disk: Stack
    drives: tuple[Drive, ...] = ()
    memory: Stack = ()
    # What its guest's kernel has mounted, which grants nothing. None if it never had a volume.
    mounted: tuple[VolumeMount, ...] | None = None
    device_state: LayerId | None = None  # Not a layer in form, but kept, synced and published like one.
    kernel_note: int | None = None  # Where in its memory the kernel describes itself: see `free_pages`.
    extension_params: dict[str, Any] = {}

    @property
    def disks(self) -> tuple[Stack, ...]:
        return (self.disk, *(drive.stack for drive in self.drives))

    @property
    def layers(self) -> Stack:
        return sum(self.disks, self.memory + ((self.device_state,) if self.device_state else ()))


class Template(Struct, frozen=True, kw_only=True):
    """Names for snapshots: each tag leads to one."""

    version: Literal[1] = 1
    id: str
    team: str | None  # None for the stock templates, which every team may start.
    name: str | None
    created_at: float
    tags: dict[str, str]
    sandbox_id: str | None = None  # Set if it was taken from a sandbox.


State = Literal["starting", "running", "paused", "ended"]
Event = Literal["started", "pause", "resume", "wake", "rollback", "capture", "update", "retain", "end"]

# A sandbox's actor takes requests one at a time, so none ever sees a move half made: a kill that arrives during a
# pause ends the paused sandbox.
TRANSITIONS: dict[State, dict[Event, State]] = {
    "starting": {"started": "running", "end": "ended"},
    "running": {
        "pause": "paused",
        "wake": "running",
        "rollback": "running",
        "capture": "running",
        "update": "running",
        "retain": "running",
        "end": "ended",
    },
    "paused": {"resume": "running", "retain": "paused", "end": "ended"},
    "ended": {},
}


UsersReason = Literal["killed", "deadline", "retention", "guest_shutdown", "guest_panic", "guest_out_of_memory"]
Reason = Literal[UsersReason, "disk_full", "host_fault", "node_lost", "moved"]


class Ending(Struct, frozen=True):
    reason: Reason
    message: str
    at: float

    @property
    def fault(self) -> Literal["user", "host"]:
        return "user" if self.reason in get_args(UsersReason) else "host"


class Lifecycle(Struct, frozen=True):
    on_timeout: Literal["pause", "kill"] = "pause"
    keep_memory: bool = True  # In a pause at the deadline.
    auto_resume: bool = False
    paused_seconds_max: int | None = None  # Then a paused sandbox is ended.


class Ingress(Struct, frozen=True):
    public: bool = True  # Otherwise the guest's ports need the traffic token.
    mask_host: str | None = None
    https_ports: tuple[int, ...] = ()


class Settings(Struct, frozen=True, kw_only=True):
    """What a sandbox's creator chose. A fork inherits it."""

    team: str = DEFAULT_TEAM
    template_id: str
    alias: str | None = None
    metadata: dict[str, str] = {}
    lifecycle: Lifecycle = Lifecycle()
    egress: Policy = Policy()
    ingress: Ingress = Ingress()
    volumes: tuple[VolumeMount, ...] = ()
    extension_params: dict[str, Any] = {}


class VmRecord(Struct, frozen=True):
    """Enough to find a VM again. Its id also names its devices, sockets and cgroup."""

    id: str
    pid: int
    mapped: Stack  # The memory layers that it maps.
    disks: int = 1
    vmm: VmmName = "qemu"

    @property
    def devices(self) -> list[str]:
        return [f"{self.id}{index or ''}" for index in range(self.disks)]


class Happening(Struct, frozen=True, array_like=True):
    at: float
    what: str


class Pins(Struct, frozen=True):
    """What a fork's guest starts with, instead of the host's time and fresh randomness."""

    clock_ns: int | None = None
    seed: bytes = b""


class Origin(Struct, frozen=True):
    """Where a fork comes from."""

    root: str  # The sandbox that its tree began with.
    parent: str
    step: str | None
    at: float
    pins: Pins = Pins()


class Sandbox(Struct, frozen=True, kw_only=True):
    id: str
    state: State
    settings: Settings
    context: Context
    envd_token: str
    traffic_token: str
    started_at: float
    timeout_seconds: float  # The length of its last lease of life.
    deadline: float  # For a paused one, when it was paused.
    snapshot: Snapshot  # What a paused sandbox resumes from. For a running one, only what its next capture builds on.
    vm: VmRecord | None = None  # A paused sandbox keeps its VM, frozen, for a short while.
    unresponsive_at_pause: bool = False  # Its deadline came while its agent did not answer, so only its disk is kept.
    instance: str = ""  # New each time that it starts or resumes.
    history: tuple[Happening, ...] = ()  # Its latest moves.
    ending: Ending | None = None
    offer: Literal["begun", "made"] | None = None  # If set, other nodes may have this pause too.
    offer_id: str = ""

    # Set while a running one has given up its VM to free memory. Then `snapshot` is exactly its state.
    parked: Literal["parked", "spilled"] | None = None
    drained_until: float = 0  # If a drain paused it, its deadline. Until then any request resumes it.
    rollbacks: int = 0
    origin: Origin | None = None

    @property
    def root(self) -> str:
        return self.origin.root if self.origin else self.id

    @property
    def pins(self) -> Pins:
        return self.origin.pins if self.origin else Pins()

    @property
    def is_awake(self) -> bool:
        return self.state == "running" and not self.parked

    def is_drained(self, now: float) -> bool:
        return self.state == "paused" and now < self.drained_until

    def with_settings(self, snapshot: Snapshot) -> Snapshot:
        """A snapshot of this sandbox passes these on."""
        return replace(snapshot, context=self.context, extension_params=self.settings.extension_params)

    def expires_at(self, expiry_seconds: float) -> float | None:
        """When a paused one has been kept long enough: by its own retention, or the operator's if that is not 0."""
        limits = [each for each in (self.settings.lifecycle.paused_seconds_max, expiry_seconds) if each]
        return max(self.deadline, self.drained_until) + min(limits) if limits and self.state == "paused" else None

    def overdue(self, now: float, expiry_seconds: float) -> Reason | None:
        """Why a paused one must now end, if it must."""
        if self.state == "paused" and self.settings.lifecycle.on_timeout == "kill" and 0 < self.drained_until < now:
            return "deadline"
        return "retention" if now > (self.expires_at(expiry_seconds) or now) else None
