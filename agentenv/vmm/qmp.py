"""QEMU's monitor protocol: JSON lines on a Unix socket. One task uses a monitor at a time."""

import array
import socket
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import trio

from agentenv.vmm.driver import VmmError, VmmGone

LINE_BYTES_MAX = 64 * 1024

Command = str | tuple[str, dict[str, Any]]


class _Timestamp(msgspec.Struct, frozen=True):
    seconds: Annotated[int, msgspec.Meta(ge=0, lt=2**33)] = 0
    microseconds: Annotated[int, msgspec.Meta(ge=0, lt=10**6)] = 0


class _Line(msgspec.Struct):
    result: Any = msgspec.field(name="return", default=msgspec.UNSET)
    error: dict[str, str] | None = None
    event: str | None = None
    data: dict[str, Any] = {}
    timestamp: _Timestamp = _Timestamp()


class Monitor:
    def __init__(self, connection: trio.socket.SocketType) -> None:
        self._socket = connection
        self._buffer = bytearray()
        self.resumed_ns = 0
        self._unanswered = 0  # A cancelled call leaves its answers behind, for the next one to skip.

    async def execute(self, *commands: Command, fds: Sequence[int] = (), until_event: str | None = None) -> list[Any]:
        """Send commands in one write, and return their results once all have run and the event has come."""
        lines = b"".join(
            msgspec.json.encode({"execute": c} if isinstance(c, str) else {"execute": c[0], "arguments": c[1]})
            for c in commands
        )
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
        try:
            await self._socket.sendmsg([lines], rights)
        except OSError as error:
            raise VmmGone(f"the VMM has ended ({error.strerror})") from None
        self._unanswered += len(commands)
        results: list[Any] = []
        while self._unanswered or until_event:
            line = await self._receive()
            if line.event == "RESUME":
                self.resumed_ns = line.timestamp.seconds * 10**9 + line.timestamp.microseconds * 1000
            if line.event == until_event:
                until_event = None
            if line.result is not msgspec.UNSET or line.error:
                self._unanswered -= 1
                if self._unanswered < 0:
                    raise VmmGone("the VMM answered unasked")
                if self._unanswered < len(commands):
                    if line.error:
                        raise VmmError(f"the VMM refused {commands[len(results)]}: {line.error.get('desc')}")
                    results.append(line.result)
        return results

    async def guest_shut_down(self) -> bool:
        """Read the last words of a VMM that has ended."""
        try:
            while (line := await self._receive()).event != "SHUTDOWN":
                pass
        except VmmGone:
            return False
        return line.data.get("guest") is True

    async def _receive(self) -> _Line:
        try:
            while (end := self._buffer.find(b"\n")) < 0:
                received = await self._socket.recv(LINE_BYTES_MAX)
                if not received or len(self._buffer) > LINE_BYTES_MAX:
                    raise VmmGone("the VMM has ended")
                self._buffer += received
            line = self._buffer[: end + 1]
            del self._buffer[: end + 1]
            return msgspec.json.decode(line, type=_Line)
        except (OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise VmmGone(f"the VMM has ended ({error})") from None
