"""What the server keeps: snapshots, templates and sandboxes, and the moves a sandbox may make.

These types are stored. A new field needs a default; any other change needs a new version and a migration.
"""

import base64
import os
from typing import Annotated, Literal

from msgspec import Meta, Struct

from agentenv.net.policy import Policy

LayerId = str
Stack = tuple[LayerId, ...]  # Bottom first.
Accelerator = Literal["kvm", "tcg"]

DEFAULT_TEAM = "default"
DEFAULT_TAG = "default"


def new_id() -> str:
    """20 of `[a-z2-7]`: it fits a host name, and it cannot be guessed, since knowing one opens public ports."""
    return base64.b32encode(os.urandom(15)).decode().lower()[:20]


class Machine(Struct, frozen=True):
    cpus: Annotated[int, Meta(ge=1, le=64)]
    memory_mib: Annotated[int, Meta(ge=128)]
    disk_mib: Annotated[int, Meta(ge=64)]


class Context(Struct, frozen=True):
    """What commands get unless they say otherwise."""

    user: str = "root"
    workdir: str | None = None
    env: dict[str, str] = {}


class Snapshot(Struct, frozen=True, kw_only=True):
    """Immutable. One with no device state and no memory is only a disk, and restoring it is a boot."""

    version: Literal[1] = 1
    id: str
    parent: str | None = None
    created_at: float
    kit: str
    accelerator: Accelerator
    machine: Machine
    context: Context
    disk: Stack
    memory: Stack = ()
    device_state: LayerId | None = None  # Not a layer in form, but kept, synced and published like one.

    @property
    def layers(self) -> Stack:
        return self.disk + self.memory + ((self.device_state,) if self.device_state else ())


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
Event = Literal["started", "pause", "resume", "capture", "update", "end"]

# A sandbox's actor takes requests one at a time, so none ever sees a move half made: a kill that arrives during a
# pause ends the paused sandbox.
TRANSITIONS: dict[State, dict[Event, State]] = {
    "starting": {"started": "running", "end": "ended"},
    "running": {"pause": "paused", "capture": "running", "update": "running", "end": "ended"},
    "paused": {"resume": "running", "end": "ended"},
    "ended": {},
}


class Ending(Struct, frozen=True):
    reason: Literal["killed", "deadline", "guest_shutdown", "host_fault"]
    message: str
    at: float


class Lifecycle(Struct, frozen=True):
    on_timeout: Literal["pause", "kill"] = "pause"
    keep_memory: bool = True  # In a pause at the deadline.
    auto_resume: bool = False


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


class VmRecord(Struct, frozen=True):
    """Enough to find a VM again. Its id also names its disk device, sockets and cgroup."""

    id: str
    pid: int
    mapped: Stack  # The memory layers that it maps.


class Sandbox(Struct, frozen=True, kw_only=True):
    id: str
    state: State
    settings: Settings
    context: Context
    envd_token: str
    traffic_token: str
    started_at: float
    timeout_seconds: float  # The length of its last lease of life.
    deadline: float
    snapshot: Snapshot  # What a paused sandbox resumes from. For a running one, only what its next capture builds on.
    vm: VmRecord | None = None  # A paused sandbox keeps its VM, frozen, for a short while.
    ending: Ending | None = None
