"""The images that teams have uploaded. They cannot be pulled again, so they are kept apart from the cache."""

from typing import Literal, assert_never

import msgspec
import trio

from agentenv.actors.storage.layer import Layers
from agentenv.errors import NotFound, OverQuota
from agentenv.model import Context, Stack
from agentenv.storage.database import Database, Table
from agentenv.supervisor import Mailbox, Message

IMPORTS_PER_TEAM_MAX = 10_000


class Imported(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    team: str
    name: str
    digest: str
    created_at: float
    stack: Stack  # Of a file system that has no size yet.
    context: Context


class Keep(Message["ImportsMessage", None], frozen=True):
    """Its layers are synced, and the asker holds them."""

    image: Imported


class Forget(Message["ImportsMessage", None], frozen=True):
    team: str
    name: str


ImportsMessage = Keep | Forget


class Imports:
    """Anyone may read; only the actor writes."""

    def __init__(self, database: Database, layers: Layers) -> None:
        self._table, self._leases = Table(database, "imported_images", Imported), layers.leases
        for key, image in self._table.items():
            self._leases.hold((self, key), image.stack)

    def find(self, team: str, name: str) -> Imported | None:
        return self._table.get(f"{team} {name}")

    def of(self, team: str) -> list[Imported]:
        return [each for each in self._table.all() if each.team == team]

    async def run(self, mailbox: Mailbox[ImportsMessage]) -> None:
        while True:
            await mailbox.answer_next(self._handle)

    async def _handle(self, message: ImportsMessage) -> None:
        with trio.CancelScope(shield=True):  # So that leases and records always agree.
            match message:
                case Keep(image):
                    key = f"{image.team} {image.name}"
                    if key not in self._table and len(self.of(image.team)) >= IMPORTS_PER_TEAM_MAX:
                        raise OverQuota(f"a team may keep {IMPORTS_PER_TEAM_MAX} imported images; delete some")
                    await self._table.put(key, image)
                    self._leases.hold((self, key), image.stack)
                case Forget(team, name):
                    if (key := f"{team} {name}") not in self._table:
                        raise NotFound(f"no image has been imported as {name!r}")
                    await self._table.delete(key)
                    self._leases.release((self, key))
                case _:
                    assert_never(message)
