"""A request's way to its sandbox's agent."""

from collections import deque
from contextlib import suppress

from agentenv.actors.node import Node
from agentenv.errors import NotFound
from agentenv.guest import wire
from agentenv.http.traffic.failures import SandboxGone
from agentenv.supervisor import ActorDied
from agentenv.vmm.channel import Channel, Pending

RESTARTS_MAX = 3  # Of the sandbox's actor in quick succession, that a request sits out.
WINDOW_BYTES_MAX = 3 * wire.CHUNK_BYTES_MAX  # Enough that the guest never waits for the host.
WINDOW_REQUESTS_MAX = 32


class Guest:
    def __init__(self, node: Node, sandbox_id: str) -> None:
        self._node = node
        self.sandbox_id = sandbox_id
        self.channel: Channel  # Once opened.
        self.rollbacks = 0  # The sandbox's, when it was opened. A pid means nothing across one.

    def is_running(self) -> bool:
        sandbox = self._node.records.sandboxes.get(self.sandbox_id)
        return sandbox is not None and sandbox.state == "running"

    def takes_checkpoints(self) -> bool:
        return self._node.steps.is_automatic(self.sandbox_id)

    def note_command(self, pid: int, text: str | None, exit_code: int | None) -> None:
        if self._rollbacks_now() == self.rollbacks:
            self._node.steps.note_command(self.sandbox_id, pid, text, exit_code)

    async def open(self) -> None:
        """This wakes a sandbox that resumes on traffic, so tokens are checked first."""
        try:
            self.channel = await self._ask_for_channel()
        except NotFound:
            raise SandboxGone from None
        self.rollbacks = self._rollbacks_now()
        await self._node.steps.settle(self.sandbox_id)

    def _rollbacks_now(self) -> int:
        sandbox = self._node.records.table.get(self.sandbox_id)
        return sandbox.rollbacks if sandbox else self.rollbacks

    async def _ask_for_channel(self) -> Channel:
        for _ in range(RESTARTS_MAX):
            with suppress(ActorDied):  # An actor closes its channel first, and then fails the mail that this provokes.
                return await self._node.open_guest(self.sandbox_id)
        return await self._node.open_guest(self.sandbox_id)


class Window:
    """Requests sent ahead of their answers, so that the guest works while the host does. Failures show late."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._unanswered: deque[tuple[Pending[wire.Done] | Pending[wire.Entry], int]] = deque()
        self._bytes = 0

    async def add(self, pending: Pending[wire.Done] | Pending[wire.Entry], size: int = 0) -> None:
        self._unanswered.append((pending, size))
        self._bytes += size
        # Room is made for many at once: requests sent one by one would each interrupt the guest.
        kept_max = WINDOW_REQUESTS_MAX // 2 if len(self._unanswered) >= WINDOW_REQUESTS_MAX else WINDOW_REQUESTS_MAX
        while self._bytes >= WINDOW_BYTES_MAX or len(self._unanswered) > kept_max:
            await self._take_answer()

    async def write(self, handle: wire.Handle, data: bytes) -> None:
        for chunk in chunks(data):
            await self.add(self._channel.ask(wire.Write(handle, chunk), wire.Done), len(chunk))

    async def drain(self) -> None:
        while self._unanswered:
            await self._take_answer()

    async def _take_answer(self) -> None:
        pending, size = self._unanswered.popleft()
        self._bytes -= size
        await pending.answer()


def chunks(data: bytes) -> list[bytes]:
    return [data[start : start + wire.CHUNK_BYTES_MAX] for start in range(0, len(data), wire.CHUNK_BYTES_MAX)]
