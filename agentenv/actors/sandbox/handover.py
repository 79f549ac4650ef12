"""What a sandbox's actor does about other nodes: it offers its pause, takes it back, and follows what they did."""

from msgspec.structs import replace

from agentenv.actors.repository.custody import Custodian
from agentenv.actors.sandbox.ledger import Ledger
from agentenv.actors.sandbox.machine import SandboxVm
from agentenv.errors import Conflict, NotFound
from agentenv.model import new_id

MOVED = "another node has taken it over"


class Handover:
    def __init__(self, custodian: Custodian, ledger: Ledger, machine: SandboxVm) -> None:
        self._custodian, self._ledger, self._machine = custodian, ledger, machine

    async def offer(self, snapshot_id: str) -> None:
        ledger, sandbox = self._ledger, self._ledger.record
        if (sandbox.state, sandbox.snapshot.id) != ("paused", snapshot_id):
            raise Conflict(f"sandbox {ledger.id!r} was resumed before its upload had ended")
        if not sandbox.offer:  # Durable first, so that after a crash this node does not resume it unasked.
            await ledger.write(replace(sandbox, offer="begun", offer_id=new_id()))
        if ledger.record.offer == "begun":
            await self._custodian.offer(ledger.record)
            await ledger.write(replace(ledger.record, offer="made"))

    async def take(self) -> None:
        """Before any change to a paused sandbox. With no offer there is nobody to ask."""
        if not (sandbox := self._ledger.record).offer:
            return
        if not await self._custodian.take(sandbox):
            await self._machine.end("moved", MOVED)
            raise NotFound(f"sandbox {sandbox.id!r} was not found: {MOVED}")
        await self._ledger.write(replace(sandbox, offer=None))

    async def follow(self) -> None:
        sandbox = self._ledger.stored
        if sandbox and not sandbox.offer and not (sandbox.ending and sandbox.ending.reason == "moved"):
            return
        custody = await self._custodian.look_up(self._ledger.id)
        if sandbox and not sandbox.ending:
            if self._custodian.stands(sandbox, custody):
                if custody and not custody.offer and sandbox.offer == "made":  # Taken here, just before a crash.
                    await self.take()
                return
            await self._machine.end("moved", MOVED)
        if custody and custody.offer:
            await self._machine.drop()
            await self._ledger.write(custody.offer)
