"""The actor that tells the fetcher who its peers are. The fetcher does all the rest."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Literal

import msgspec

from agentenv.actors.node import Node
from agentenv.actors.rounds import repeat
from agentenv.errors import Invalid
from agentenv.storage import fetching
from agentenv.storage.objects import Directory
from agentenv.tasks import in_thread

ROUND_SECONDS = 2  # Also how soon a fetcher that was killed is back for its peers.
SECRET_KEY = "peers.json"


class Secret(msgspec.Struct, frozen=True, kw_only=True):
    """It is kept in the repository: whoever can read it there can read all that it gives access to."""

    version: Literal[1] = 1
    secret: bytes


class Peers:
    def __init__(self, node: Node) -> None:
        self._node, config = node, node.config.p2p
        # Gives each node's `host:port`, this one's too, without waiting. A fleet that knows its nodes replaces it.
        self.discover: Callable[[], Iterable[str]] = lambda: config.peers
        self._secret = b""
        if config.enabled:
            if not node.repository.shared:
                raise Invalid("p2p.enabled needs a shared repository; see [snapshot] and [backend]")
            node.supervisor.child("peers", partial(repeat, self._meet, ROUND_SECONDS, at_once=True))

    async def _meet(self) -> None:
        repository, config = self._node.repository, self._node.config
        if not self._secret:
            stored, _ = await in_thread(repository.read_or_create, SECRET_KEY, Secret(secret=os.urandom(32)))
            self._secret = stored.secret
        meeting = fetching.Meet(
            listen_addr=config.p2p.listen_addr,
            peers=tuple(dict.fromkeys(self.discover())),
            secret=self._secret,
            repository=str(repository.objects.root) if isinstance(repository.objects, Directory) else None,
            timeout_seconds=config.p2p.fetch_timeout_ms / 1000,
        )
        await in_thread(fetching.ask, config.home, meeting)
