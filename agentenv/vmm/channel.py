"""The host's end of the channel to a guest's agent. The guest is hostile: a breach of protocol ends its channel."""

import itertools
import os
import time
from collections import deque
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Generic, Protocol, TypeVar

import trio

from agentenv.errors import Busy, Conflict, TooLarge, Unavailable
from agentenv.guest import wire

REQUESTS_MAX = 4096  # Unanswered at once. An open stream keeps one to four.
UNSENT_BYTES_MAX = 256 * 1024 * 1024
STALE_BYTES_MAX = 64 * 1024 * 1024  # What an earlier session may have left in front of the nonce.
_RECEIVE_BYTES = 256 * 1024

A = TypeVar("A", bound=wire.Answer)


class Line(Protocol):
    """As much of a stream socket as a channel uses."""

    def recv(self, size: int, /) -> Awaitable[bytes]: ...
    def sendmsg(self, buffers: Iterable[memoryview], /) -> Awaitable[int]: ...
    def close(self) -> None: ...


class ChannelClosed(Unavailable):
    """The sandbox paused or ended, or its agent broke the protocol."""


class GuestError(Conflict):
    """The agent refused a request."""

    def __init__(self, failed: wire.Failed) -> None:
        super().__init__(failed.message)
        self.reason = failed.code


class Pending(Generic[A]):
    """An answer on its way. Awaiting it may be cancelled and repeated, or left out."""

    def __init__(self, expected: type[A]) -> None:
        self.expected = expected
        self._settled = trio.Event()
        self._outcome: A | Exception

    def settle(self, outcome: A | Exception) -> None:
        self._outcome = outcome
        self._settled.set()

    async def answer(self) -> A:
        await self._settled.wait()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome


class Channel:
    """Any task may make requests, while the VM's owner keeps `run` going."""

    def __init__(self, socket: Line) -> None:
        self._socket = socket
        self._decoder = wire.Decoder(wire.ANSWERS)
        self._ids = itertools.count(1)
        self._pending: dict[int, Pending[wire.Answer]] = {}
        self._unsent: deque[memoryview] = deque()
        self._unsent_bytes = 0
        self._held: list[bytearray] | None = None  # Requests made while the guest is quiet.
        self._has_unsent = trio.Event()
        self._marker: bytes | None = None  # Until this arrives, what the guest sends is skipped.
        self._skipped_bytes = 0
        self._marker_found = trio.Event()
        self.closed: str | None = None  # Why.
        self.breached = False  # It was closed on the guest, whose VM may well be running.

    # Requests

    def ask(self, request: wire.Request, expected: type[A]) -> Pending[A]:
        """Send now, in call order, and collect the answer later."""
        if len(self._pending) >= REQUESTS_MAX or self._unsent_bytes > UNSENT_BYTES_MAX:
            raise Busy(f"the sandbox has {len(self._pending)} requests unanswered; retry when some have finished")
        return self._ask(request, expected)

    async def call(self, request: wire.Request, expected: type[A]) -> A:
        return await self.ask(request, expected).answer()

    def tell(self, request: wire.Request) -> None:
        """Send a request that wants no answer. Does nothing on a closed channel, so it suits `finally`."""
        if not self.closed:
            self._send(wire.frame(0, request))

    def new_handle(self) -> wire.Handle:
        return next(self._ids)

    @contextmanager
    def handle(self) -> Iterator[wire.Handle]:
        """A handle that is closed in the guest however the block ends."""
        handle = self.new_handle()
        try:
            yield handle
        finally:
            self.tell(wire.Close(handle))

    # The owner's side

    async def wait_for_boot(self) -> None:
        self._skip_to(wire.BOOTED)
        await self._marker_found.wait()

    def greet(self, *, after_cut: bool = False) -> Pending[wire.Welcome]:
        """Begin a session. `after_cut` is for a guest whose last host may have died in the middle of a frame."""
        assert not self._held
        nonce, self._held = os.urandom(16), None
        self._skip_to(nonce)
        if after_cut:
            self._send(bytearray(wire.PADDING))
        return self._ask(wire.Hello(nonce), wire.Welcome)

    def quiesce(self, *, flush_disk: bool = False) -> Pending[wire.Done]:
        """Once answered, nothing is in flight either way. Later requests are held until `wake`."""
        quiet = self._ask(wire.Quiesce(flush_disk), wire.Done)
        self._held = self._held or []
        return quiet

    def wake(
        self, identity: wire.Identity | None = None, *, continued_ns: int | None = None, set_clock: bool = True
    ) -> Pending[wire.Done]:
        """`continued_ns` is when the VM, stopped right after it went quiet, ran again."""
        unix_ns = (continued_ns or time.time_ns()) if set_clock else None
        held, self._held = self._held or [], None
        awake = self._ask(wire.Wake(unix_ns, os.urandom(32), identity, continued_ns is not None), wire.Done)
        for encoded in held:
            self._unsent_bytes -= len(encoded)
            self._send(encoded)
        return awake

    async def run(self) -> None:
        """Carry frames until the channel closes. Cancelling loses nothing, so another task may take over."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._write)
            await self._read()
            nursery.cancel_scope.cancel()

    def close(self, why: str) -> None:
        if self.closed:
            return
        self.closed = why
        self._socket.close()
        self._unsent.clear()
        self._held = None
        self._marker_found.set()
        while self._pending:
            self._pending.popitem()[1].settle(ChannelClosed(why))

    # Plumbing

    def _ask(self, request: wire.Request, expected: type[A]) -> Pending[A]:
        if self.closed:
            raise ChannelClosed(self.closed)
        request_id = next(self._ids)
        try:
            self._send(wire.frame(request_id, request))
        except wire.WireError as error:
            raise TooLarge(str(error)) from None
        pending = Pending(expected)
        self._pending[request_id] = pending  # type: ignore[assignment]
        return pending

    def _send(self, encoded: bytearray) -> None:
        self._unsent_bytes += len(encoded)
        if self._held is not None:
            self._held.append(encoded)
        else:
            self._unsent.append(memoryview(encoded))
            self._has_unsent.set()

    def _skip_to(self, marker: bytes) -> None:
        self._marker, self._skipped_bytes = marker, 0
        if not self.closed:
            self._marker_found = trio.Event()

    async def _write(self) -> None:
        with suppress(OSError, trio.ClosedResourceError):  # The reader sees the same and closes the channel.
            while True:
                while self._unsent:
                    # One call for all that waits: each wakes the VMM and interrupts the guest.
                    sent = await self._socket.sendmsg(list(itertools.islice(self._unsent, 64)))
                    self._unsent_bytes -= sent
                    while self._unsent and sent >= len(self._unsent[0]):
                        sent -= len(self._unsent.popleft())
                    if self._unsent:
                        self._unsent[0] = self._unsent[0][sent:]
                self._has_unsent = trio.Event()
                await self._has_unsent.wait()

    async def _read(self) -> None:
        try:
            while received := await self._socket.recv(_RECEIVE_BYTES):
                self._decoder.buffer += received
                if self._marker is None or self._find_marker(self._marker):
                    while answer := self._decoder.take():
                        self._deliver(*answer)
        except wire.WireError as error:
            self.breached = True
            self.close(f"the sandbox's agent broke the protocol: {error}")
        except (OSError, trio.ClosedResourceError):
            pass
        self.close("the sandbox's VM has stopped")

    def _find_marker(self, marker: bytes) -> bool:
        buffer = self._decoder.buffer
        position = buffer.find(marker)
        if position < 0:
            self._skipped_bytes += max(0, len(buffer) - len(marker))
            del buffer[: -len(marker)]
            if self._skipped_bytes > STALE_BYTES_MAX:
                raise wire.WireError("it does not answer the greeting")
            return False
        del buffer[: position + len(marker)]
        self._marker = None
        self._marker_found.set()
        return True

    def _deliver(self, request_id: int, answer: wire.Answer) -> None:
        pending = self._pending.get(request_id)
        if pending is None or not isinstance(answer, (pending.expected, wire.Failed)):
            raise wire.WireError(f"an unasked {type(answer).__name__}")
        if isinstance(answer, wire.Welcome) and answer.version != wire.VERSION:
            raise wire.WireError(f"it speaks version {answer.version}, not {wire.VERSION}")
        del self._pending[request_id]
        pending.settle(GuestError(answer) if isinstance(answer, wire.Failed) else answer)
