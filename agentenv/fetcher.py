"""The process that fetches remote layers. The storage keeper starts it when it is first needed, and it ends with that.

Usage: python -m agentenv.fetcher HOME KEEPER_PID LISTENER_FD

It stands above `storage` because it joins that to the registry client of `images`.
"""

import os
import sys
from collections import OrderedDict
from pathlib import Path

import trio

from agentenv import errors, linux
from agentenv.images.credentials import Credentials
from agentenv.images.reference import Reference
from agentenv.images.registry import Documents, Repository
from agentenv.images.settings import ResolverConfig
from agentenv.storage import keeper, loading
from agentenv.storage.fetching import InRegistry
from agentenv.storage.settings import Login, Sources
from agentenv.storage.sources import Reader
from agentenv.tasks import end_of_process

SESSIONS_MAX = 64


class Session:
    """The token and the connections for range requests to one repository."""

    def __init__(self, sources: Sources, login: Login | None, place: InRegistry) -> None:
        self.users = 0
        self.repository = Repository(
            Reference(place.registry, place.repository, "", ""),
            ResolverConfig(insecure_registries=sources.insecure_registries, docker_config=sources.docker_config),
            Credentials(login.username, login.password) if login else None,
            Documents(),
        )


class Registries:
    def __init__(self) -> None:
        self._sessions: OrderedDict[tuple[Sources, Login | None, InRegistry], Session] = OrderedDict()
        self._retired: list[Session] = []

    async def read(
        self, sources: Sources, login: Login | None, place: InRegistry, digest: str, offset: int, size: int
    ) -> bytes:
        key = (sources, login, place)
        session = self._sessions[key] = self._sessions.get(key) or Session(*key)
        self._sessions.move_to_end(key)
        if len(self._sessions) > SESSIONS_MAX:
            self._retired.append(self._sessions.popitem(last=False)[1])
        session.users += 1
        try:
            return await session.repository.read_range(digest, offset, size)
        except errors.Unavailable:
            if self._sessions.get(key) is session:  # The next one resolves the name again.
                self._retired.append(self._sessions.pop(key))
            raise
        finally:
            session.users -= 1
            unused = [each for each in self._retired if not each.users]
            self._retired = [each for each in self._retired if each.users]
            for each in unused:
                await each.repository.aclose()


async def run(home: Path, keeper_pid: int, listener: int) -> None:
    async with trio.open_nursery() as nursery:
        if (parent := keeper.watch(keeper_pid)) is not None:
            nursery.start_soon(loading.serve, home, Reader(home, Registries().read), listener)
            await end_of_process(parent)
        os._exit(0)  # Threads may be stuck in reads.


if __name__ == "__main__":
    linux.keep_freed_memory()
    trio.run(run, Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
