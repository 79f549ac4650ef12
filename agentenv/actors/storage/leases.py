"""Resources that last as long as someone holds them, each owned by an actor.

The count is kept here, outside the actors, so that neither a holder's restart nor an owner's loses it.
"""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, Generic, TypeVar

from agentenv.model import LayerId, Stack, new_id
from agentenv.supervisor import Address, Handler, Mailbox, Message, Supervisor

P = TypeVar("P")


class Unleased(Message[Any, None], frozen=True):
    """The last holder has let go."""


class Leases(Generic[P]):
    def __init__(self, supervisor: Supervisor, kind: str, owner: Callable[[str, Mailbox[P]], Awaitable[None]]) -> None:
        self._supervisor, self._kind, self._owner = supervisor, kind, owner
        self._by_holder: dict[object, frozenset[str]] = {}
        self._counts: Counter[str] = Counter()

    def hold(self, holder: object, resources: Iterable[str]) -> None:
        """From now on `holder` holds exactly these."""
        old, new = self._by_holder.pop(holder, frozenset()), frozenset(resources)
        if new:
            self._by_holder[holder] = new
        self._counts.update(new - old)
        for resource in old - new:
            self._counts[resource] -= 1
            if not self._counts[resource]:
                del self._counts[resource]
                self.owner(resource).tell(Unleased())

    def release(self, holder: object) -> None:
        self.hold(holder, ())

    def held(self) -> set[str]:
        return set(self._counts)

    def owner(self, resource: str) -> Address[P]:
        return self._supervisor.child(f"{self._kind}-{resource}", partial(self._owner, resource))

    async def serve_while_held(self, resource: str, mailbox: Mailbox[P], handler: Handler[P]) -> None:
        """For the owner, which then removes the resource and returns."""

        async def handle(message: P) -> object:
            return None if isinstance(message, Unleased) else await handler(message)

        while resource in self._counts or len(mailbox):
            await mailbox.answer_next(handle)


class Lease:
    """Keeps layers from being swept, also ones that are yet to be written. Once ended, it holds nothing more."""

    def __init__(self, leases: Leases[Any]) -> None:
        self._leases = leases
        self._layers: Stack | None = ()

    def hold(self, stack: Stack) -> None:
        if self._layers is not None:
            self._layers = stack
            self._leases.hold(self, stack)

    def add(self, layer: LayerId) -> LayerId:
        self.hold((*(self._layers or ()), layer))
        return layer

    def new_layer(self) -> LayerId:
        return self.add(new_id())

    def end(self) -> None:
        self.hold(())
        self._layers = None
