"""The durable record of each sandbox: it says what should exist, and an actor's start makes it so."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping

from agentenv.errors import NotFound
from agentenv.model import Ending, Sandbox
from agentenv.storage.database import Database, Table


class Ended(NotFound):
    def __init__(self, sandbox_id: str, ending: Ending) -> None:
        super().__init__(f"sandbox {sandbox_id!r} was not found: {ending.message} ({ending.reason})")
        self.ending = ending


class Records:
    def __init__(self, database: Database) -> None:
        self.table = Table(database, "sandboxes", Sandbox)  # Lately ended ones too, to say what became of them.
        self.sandboxes = _Live(self.table)
        self.write: Callable[[Sandbox], Awaitable[None]] = self.store  # A fleet puts its bindings in between.
        self.starting: dict[str, Sandbox] = {}  # On their way to running. `quotas` lists them.
        # So that frequent work need not pass over all that are paused or have ended.
        self.running: dict[str, Sandbox] = {}
        self.count_by_team: Counter[str] = Counter()
        self._families: dict[str, dict[str, Sandbox]] = {}
        for sandbox in self.sandboxes.all():
            self._index(sandbox)

    async def store(self, sandbox: Sandbox) -> None:
        await self.table.put(sandbox.id, sandbox)
        self._index(sandbox)

    def family(self, root: str) -> list[Sandbox]:
        """The running and paused sandboxes of one tree."""
        return list(self._families.get(root, {}).values())

    def _index(self, sandbox: Sandbox) -> None:
        family = self._families.setdefault(sandbox.root, {})
        if family.pop(sandbox.id, None):
            self.count_by_team[sandbox.settings.team] -= 1
        if not sandbox.ending:
            family[sandbox.id] = sandbox
            self.count_by_team[sandbox.settings.team] += 1
        elif not family:
            del self._families[sandbox.root]
        if sandbox.state == "running":
            self.running[sandbox.id] = sandbox
        else:
            self.running.pop(sandbox.id, None)

    def find(self, sandbox_id: str, team: str | None = None) -> Sandbox:
        """A running or paused sandbox. Another team's does not exist."""
        sandbox = self.table.get(sandbox_id)
        if sandbox is None or team not in (None, sandbox.settings.team):
            raise NotFound(f"sandbox {sandbox_id!r} was not found")
        if sandbox.ending:
            raise Ended(sandbox_id, sandbox.ending)
        return sandbox


class _Live(Mapping[str, Sandbox]):
    def __init__(self, table: Table[Sandbox]) -> None:
        self._table = table

    def __getitem__(self, sandbox_id: str) -> Sandbox:
        if (sandbox := self._table[sandbox_id]).ending:
            raise KeyError(sandbox_id)
        return sandbox

    def __iter__(self) -> Iterator[str]:
        return (sandbox.id for sandbox in self.all())

    def __len__(self) -> int:
        return len(self.all())

    def all(self) -> list[Sandbox]:
        return [sandbox for sandbox in self._table.all() if not sandbox.ending]
