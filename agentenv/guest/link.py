"""The agent's end of the channel: frames over a serial port or a vsock, sessions, and keeping quiet."""

import itertools
import os
import socket
import stat
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from select import EPOLLERR, EPOLLET, EPOLLHUP, EPOLLIN, EPOLLOUT

from agentenv.guest import wire
from agentenv.guest.failures import Reply
from agentenv.guest.loop import Loop

VSOCK_PORT = 52
UNSENT_BYTES_MAX = 4 * 1024 * 1024  # Past this, requests wait until the host has read some answers.

# The driver moves at most this much for each buffer it is given, and a short one ends the call.
_READ_BYTES = 4096
_WRITE_BYTES = 32 * 1024
_BUFFERS_MAX = 64


class Link:
    def __init__(self, loop: Loop, port: int, serve: Callable[[wire.Request, Reply], None]) -> None:
        self._loop = loop
        self._port: int | None = port
        self._listener: socket.socket | None = None
        if stat.S_ISSOCK(os.fstat(port).st_mode):  # The host's latest connection then stands for the port.
            self._port, self._listener = None, socket.socket(fileno=port)
            self._listener.setblocking(False)
            loop.watch(port, EPOLLIN, self._accept)
        self._serve = serve
        self._decoder = wire.Decoder(wire.REQUESTS)
        self._inbox = memoryview(bytearray(_READ_BYTES * _BUFFERS_MAX))
        self._pages = [self._inbox[at : at + _READ_BYTES] for at in range(0, len(self._inbox), _READ_BYTES)]
        self._session = 0
        self._unsent: deque[bytearray | memoryview] = deque()  # Each at most _WRITE_BYTES.
        self._unsent_bytes = 0
        self._held: list[bytearray] | None = None  # Answers made while quiet.
        self._hung_up = False
        self._events = 0
        self.paused = False  # Requests wait.
        self._send(bytearray(wire.BOOTED))

    def begin_session(self, nonce: bytes, answer: wire.Answer, reply: Reply) -> None:
        """Answer the request that begins it. No answer to an earlier one is ever sent."""
        self._unsent.clear()
        self._unsent_bytes = 0
        self._held = None
        self._send(bytearray(nonce))
        reply(answer)
        self._session += 1

    @property
    def quiet(self) -> bool:
        return self._held is not None

    def go_quiet(self) -> None:
        if self._held is None:
            self._held = []

    def speak_again(self) -> None:
        held, self._held = self._held or [], None
        for encoded in held:
            self._send(encoded)

    def pump(self) -> None:
        """Serve the requests that have arrived, and write all that waits in one go."""
        while True:
            backlog = self._serve_requests() if self._decoder.buffer else False
            if self._unsent:
                self._write()
            listening = not self.paused and self._unsent_bytes <= UNSENT_BYTES_MAX
            if not (backlog and listening):
                break
        # A port without a host is always ready, so then only changes may wake us.
        events = EPOLLIN * listening | EPOLLOUT * bool(self._unsent) | EPOLLET * self._hung_up | EPOLLHUP
        if events != self._events and self._port is not None:
            self._loop.watch(self._port, events, self._on_ready)
            self._events = events

    def _serve_requests(self) -> bool:
        """Return whether some may have been left waiting."""
        while not self.paused and self._unsent_bytes <= UNSENT_BYTES_MAX:
            try:
                taken = self._decoder.take()
            except wire.WireError:  # What a dead host left, and the padding after it.
                continue
            if taken is None:
                return False
            self._serve(taken[1], partial(self._answer, self._session, taken[0]))
        return True

    def _answer(self, session: int, request_id: int, answer: wire.Answer) -> None:
        if not request_id or session != self._session:
            return
        try:
            encoded = wire.frame(request_id, answer)
        except wire.WireError as error:
            encoded = wire.frame(request_id, wire.Failed("resource_exhausted", str(error)))
        if self._held is None:
            self._send(encoded)
        else:
            self._held.append(encoded)

    def _send(self, encoded: bytearray) -> None:
        unsent, size = self._unsent, len(encoded)
        self._unsent_bytes += size
        if size > _WRITE_BYTES:
            view = memoryview(encoded)
            unsent.extend([view[at : at + _WRITE_BYTES] for at in range(0, size, _WRITE_BYTES)])
        elif unsent and isinstance(last := unsent[-1], bytearray) and len(last) + size <= _WRITE_BYTES:
            last.extend(encoded)
        else:
            unsent.append(encoded)

    def _write(self) -> None:
        unsent = self._unsent
        while unsent and self._port is not None:
            try:
                written = os.writev(self._port, list(itertools.islice(unsent, _BUFFERS_MAX)))
            except BlockingIOError:
                return
            except OSError:
                if not self._listener:
                    raise
                self._disconnect()
                return
            self._unsent_bytes -= written
            while unsent and written >= len(unsent[0]):
                written -= len(unsent.popleft())
            if written:
                unsent[0] = unsent[0][written:]

    def _on_ready(self, events: int) -> None:
        assert self._port is not None
        size, is_over = 0, bool(events & (EPOLLHUP | EPOLLERR))
        if events & EPOLLIN:
            # Offering many pages has a price, so that is for the middle of a large frame.
            pages = self._pages if self._decoder.buffer else self._pages[:1]
            try:
                size = os.readv(self._port, pages)
                is_over = not size
            except BlockingIOError:
                pass
            except OSError:
                if not self._listener:
                    raise
                is_over = True
            self._decoder.buffer += self._inbox[:size]
        if not self._listener:
            self._hung_up = bool(events & EPOLLHUP) and not size
        elif is_over:
            self._disconnect()

    def _accept(self, _: int) -> None:
        """Every snapshot resets the vsock. The session goes on over the next connection."""
        assert self._listener
        with suppress(BlockingIOError):
            connection, (peer, _port) = self._listener.accept()
            with connection:
                if peer == socket.VMADDR_CID_HOST:
                    connection.setblocking(False)
                    self._disconnect()
                    self._port = connection.detach()

    def _disconnect(self) -> None:
        if self._port is not None:
            self._loop.unwatch(self._port)
            os.close(self._port)
        self._port, self._events = None, 0
