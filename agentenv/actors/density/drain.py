"""Emptying a node, so that it can be taken away."""

from collections.abc import Awaitable

import msgspec
import trio

from agentenv.actors.node import Node
from agentenv.actors.repository.sharing import Sharing
from agentenv.actors.sandbox import Drain
from agentenv.errors import AgentEnvError, NotFound
from agentenv.model import Sandbox
from agentenv.tasks import for_each

AT_ONCE = 8


class Drained(msgspec.Struct, frozen=True):
    paused: list[str]
    failed: dict[str, str]  # Why each of these is still running, or is not in the repository.
    kept: list[str]  # Safely paused, but bound to this node by their volumes.


async def drain(node: Node, sharing: Sharing) -> Drained:
    """Start nothing more, pause every sandbox, and return once they are all in the repository. Can be repeated."""
    node.admission.is_draining = True
    while node.quotas.starting_count:  # noqa: ASYNC110 (they are few, and it is bounded by their own limits)
        await trio.sleep(0.05)
    # Running ones first: theirs is the work that would be lost.
    sandboxes = sorted(node.records.sandboxes.all(), key=lambda each: each.state != "running")
    drained = Drained([], {}, [])

    async def pause(each: Sandbox) -> None:
        if not each.settings.team:
            drained.failed[each.id] = "a build, a conversion or a grading is using it"
        elif (each.vm or each.parked) and await attempt(each.id, node.sandbox(each.id).ask(Drain())):
            drained.paused.append(each.id)

    async def upload(each: Sandbox) -> None:
        if sharing.may_leave(each):
            await attempt(each.id, sharing.offer(each.id))
        else:
            drained.kept.append(each.id)

    async def attempt(sandbox_id: str, step: Awaitable[object]) -> object:
        try:
            return await step
        except NotFound:  # It has ended meanwhile.
            pass
        except AgentEnvError as error:
            drained.failed[sandbox_id] = str(error)
        return None

    await for_each(sandboxes, pause, at_once=AT_ONCE)
    await for_each((each for each in sandboxes if each.id not in drained.failed), upload, at_once=AT_ONCE)
    return drained
