"""How a paused sandbox passes between nodes. Only its own actor calls this, so never during one of its moves.

A node offers a pause by writing the record into the repository. From then on nobody, that node included, may resume,
change or end it without first taking it, which is a conditional write that removes the offer.
"""

import trio
from msgspec.structs import replace

from agentenv.actors.repository.holdings import Holdings
from agentenv.model import Sandbox
from agentenv.storage.repository import Custody, Repository, custody_key
from agentenv.tasks import in_thread

REQUESTS_AT_ONCE = 8  # In an outage more would take up the threads that creates and pauses need.


class Custodian:
    def __init__(self, repository: Repository, holdings: Holdings) -> None:
        self._repository, self._holdings, self._node = repository, holdings, holdings.node_id
        self._turns = trio.CapacityLimiter(REQUESTS_AT_ONCE)

    async def offer(self, sandbox: Sandbox) -> None:
        """Its layers are published. If another node has had it since an earlier attempt, nothing changes."""
        offered = Custody(node=self._node, offer=replace(sandbox, vm=None, offer="made"))

        def change(old: Custody | None) -> Custody | None:
            return offered if old is None or self._is_ours(old) else None

        async with self._turns, self._holdings.pinned((sandbox.id, *sandbox.snapshot.layers)):
            await in_thread(self._repository.change_custody, sandbox.id, change)

    async def take(self, sandbox: Sandbox) -> bool:
        """Whether this pause is now this node's alone."""

        def change(old: Custody | None) -> Custody | None:
            # Written even if it seems to be ours, so that an offer which is still on its way fails.
            return Custody(node=self._node) if self.stands(sandbox, old) else None

        async with self._turns, self._holdings.pinned((sandbox.id, *sandbox.snapshot.layers)):
            custody = await in_thread(self._repository.change_custody, sandbox.id, change)
        return custody is not None and self._is_ours(custody)

    async def look_up(self, sandbox_id: str) -> Custody | None:
        async with self._turns:
            return await in_thread(self._repository.read, custody_key(sandbox_id), Custody)

    def stands(self, sandbox: Sandbox, custody: Custody | None) -> bool:
        """Whether no other node has taken this pause."""
        if custody is None:  # Never written, or collected after the sandbox had ended elsewhere.
            return sandbox.offer != "made"
        return custody.offer.offer_id == sandbox.offer_id if custody.offer else custody.node == self._node

    def _is_ours(self, custody: Custody) -> bool:
        return custody.node == self._node and not custody.offer
