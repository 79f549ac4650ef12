"""Which peer the fetcher asks for what.

Each stripe of a blob has an owner among the nodes, by rendezvous hashing. All ask the owner, which reads the repository
if it must, so nodes that miss at the same moment cause one read and need no directory. Before it does, the owner asks
the next in rank for what they have cached: one of them was the owner before it joined, or while it was away.
"""

import hashlib
import heapq
import logging
from collections.abc import Awaitable, Callable
from functools import partial

import httpx
import trio
from msgspec.structs import replace

from agentenv import errors
from agentenv.storage import peer_http
from agentenv.storage.cache import CHUNK_BYTES
from agentenv.storage.fetching import Blob, Meet
from agentenv.tasks import gather

STRIPE_BYTES = 16 * CHUNK_BYTES
HOLDERS_ASKED = 2
SHUNNED_SECONDS = 10  # After a peer's failure.
MEETING_SECONDS = 60  # Unless it is renewed. The fetcher outlives the server, whose next start may have no peers.

log = logging.getLogger(__name__)

IsRight = Callable[[bytes], Awaitable[bool]]
Ask = Callable[[Blob, int, int, IsRight], Awaitable[bytes | None]]
# A range of a blob's content. Unless the last argument is true, only from the cache.
Lend = Callable[[Blob, int, int, bool], Awaitable[bytes | None]]


class Fleet:
    def __init__(self, nursery: trio.Nursery, lend: Lend) -> None:
        self._nursery, self._lend = nursery, lend
        self._meeting: Meet | None = None
        self._listening = trio.CancelScope(deadline=0)
        self._client: httpx.AsyncClient | None = None
        self._shunned_until: dict[str, float] = {}

    def meet(self, meeting: Meet) -> None:
        if not (self._is_on and self._meeting and self._meeting.listen_addr == meeting.listen_addr):
            self._listening.deadline = 0
            listener, self._listening = peer_http.listen(meeting.listen_addr), trio.CancelScope()
            self._nursery.start_soon(self._serve, listener, self._listening)
        self._meeting, self._client = meeting, self._client or peer_http.new_client()
        self._listening.deadline = trio.current_time() + MEETING_SECONDS
        self._shunned_until = {peer: end for peer, end in self._shunned_until.items() if end > trio.current_time()}

    def shares(self, blob: Blob) -> bool:
        """Only the repository's blobs are: a registry decides for itself who may read its own."""
        return self._is_on and blob == self._in_repository("blobs", blob.digest, blob.size)

    def chunk_digests_of(self, blob: Blob) -> Blob:
        return replace(blob, place=self._in_repository("chunks", blob.digest, 0).place)

    async def from_owner(self, blob: Blob, offset: int, size: int, is_right: IsRight) -> bytes | None:
        """None if that is this node, or fails."""
        for owner in self._others(self._ranked(blob, offset)[:1]):
            return await self._ask(owner, peer_http.Wanted(blob.digest, blob.size, offset, size, True), is_right)
        return None

    async def from_holder(self, blob: Blob, offset: int, size: int, is_right: IsRight) -> bytes | None:
        wanted, holders = peer_http.Wanted(blob.digest, blob.size, offset, size, False), self._ranked(blob, offset)[1:]
        answers = await gather(*(partial(self._ask, peer, wanted, is_right) for peer in self._others(holders)))
        return next(filter(None, answers), None)

    @property
    def _is_on(self) -> bool:
        return self._listening.deadline > trio.current_time()

    @property
    def _met(self) -> Meet:
        assert self._meeting
        return self._meeting

    def _in_repository(self, folder: str, digest: str, size: int) -> Blob:
        return Blob(self._met.place(f"{folder}/{digest.removeprefix('sha256:')}"), digest, size)

    def _ranked(self, blob: Blob, offset: int) -> list[str]:
        def weight(peer: str) -> bytes:
            return hashlib.sha256(f"{blob.digest} {offset // STRIPE_BYTES} {peer}".encode()).digest()

        now = trio.current_time()
        well = (peer for peer in self._met.peers if self._shunned_until.get(peer, 0) <= now)
        return heapq.nlargest(1 + HOLDERS_ASKED, well, weight)

    def _others(self, peers: list[str]) -> list[str]:
        """A node that is known by another address than it listens on asks itself, which works too."""
        return [peer for peer in peers if peer != self._met.listen_addr]

    async def _ask(self, peer: str, wanted: peer_http.Wanted, is_right: IsRight) -> bytes | None:
        assert self._client
        try:
            data = await peer_http.get(self._client, peer, wanted, self._met.secret, self._met.timeout_seconds)
        except errors.Unavailable as error:
            cause = str(error)
        else:
            if data is None or await is_right(data):
                return data
            cause = f"what it sent of {wanted.digest} does not match the repository's digests"
        if self._shunned_until.get(peer, 0) <= trio.current_time():
            log.warning("doing without the peer %s for a while: %s", peer, cause)
        self._shunned_until[peer] = trio.current_time() + SHUNNED_SECONDS
        return None

    async def _serve(self, listener: trio.SocketListener, scope: trio.CancelScope) -> None:
        """Connections are not cancelled with the listener, since others may be waiting for what they load."""

        async def lend(wanted: peer_http.Wanted) -> bytes | None:
            blob = self._in_repository("blobs", wanted.digest, wanted.blob_size)
            return await self._lend(blob, wanted.offset, wanted.size, wanted.may_load) if self._is_on else None

        with scope:
            await peer_http.serve(listener, self._nursery, lambda: self._met.secret, lend)
