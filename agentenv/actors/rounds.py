"""Jobs that are done again and again, through outages."""

from collections.abc import Awaitable, Callable

import structlog
import trio

from agentenv.errors import AgentEnvError
from agentenv.supervisor import Mailbox

Job = Callable[[], Awaitable[object]]

log = structlog.get_logger()


class Rounds:
    """A failure is logged when it is new, so that a long outage does not fill the log."""

    def __init__(self, job: Job, warning: str) -> None:
        self._job, self._warning = job, warning
        self._failure: str | None = None

    async def try_one(self) -> bool:
        try:
            await self._job()
        except AgentEnvError as error:
            if str(error) != self._failure:
                log.warning(self._warning, error=str(error))
            self._failure = str(error)
            return False
        self._failure = None
        return True


async def repeat(job: Job, seconds: float, mailbox: Mailbox[None], *, at_once: bool = False) -> None:
    """An actor that rests this long between rounds, and unless `at_once` also before the first."""
    rounds = Rounds(job, f"a round of {mailbox.name!r} failed; the next one tries again")
    mailbox.ready()
    await trio.sleep(0 if at_once else seconds)
    while True:
        await rounds.try_one()
        await trio.sleep(seconds)
