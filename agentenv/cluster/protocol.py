"""What can be asked of a scheduler: the gRPC service `agentenv.v1.Scheduler`, with a method for each `Request`.

Messages are JSON (`application/grpc+json`). `Member` and `Binding` are also what etcd stores.
"""

from typing import Generic, Literal, TypeVar

from msgspec import Struct

ACCOUNTS_PER_REPLY = 500

R = TypeVar("R")

# Only a `ready` node gets new work. One is `closed` if discovery does not list it as ready, or if it is catching up.
# One that is `starting` has no sandbox and does not listen yet.
Status = Literal["starting", "ready", "closed", "draining"]
Duty = Literal["builds", "imports"]


class Request(Struct, Generic[R], frozen=True):
    """`R` is its reply."""


class Place(Struct, frozen=True):
    id: str
    endpoint: str  # Empty until discovery has listed it.
    status: Status


class Member(Struct, frozen=True, kw_only=True):
    """A node, for as long as its lease lasts."""

    version: Literal[1] = 1
    place: Place
    home: str  # Tells two hosts with one id apart.
    available_mib: int
    templates: tuple[str, ...] = ()  # The names and ids of those whose layers it holds.


class Binding(Struct, frozen=True, kw_only=True):
    """Which node last had a sandbox to itself. While it says `running`, the repository has no offer of it."""

    version: Literal[1] = 1
    node: str
    home: str  # A node that comes back with an empty disk is another node.
    team: str
    state: Literal["running", "paused", "ended", "lost"]
    epoch: int  # Only a higher one replaces it, so a request that arrives late does nothing.


class Lease(Struct, frozen=True):
    id: int  # Another than last time means that the node has been without one, whatever its own clock says.
    seconds: int
    accounts_revision: int


class Heartbeat(Request[Lease], frozen=True):
    member: Member


class Leave(Request[None], frozen=True):
    node: str
    lease: int  # So that one which arrives late cannot end the next.


class ListNodes(Request[list[Place]], frozen=True):
    pass


class Schedule(Request[Place | None], frozen=True):
    """A node for a new sandbox, if any is ready."""

    template: str = ""
    avoid: tuple[str, ...] = ()


class Limits(Struct, frozen=True):
    running_sandboxes: int | None = None
    running_memory_mib: int | None = None
    sandboxes: int | None = None


class Bound(Struct, frozen=True):
    binding: Binding  # As it now stands, which may not be as was asked.
    over: str = ""  # The field of `Limits` that the team has now passed. The asker undoes the binding.


class Bind(Request[Bound], frozen=True):
    sandbox_id: str
    binding: Binding
    memory_mib: int = 0
    is_new: bool = False  # Then it replaces no other node's.
    limits: Limits | None = None


class Found(Struct, frozen=True):
    binding: Binding | None
    place: Place | None = None  # None if its node is down.


class LookUp(Request[Found], frozen=True):
    """A sandbox that ran on a node whose lease has run out is lost from this moment, for good."""

    sandbox_id: str


class FindKeeper(Request[Place | None], frozen=True):
    """The node that has a team's builds or imports. If that is down or draining, it is None, and then `candidate`."""

    team: str
    duty: Duty
    candidate: str = ""


class Account(Struct, frozen=True):
    name: str
    sealed: bytes  # Empty once it is deleted.
    revision: int = 0


class PutAccount(Request[bool], frozen=True):
    """Refused if it has changed since `account.revision`, so that one which arrives late cannot undo a revocation."""

    account: Account


class ListAccounts(Request[list[Account]], frozen=True):
    """The next of those that have changed since, oldest change first. If etcd has gone back in time, of all."""

    after_revision: int


REQUESTS = (Heartbeat, Leave, ListNodes, Schedule, Bind, LookUp, FindKeeper, PutAccount, ListAccounts)
