"""Holds each team to its quota, and the node to its memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from agentenv.actors.accounts import Accounts
from agentenv.actors.records import Records
from agentenv.errors import Busy, OverQuota
from agentenv.model import Sandbox

CLONE_MIB = 64  # What one that is starting will have taken after its first command.


class Quotas:
    def __init__(self, accounts: Accounts, records: Records, available_mib_min: int) -> None:
        self._accounts, self._records, self._available_mib_min = accounts, records, available_mib_min
        self._starting: dict[str, Sandbox] = {}

    @property
    def starting_count(self) -> int:
        return len(self._starting)

    @contextmanager
    def admitting(self, sandbox: Sandbox) -> Iterator[None]:
        """Count a sandbox as running while it starts, so that many at once cannot pass the limit together."""
        team = sandbox.settings.team
        if quota := self._accounts.quotas.get(team):
            everyone = (
                {each.id: each for each in self._records.sandboxes.all()} | self._starting | {sandbox.id: sandbox}
            )
            own = [each for each in everyone.values() if each.settings.team == team]
            running = [each for each in own if each.state != "paused" or each is sandbox or each.id in self._starting]
            memory_mib = sum(each.snapshot.machine.memory_mib for each in running)
            _check(team, "sandboxes", len(running), quota.running_sandboxes)
            _check(team, "MiB of sandbox memory", memory_mib, quota.running_memory_mib)
            if sandbox.state == "starting":
                _check(team, "sandboxes, paused ones included", len(own), quota.sandboxes)
        available_mib = (psutil.virtual_memory().available >> 20) - CLONE_MIB * len(self._starting)
        if available_mib - CLONE_MIB < self._available_mib_min:
            raise Busy(
                f"the host has only {max(available_mib, 0)} MiB of memory to spare (see "
                "orchestrator.min_available_memory_mib); retry, or pause or kill some sandboxes"
            )
        self._starting[sandbox.id] = sandbox
        try:
            yield
        finally:
            del self._starting[sandbox.id]

    def check_templates(self, team: str, count: int) -> None:
        if quota := self._accounts.quotas.get(team):
            _check(team, "templates and snapshots", count, quota.templates)


def _check(team: str, what: str, wanted: int, limit: int | None) -> None:
    if limit is not None and wanted > limit:
        # Harnesses wait for a free place when they see "maximum number of concurrent".
        raise OverQuota(f"team {team!r} has reached its maximum number of concurrent {what} ({limit})")
