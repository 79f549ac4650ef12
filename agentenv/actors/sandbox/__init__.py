"""What can be asked of a sandbox. `actor` does it."""

from typing import Literal

from agentenv.actors.extension import Params
from agentenv.actors.storage.leases import Lease
from agentenv.model import Sandbox, Snapshot
from agentenv.net.policy import Policy
from agentenv.supervisor import Message
from agentenv.vmm.channel import Channel


class Start(Message["SandboxMessage", Sandbox], frozen=True):
    """The asker holds a lease on the snapshot. A repeat gets the sandbox that the first one made."""

    sandbox: Sandbox
    clones: int = 1
    popular: bool = False


class Pause(Message["SandboxMessage", None], frozen=True):
    keep_memory: bool = True


class Connect(Message["SandboxMessage", tuple[Sandbox, bool]], frozen=True):
    """Resume if paused, and live for at least this long. The reply says whether it was paused."""

    timeout_seconds: float
    keep_memory: bool = True


class SetTimeout(Message["SandboxMessage", None], frozen=True):
    seconds: float
    only_later: bool = False


class SetEgress(Message["SandboxMessage", None], frozen=True):
    policy: Policy


class SetRetention(Message["SandboxMessage", None], frozen=True):
    paused_seconds_max: int | None


class PatchParams(Message["SandboxMessage", Params], frozen=True):
    patch: Params


class Capture(Message["SandboxMessage", Sandbox], frozen=True):
    """Snapshot and carry on. The reply has the snapshot, which is not yet durable, and `lease` holds it."""

    lease: Lease
    keep_memory: bool = True
    clones: int = 1


class Rollback(Message["SandboxMessage", Sandbox], frozen=True):
    """Run on from this snapshot, which the asker holds a lease on. If that fails, the sandbox is as it was."""

    snapshot: Snapshot


Sunk = Literal["dropped", "parked", "spilled"]


class Sink(Message["SandboxMessage", Sunk | None], frozen=True):
    """Give up the VM, to free its memory. The reply is None if it has none, or is not idle."""

    even_if_busy: bool = False


class Drain(Message["SandboxMessage", bool], frozen=True):
    """Pause until the next request, on whichever node that comes. The reply says whether it was running."""


class OpenGuest(Message["SandboxMessage", Channel], frozen=True):
    """Streams do not pass through the mailbox: the asker talks to the agent itself."""

    may_resume: bool = True  # Otherwise it does not count as use, either.


class Kill(Message["SandboxMessage", None], frozen=True):
    pass


class Check(Message["SandboxMessage", None], frozen=True):
    """Look whether the VM is still there, and whether a paused sandbox has been kept long enough."""


class Offer(Message["SandboxMessage", None], frozen=True):
    """Let other nodes have the pause with this snapshot, whose layers are published."""

    snapshot_id: str


class Follow(Message["SandboxMessage", None], frozen=True):
    """Make the record agree with what other nodes have done."""


SandboxMessage = (
    Start | Pause | Connect | SetTimeout | SetEgress | SetRetention | PatchParams | Capture | OpenGuest | Kill | Check
    | Rollback | Sink | Drain | Offer | Follow
)  # fmt: skip
