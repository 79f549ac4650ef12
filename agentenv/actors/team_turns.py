"""A queue for work that needs VMs which no quota counts, so that one team cannot fill the node with them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

import trio

from agentenv.errors import Busy

WAITING_MAX = 1024  # For each team.


class TeamTurns:
    def __init__(self, what: str, at_once: int) -> None:
        self._what, self._at_once = what, at_once
        self._shares = WeakValueDictionary[str, trio.CapacityLimiter]()

    @asynccontextmanager
    async def turn(self, team: str) -> AsyncIterator[None]:
        share = self._shares.setdefault(team, trio.CapacityLimiter(self._at_once))
        if share.statistics().tasks_waiting >= WAITING_MAX:
            raise Busy(f"the team already has {WAITING_MAX} {self._what} waiting; retry when some have finished")
        async with share:
            yield
