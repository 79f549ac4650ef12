"""What this node tells the others that it needs of a shared repository, so that no collection deletes it."""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

import trio

from agentenv.errors import Unavailable
from agentenv.storage import garbage
from agentenv.storage.repository import Repository
from agentenv.tasks import in_thread, within

COLLECTION_WAIT_SECONDS_MAX = 2 * garbage.DELETING_SECONDS_MAX


class Holdings:
    def __init__(self, repository: Repository, node_id: str, in_use: Callable[[], set[str]]) -> None:
        self.node_id = node_id
        self._repository, self._in_use = repository, in_use
        self.kits: set[str] = set()  # All that this server has run. A capture in flight may name any of them.
        self._pins = Counter[str]()
        self._announced: frozenset[str] | None = None
        self._writing = trio.Lock()

    def names(self) -> set[str]:
        return self._in_use() | self._pins.keys() | self.kits

    @asynccontextmanager
    async def pinned(self, names: Iterable[str]) -> AsyncIterator[None]:
        """Whichever of these exists inside the block stays, and then for as long as this node has it in use."""
        pins = Counter(set(names) if self._repository.shared else ())
        self._pins += pins
        try:
            if pins:
                await self.announce(only_for=frozenset(pins))
                late = Unavailable("a garbage collection of the repository is in the way; retry")
                with within(COLLECTION_WAIT_SECONDS_MAX, lambda: late):
                    while pins.keys() & await in_thread(garbage.condemned, self._repository):  # noqa: ASYNC110
                        await trio.sleep(garbage.COLLECTION_POLL_SECONDS)
            yield
        finally:
            self._pins -= pins

    async def announce(self, only_for: frozenset[str] = frozenset()) -> None:
        """Bring the repository's list up to date; with `only_for`, only if it lacks one of those."""
        async with self._writing:
            if only_for and only_for <= (self._announced or frozenset()):
                return
            if (names := frozenset(self.names())) != self._announced:
                self._announced = None  # A write that fails may have happened.
                await in_thread(garbage.hold, self._repository, self.node_id, names)
                self._announced = names
