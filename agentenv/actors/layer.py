"""An actor for each layer in use. It fetches, syncs and publishes its file once, however many ask."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import assert_never

from agentenv import files
from agentenv.actors.leases import Leases
from agentenv.model import LayerId, Stack, new_id
from agentenv.storage import layers
from agentenv.storage.repository import Repository
from agentenv.supervisor import Mailbox, Message, Supervisor
from agentenv.tasks import gather, in_thread


class Fetch(Message["LayerMessage", None], frozen=True):
    """Have the file on this node."""


class Sync(Message["LayerMessage", None], frozen=True):
    pass


class Publish(Message["LayerMessage", None], frozen=True):
    pass


LayerMessage = Fetch | Sync | Publish


class Lease:
    """Keeps layers from being swept, also ones that are yet to be written. Once ended, it holds nothing more."""

    def __init__(self, leases: Leases[LayerMessage]) -> None:
        self._leases = leases
        self._layers: Stack | None = ()

    def hold(self, stack: Stack) -> None:
        if self._layers is not None:
            self._layers = stack
            self._leases.hold(self, stack)

    def new_layer(self) -> LayerId:
        layer = new_id()
        self.hold((*(self._layers or ()), layer))
        return layer

    def end(self) -> None:
        self.hold(())
        self._layers = None


class Layers:
    """The node's layer files. Callers hold a lease on those they name."""

    def __init__(self, supervisor: Supervisor, home: Path, repository: Repository, on_free: Callable[[], None]) -> None:
        self.directory = home / "layers"
        self.directory.mkdir(exist_ok=True)
        self.leases: Leases[LayerMessage] = Leases(supervisor, "layer", self._own)
        self._repository = repository
        self._on_free = on_free

    def path(self, layer: LayerId) -> Path:
        return self.directory / layer

    def paths(self, stack: Iterable[LayerId]) -> list[Path]:
        return [self.path(layer) for layer in stack]

    @contextmanager
    def lease(self, stack: Stack = ()) -> Iterator[Lease]:
        lease = Lease(self.leases)
        try:
            lease.hold(stack)
            yield lease
        finally:
            lease.end()

    async def fetch(self, stack: Stack) -> None:
        await gather(*(partial(self._ask, layer, Fetch()) for layer in stack if not self.path(layer).exists()))

    async def sync(self, stack: Stack) -> None:
        """Side by side, so that the file system can commit them all at once."""
        syncs = (partial(self._ask, layer, Sync()) for layer in stack)
        await gather(*syncs, partial(in_thread, files.sync, self.directory))

    async def publish(self, stack: Stack) -> None:
        await gather(*(partial(self._ask, layer, Publish()) for layer in stack))

    async def capped(self, stack: Stack, depth_max: int, lease: Lease) -> Stack:
        """The stack itself, or if it is too deep an equal one whose top layers are merged. The bottom never is."""
        if len(stack) <= depth_max:
            return stack
        merged = lease.new_layer()
        return (*stack[: await in_thread(_merge_top, self.paths(stack), self.path(merged))], merged)

    async def _ask(self, layer: LayerId, message: LayerMessage) -> None:
        await self.leases.owner(layer).ask(message)

    async def _own(self, layer: LayerId, mailbox: Mailbox[LayerMessage]) -> None:
        path = self.path(layer)
        done: set[LayerMessage] = set()

        async def handle(message: LayerMessage) -> None:
            if message in done:
                return
            match message:
                case Fetch():
                    await in_thread(self._repository.get_layer, layer, path)
                case Sync():
                    await in_thread(files.sync, path)
                case Publish():
                    await handle(Sync())  # Or after a power loss a torn copy here would hide the repository's.
                    await in_thread(self._repository.put_layer, path)
                case _:
                    assert_never(message)
            done.add(message)

        await self.leases.serve_while_held(layer, mailbox, handle)
        self._on_free()


def _merge_top(stack: list[Path], target: Path) -> int:
    """Merge the upper half, and each layer below that is not much larger than the result. Returns how many are left.

    So a large old layer is not copied again each time that small ones have piled up on it.
    """
    sizes = [layers.stored_bytes(path) for path in stack]
    kept = len(stack) // 2
    while kept > 1 and sizes[kept - 1] <= 2 * sum(sizes[kept:]):
        kept -= 1
    layers.merge(stack[kept:], target)
    return kept
