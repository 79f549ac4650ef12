"""Run a command in a guest for the server's own purposes."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

import trio

from agentenv.errors import Invalid
from agentenv.guest import wire
from agentenv.tasks import ungrouped
from agentenv.vmm.channel import Channel, ChannelClosed, GuestError

OUTPUT_BYTES_KEPT = 64 * 1024

Sink = Callable[[wire.Stream, bytes], Awaitable[None]]


class Tail:
    """A sink that keeps the end of the output."""

    def __init__(self) -> None:
        self.data = bytearray()

    async def __call__(self, _: wire.Stream, data: bytes) -> None:
        self.data += data
        del self.data[:-OUTPUT_BYTES_KEPT]

    def __str__(self) -> str:
        return self.data[-2000:].decode(errors="replace").strip()


async def run(
    channel: Channel,
    command: wire.Command,
    user: str | None,
    sink: Sink,
    *,
    stdin: AsyncIterator[bytes] | None = None,
    wait_for_children: bool = True,
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> wire.Exit:
    """Follow a command to its end. Cancelling leaves it running.

    Children that it leaves behind may keep its output open. Without `wait_for_children` that delays nothing.
    """
    with channel.handle() as handle, ungrouped():
        pid = (await channel.call(wire.Start(handle, command, user, stdin is not None), wire.Following)).pid
        task_status.started()
        if not wait_for_children:
            channel.tell(wire.Signal(pid, 0))  # The agent waits for no output of a process that it has signalled.
        async with trio.open_nursery() as nursery:
            if stdin is not None:
                nursery.start_soon(_feed, channel, pid, stdin)
            while True:
                output = await channel.call(wire.ReadOutput(handle), wire.Output)
                for stream, data in output.chunks:
                    await sink(stream, data)
                if output.exit:
                    nursery.cancel_scope.cancel()
                    break
    assert output.exit
    return output.exit


async def run_script(channel: Channel, script: str, user: str | None = None) -> bytes:
    """Run it in a login shell and return the end of its output. Raises Invalid if it fails."""
    said = Tail()
    ending = await run(channel, wire.Command("/bin/bash", ["-l", "-c", script], {}), user, said)
    if ending.code:
        raise Invalid(f"`{script[:200]}` ended with status {ending.code}: {said}")
    return bytes(said.data)


async def _feed(channel: Channel, pid: int, chunks: AsyncIterator[bytes]) -> None:
    with suppress(GuestError, ChannelClosed):  # Whoever reads its output learns why.
        earlier = None
        async for chunk in chunks:
            latest = channel.ask(wire.Input(pid, chunk, False), wire.Done)
            if earlier:
                await earlier.answer()
            earlier = latest
        await channel.call(wire.CloseInput(pid), wire.Done)
