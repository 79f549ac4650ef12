"""Carrying one command's output to one client."""

from agentenv.guest import wire
from agentenv.http.traffic import output
from agentenv.http.traffic.failures import DeadlineExceeded, SandboxGone
from agentenv.http.traffic.rpc import Call
from agentenv.vmm.channel import ChannelClosed, GuestError, Pending

OFFSET_HEADER = b"x-agentenv-offset"
BOOKMARKS_MAX = 4096


class Bookmarks:
    """How far clients got in streams whose channel closed before the guest could be told, as in a pause."""

    def __init__(self) -> None:
        self._offsets: dict[tuple[str, int | str], int] = {}

    def put(self, sandbox_id: str, pid: int, offset: int) -> None:
        self._offsets[sandbox_id, pid] = max(offset, self.take(sandbox_id, pid) or 0)
        if len(self._offsets) > BOOKMARKS_MAX:
            del self._offsets[next(iter(self._offsets))]

    def take(self, sandbox_id: str, process: int | str) -> int | None:
        return self._offsets.pop((sandbox_id, process), None)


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
            self._bookmarks.take(self._guest.sandbox_id, following.pid)  # Outdated, or of an earlier use of the pid.
            await self._call.send(output.start_frame(following))
            while True:
                answer = await self._next_output(following.pid)
                frames, offset = output.output_frames(answer, self._offset)
                if answer.exit and not (answer.exit.cause == "deadline" and isinstance(opening, wire.Start)):
                    await self._call.finish(frames + output.end_frame(answer.exit))
                    self._offset = offset
                    return
                await self._call.send(frames)
                self._offset = offset
                if answer.exit:
                    raise DeadlineExceeded("the command reached its deadline and was killed")
        finally:
            self._close()

    async def _open(self, opening: wire.Start | wire.Follow) -> wire.Following:
        channel = self._guest.channel
        following = channel.ask(opening, wire.Following)
        self._asked = channel.ask(wire.ReadOutput(self.handle), wire.Output)
        return await following.answer()

    async def _next_output(self, pid: int) -> wire.Output:
        while True:
            try:
                asked = self._asked or self._guest.channel.ask(wire.ReadOutput(self.handle), wire.Output)
                self._asked = None
                return await self._call.wait(asked, output.KEEPALIVE)
            except ChannelClosed as closed:
                if not self._guest.is_running():
                    raise
                try:  # Only the sandbox's actor has restarted, and the client need not know.
                    await self._guest.open()
                    self.handle = self._guest.channel.new_handle()
                    await self._open(wire.Follow(self.handle, pid, self._offset))
                except (SandboxGone, GuestError):
                    raise closed from None

    def _close(self) -> None:
        channel = self._guest.channel
        channel.tell(wire.Close(self.handle, self._offset))
        if channel.closed and self._pid is not None and self._offset is not None:
            self._bookmarks.put(self._guest.sandbox_id, self._pid, self._offset)
