"""The process that fetches remote layers. The storage keeper starts it when it is first needed, and it ends with that.

Usage: python -m agentenv.fetcher HOME KEEPER_PID LISTENER_FD

It stands above `storage` because it joins that to the registry client of `images`.
"""

import os
import sys
from collections import OrderedDict
from contextlib import AsyncExitStack, aclosing
from functools import partial
from pathlib import Path

import httpx
import trio

from agentenv import errors
from agentenv.images.credentials import Credentials
from agentenv.images.hosts import Hosts
from agentenv.images.reference import Reference, registry_named
from agentenv.images.registry import Documents, Repository
from agentenv.images.settings import ResolverConfig
from agentenv.storage import keeper, loading
from agentenv.storage.fetching import InRegistry
from agentenv.storage.settings import Login, Sources
from agentenv.storage.sources import Reader

SESSIONS_MAX = 64


class Session(Repository):
    """The token and the connections for range requests to one repository."""

    def __init__(self, sources: Sources, login: Login | None, place: InRegistry) -> None:
        self.closing = AsyncExitStack()
        self.users = 0
        super().__init__(
            Reference(place.registry, place.repository, "", ""),
            Hosts(set(map(registry_named, sources.insecure_registries)), self.closing),
            ResolverConfig(docker_config=sources.docker_config),
            Credentials(login.username, login.password) if login else None,
            Documents(),
        )

    async def read_range(self, digest: str, offset: int, size: int) -> bytes:
        return await self._retrying(partial(self._range, digest, offset, size))

    async def _range(self, digest: str, offset: int, size: int) -> bytes:
        response = await self._request("GET", f"blobs/{digest}", {"Range": f"bytes={offset}-{offset + size - 1}"})
        async with aclosing(response):
            if offset and not response.headers.get("Content-Range", "").startswith(f"bytes {offset}-"):
                raise errors.Damaged(f"{self.reference.registry} does not answer range requests")
            data = bytearray()
            async for piece in response.aiter_raw():
                data += piece
                if len(data) > size:
                    break
        return bytes(data[:size])

    async def _successful(self, response: httpx.Response) -> httpx.Response:
        if response.status_code in (404, 416):
            await response.aclose()
            raise errors.Damaged(f"{self.reference} lacks the blob, or a part of it")
        return await super()._successful(response)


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
            return await session.read_range(digest, offset, size)
        except errors.Unavailable:
            if self._sessions.get(key) is session:  # The next one resolves the name again.
                self._retired.append(self._sessions.pop(key))
            raise
        finally:
            session.users -= 1
            unused = [each for each in self._retired if not each.users]
            self._retired = [each for each in self._retired if each.users]
            for each in unused:
                await each.closing.aclose()


async def run(home: Path, keeper_pid: int, listener: int) -> None:
    async with trio.open_nursery() as nursery:
        if (parent := keeper.watch(keeper_pid)) is not None:
            nursery.start_soon(loading.serve, home, Reader(home, Registries().read), listener)
            await trio.lowlevel.wait_readable(parent)
        os._exit(0)  # Threads may be stuck in reads.


if __name__ == "__main__":
    trio.run(run, Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
