"""Carrying one command's output to one client."""

import shlex
from contextlib import suppress

import trio

from agentenv.guest import wire
from agentenv.http.traffic import output
from agentenv.http.traffic.failures import DeadlineExceeded, SandboxGone
from agentenv.http.traffic.guest import RESTARTS_MAX, Guest
from agentenv.http.traffic.rpc import Call
from agentenv.vmm.channel import ChannelClosed, GuestError, Pending

OFFSET_HEADER = b"x-agentenv-offset"
BOOKMARKS_MAX = 4096
NO_CHECKPOINT_TAG = "agentenv.no-checkpoint"  # For a process that is plumbing, and so no step.


class Bookmarks:
    """How far clients got in streams whose channel closed before the guest could be told, as in a pause."""

    def __init__(self) -> None:
        self._offsets: dict[tuple[str, int, int], int] = {}

    def put(self, guest: Guest, pid: int, offset: int) -> None:
        self._offsets[guest.sandbox_id, guest.rollbacks, pid] = max(offset, self.take(guest, pid))
        if len(self._offsets) > BOOKMARKS_MAX:
            del self._offsets[next(iter(self._offsets))]

    def take(self, guest: Guest, pid: int) -> int:
        return self._offsets.pop((guest.sandbox_id, guest.rollbacks, pid), 0)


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
        text, has_ended = _text(opening.command) if isinstance(opening, wire.Start) else None, False
        try:
            following = await self._open(opening)
            self._pid, self._offset = following.pid, following.offset
            bookmark = self._bookmarks.take(self._guest, self._pid)  # At a Start, of an earlier command.
            if isinstance(opening, wire.Follow) and opening.offset is None and bookmark > self._offset:
                self._offset = bookmark
                self._guest.channel.tell(wire.Close(self.handle))
                await self._follow_again(self._pid)
            await self._call.send(output.start_frame(self._pid, self._offset))
            while True:
                answer = await self._next_output(self._pid)
                await trio.lowlevel.checkpoint_if_cancelled()  # From here on the frames go out, even if cancelled.
                frames, self._offset = output.output_frames(answer, self._offset)
                if answer.exit:  # Before the client can send its next request.
                    has_ended = True
                    self._guest.note_command(self._pid, text, min(max(answer.exit.code, -1), 255))
                if answer.exit and not (answer.exit.cause == "deadline" and isinstance(opening, wire.Start)):
                    await self._call.finish(frames + output.end_frame(answer.exit))
                    return
                await self._call.send(frames)
                if answer.exit:
                    raise DeadlineExceeded("the command reached its deadline and was killed")
        finally:
            self._close()
            if self._pid is not None and not has_ended:
                self._guest.note_command(self._pid, text, None)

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
        rollbacks = self._guest.rollbacks
        with suppress(SandboxGone, GuestError):
            for _ in range(RESTARTS_MAX):
                if self._guest.is_running():
                    with suppress(ChannelClosed):
                        await self._guest.open()
                        if self._guest.rollbacks != rollbacks:  # Both numbers may now be another process's.
                            self._pid, self.handle = None, self._guest.channel.new_handle()
                            return False
                        await self._follow_again(pid)
                        return True
        return False

    def _close(self) -> None:
        channel = self._guest.channel
        channel.tell(wire.Close(self.handle, self._offset))
        if channel.closed and self._pid is not None and self._offset is not None:
            self._bookmarks.put(self._guest, self._pid, self._offset)


def _text(command: wire.Command) -> str | None:
    """As its user wrote it, without the shell that E2B's clients put around it."""
    if command.tag == NO_CHECKPOINT_TAG:
        return None
    match command.program, command.args:
        case "/bin/bash", ["-l", "-c", str(script)]:
            return script
    return shlex.join([command.program, *command.args])
