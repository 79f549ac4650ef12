"""Holds each team to its quota."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from agentenv.actors.accounts import Accounts
from agentenv.actors.records import Records
from agentenv.errors import OverQuota
from agentenv.model import Sandbox


class Quotas:
    def __init__(self, accounts: Accounts, records: Records) -> None:
        self._accounts, self._records = accounts, records
        self._starting = records.starting

    @property
    def starting_count(self) -> int:
        return len(self._starting)

    @contextmanager
    def admitting(self, sandbox: Sandbox) -> Iterator[None]:
        """Count a sandbox as running while it starts, so that many at once cannot pass the limit together."""
        team = sandbox.settings.team
        if quota := self._accounts.quotas.get(team):
            everyone = self._records.running | self._starting | {sandbox.id: sandbox}
            running = [each for each in everyone.values() if each.settings.team == team]
            memory_mib = sum(each.snapshot.machine.memory_mib for each in running)
            check(team, "sandboxes", len(running), quota.running_sandboxes)
            check(team, "MiB of sandbox memory", memory_mib, quota.running_memory_mib)
            if sandbox.state == "starting":
                unrecorded = sum(each.id not in self._records.table for each in running)
                count = self._records.count_by_team[team] + unrecorded
                check(team, "sandboxes, paused ones included", count, quota.sandboxes)
        self._starting[sandbox.id] = sandbox
        try:
            yield
        finally:
            del self._starting[sandbox.id]

    def check_templates(self, team: str, count: int) -> None:
        if quota := self._accounts.quotas.get(team):
            check(team, "templates and snapshots", count, quota.templates)

    def check_checkpoints(self, team: str, kept_bytes: Callable[[str], int]) -> None:
        """A checkpoint's size is known only afterwards, so the last one may pass the limit."""
        if (quota := self._accounts.quotas.get(team)) and quota.checkpoints_mib is not None:
            check(team, "MiB of checkpoints", (kept_bytes(team) >> 20) + 1, quota.checkpoints_mib)


def check(team: str, what: str, wanted: int, limit: int | None) -> None:
    if limit is not None and wanted > limit:
        # Harnesses wait for a free place when they see "maximum number of concurrent".
        raise OverQuota(f"team {team!r} has reached its maximum number of concurrent {what} ({limit})")
