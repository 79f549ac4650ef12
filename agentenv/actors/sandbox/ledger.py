"""A sandbox's record, as its actor sees it: the only place where one is changed."""

import time
from typing import Any

from msgspec.structs import replace

from agentenv import metrics
from agentenv.actors.records import Records
from agentenv.actors.storage.leases import Lease
from agentenv.errors import Conflict
from agentenv.model import TRANSITIONS, Context, Ending, Event, Happening, Reason, Sandbox, Settings

HISTORY_MAX = 32


class Ledger:
    def __init__(self, records: Records, sandbox_id: str, lease: Lease) -> None:
        self.id = sandbox_id
        self._records, self._lease = records, lease
        if stored := self.stored:
            lease.hold(stored.snapshot.layers)

    @property
    def stored(self) -> Sandbox | None:
        """Also of one that has ended."""
        return self._records.table.get(self.id)

    @property
    def live(self) -> Sandbox | None:
        return self._records.sandboxes.get(self.id)

    @property
    def record(self) -> Sandbox:
        """Raises NotFound, with the reason if it has ended."""
        return self._records.find(self.id)

    @property
    def is_running(self) -> bool:
        return self.live is not None and self.live.state == "running"

    @property
    def is_awake(self) -> bool:
        return self.live is not None and self.live.is_awake

    def moved(self, event: Event, sandbox: Sandbox | None = None, note: str = "", **changes: Any) -> Sandbox:
        """The record as it would be after `event`, or an error if the table has no such move."""
        sandbox = sandbox or self.record
        if event not in TRANSITIONS[sandbox.state]:
            why = "is already paused" if event == "pause" else f"is {sandbox.state}; resume it first"
            raise Conflict(f"sandbox {self.id!r} {why}")
        history = (*sandbox.history, Happening(time.time(), note))[-HISTORY_MAX:] if note else sandbox.history
        return replace(sandbox, state=TRANSITIONS[sandbox.state][event], history=history, **changes)

    async def write(self, sandbox: Sandbox) -> None:
        await self._records.write(sandbox)
        self._lease.hold(sandbox.snapshot.layers)

    async def write_ending(self, reason: Reason, message: str) -> None:
        # The record stays for a while, but not the layers or the settings, which may be secret.
        sandbox = self.record
        remains = replace(
            sandbox,
            snapshot=replace(sandbox.snapshot, disk=(), drives=(), memory=(), device_state=None, context=Context()),
            settings=Settings(team=sandbox.settings.team, template_id=sandbox.settings.template_id),
            context=Context(),
            offer=None,
            parked=None,
        )
        await self.write(self.moved("end", remains, f"ended: {message}", ending=Ending(reason, message, time.time())))
        metrics.ENDINGS.labels(reason).inc()
