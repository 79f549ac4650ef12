"""Judging a sandbox's work in a fork that is then thrown away, so that nothing in the sandbox learns of the test."""

import signal
from collections import defaultdict
from contextlib import AsyncExitStack

import msgspec
import trio

from agentenv.actors.node import Node
from agentenv.actors.team_turns import TeamTurns
from agentenv.actors.trajectory.trees import snapshot_of
from agentenv.errors import Invalid, Silent
from agentenv.guest import wire
from agentenv.tasks import within
from agentenv.vmm import commands
from agentenv.vmm.channel import Channel, GuestError

AT_ONCE = 8  # For each team.
SPARE_SECONDS = 120  # For writing the files, beyond the command's own time.


class Test(msgspec.Struct, frozen=True):
    command: wire.Command
    user: str | None
    files: dict[str, bytes]
    seconds: float


class Verdict(msgspec.Struct, frozen=True):
    exit: wire.Exit
    stdout: bytes  # The end of each.
    stderr: bytes


class Grader:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._turns = TeamTurns("gradings", AT_ONCE)

    async def grade(self, sandbox_id: str, number: int | None, test: Test) -> Verdict:
        """Of that step, or of the present."""
        node, seconds = self._node, test.seconds + SPARE_SECONDS
        with node.layers.lease() as lease:
            step = await node.steps.state(sandbox_id, number, lease)
            sandbox = node.records.find(sandbox_id)
            async with self._turns.turn(sandbox.settings.team), AsyncExitStack() as held:
                with trio.CancelScope(shield=True):  # A client that hangs up now must not leave the fork behind.
                    scratch = node.scratch_sandbox(snapshot_of(step, sandbox), "grading", seconds)
                    fork = await held.enter_async_context(scratch)
                held.enter_context(node.activity.using(fork))
                try:
                    with within(seconds, lambda: Silent("the fork that grades has stopped answering")):
                        return await _run(await node.open_guest(fork), test)
                except GuestError as error:
                    raise Invalid(f"cannot run the test: {error}") from None


async def _run(guest: Channel, test: Test) -> Verdict:
    for path, content in test.files.items():
        with guest.handle() as handle:
            await guest.call(wire.OpenWrite(handle, path, test.user), wire.Entry)
            for start in range(0, len(content), wire.CHUNK_BYTES_MAX):
                await guest.call(wire.Write(handle, content[start : start + wire.CHUNK_BYTES_MAX]), wire.Done)
    tails: dict[wire.Stream, commands.Tail] = defaultdict(commands.Tail)
    ending = wire.Exit(-signal.SIGKILL, "deadline")
    with trio.move_on_after(test.seconds):
        ending = await commands.run(
            guest, test.command, test.user, lambda stream, data: tails[stream](stream, data), wait_for_children=False
        )
    return Verdict(ending, bytes(tails["stdout"].data), bytes(tails["stderr"].data))
