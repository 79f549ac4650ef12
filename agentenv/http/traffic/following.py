"""Carrying one command's output to one client."""

from contextlib import suppress

import trio

from agentenv.guest import wire
from agentenv.http.traffic import output
from agentenv.http.traffic.failures import DeadlineExceeded, SandboxGone
from agentenv.http.traffic.guest import RESTARTS_MAX
from agentenv.http.traffic.rpc import Call
from agentenv.vmm.channel import ChannelClosed, GuestError, Pending

OFFSET_HEADER = b"x-agentenv-offset"
BOOKMARKS_MAX = 4096


class Bookmarks:
    """How far clients got in streams whose channel closed before the guest could be told, as in a pause."""

    def __init__(self) -> None:
        self._offsets: dict[tuple[str, int], int] = {}

    def put(self, sandbox_id: str, pid: int, offset: int) -> None:
        self._offsets[sandbox_id, pid] = max(offset, self.take(sandbox_id, pid))
        if len(self._offsets) > BOOKMARKS_MAX:
            del self._offsets[next(iter(self._offsets))]

    def take(self, sandbox_id: str, pid: int) -> int:
        return self._offsets.pop((sandbox_id, pid), 0)


class Follower:
    """Asks for more only after sending what it has, since asking tells the guest that the client has had that."""

    def __init__(self, call: Call, bookmarks: Bookmarks) -> None:
        self._call = call
        self._guest = call.guest
        self._bookmarks = bookmarks
        self._pid: int | None = None
        self._offset: int | None = None  # The first byte not sent.
        self._asked: Pending[wire.Output] | None = None
        self.handle = call.guest.channel.new_handle()

    async def stream(self, opening: wire.Start | wire.Follow) -> None:
        """Send events until the command ends. Cancelling leaves the command running."""
        try:
            following = await self._open(opening)
            self._pid, self._offset = following.pid, following.offset
            bookmark = self._bookmarks.take(self._guest.sandbox_id, self._pid)  # At a Start, of an earlier command.
            if isinstance(opening, wire.Follow) and opening.offset is None and bookmark > self._offset:
                self._offset = bookmark
                self._guest.channel.tell(wire.Close(self.handle))
                await self._follow_again(self._pid)
            await self._call.send(output.start_frame(self._pid, self._offset))
            while True:
                answer = await self._next_output(self._pid)
                await trio.lowlevel.checkpoint_if_cancelled()  # From here on the frames go out, even if cancelled.
                frames, self._offset = output.output_frames(answer, self._offset)
                if answer.exit and not (answer.exit.cause == "deadline" and isinstance(opening, wire.Start)):
                    await self._call.finish(frames + output.end_frame(answer.exit))
                    return
                await self._call.send(frames)
                if answer.exit:
                    raise DeadlineExceeded("the command reached its deadline and was killed")
        finally:
            self._close()

    async def _open(self, opening: wire.Start | wire.Follow) -> wire.Following:
        channel = self._guest.channel
        following = channel.ask(opening, wire.Following)
        self._asked = channel.ask(wire.ReadOutput(self.handle), wire.Output)
        return await following.answer()

    async def _follow_again(self, pid: int) -> None:
        self.handle = self._guest.channel.new_handle()
        await self._open(wire.Follow(self.handle, pid, self._offset))

    async def _next_output(self, pid: int) -> wire.Output:
        while True:
            try:
                asked = self._asked or self._guest.channel.ask(wire.ReadOutput(self.handle), wire.Output)
                self._asked = None
                return await self._call.wait(asked, output.KEEPALIVE)
            except ChannelClosed:
                if not await self._reconnect(pid):
                    raise

    async def _reconnect(self, pid: int) -> bool:
        """If only the sandbox's actor has restarted, the client need not know."""
        with suppress(SandboxGone, GuestError):
            for _ in range(RESTARTS_MAX):
                if self._guest.is_running():
                    with suppress(ChannelClosed):
                        await self._guest.open()
                        await self._follow_again(pid)
                        return True
        return False

    def _close(self) -> None:
        channel = self._guest.channel
        channel.tell(wire.Close(self.handle, self._offset))
        if channel.closed and self._pid is not None and self._offset is not None:
            self._bookmarks.put(self._guest.sandbox_id, self._pid, self._offset)
