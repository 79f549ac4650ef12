"""TCP connections made from inside the guest, so that a server bound to its loopback can be reached."""

import errno
import os
import socket
from collections import deque
from select import EPOLLIN, EPOLLOUT

from agentenv.guest import network, wire
from agentenv.guest.failures import CLOSED, DONE, Refused, Reply, failure
from agentenv.guest.feeder import Feeder
from agentenv.guest.handles import Handle
from agentenv.guest.loop import Loop

_ADDRESSES = ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"), (socket.AF_INET, network.ADDRESS))


class Connection(Handle):
    """Reads and writes may be asked for before it is connected."""

    def __init__(self, loop: Loop, port: int, reply: Reply) -> None:
        """Answers the request once it is connected."""
        if not 0 < port < 65536:
            raise Refused("invalid_argument", f"{port} is not a TCP port")
        self._loop = loop
        self._port = port
        self._untried = deque(_ADDRESSES)
        self._socket: socket.socket | None = None
        self._feeder: Feeder | None = None  # Once connected.
        self._dialing: Reply | None = reply
        self._failed: wire.Failed | None = None
        self._reads: deque[tuple[int, Reply]] = deque()
        self._early_writes: deque[tuple[bytes, Reply]] = deque()
        self._connect()

    def read(self, size: int, reply: Reply) -> None:
        if self._failed:
            reply(self._failed)
            return
        self._reads.append((size, reply))
        if self._feeder and len(self._reads) == 1:
            self._receive()

    def write(self, data: bytes, reply: Reply) -> None:
        if self._failed:
            reply(self._failed)
        elif self._feeder:
            self._feeder.feed(data, reply)
        else:
            self._early_writes.append((data, reply))

    def close(self) -> None:
        self._fail(CLOSED)

    def _connect(self, _events: int = 0) -> None:
        try:
            while self._untried:
                family, address = self._untried[0]
                self._socket = self._socket or socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
                result = self._socket.connect_ex((address, self._port))
                if result == errno.EINPROGRESS:  # On loopback the outcome is usually known already.
                    result = self._socket.connect_ex((address, self._port))
                if result == errno.EALREADY:
                    self._loop.watch(self._socket.fileno(), EPOLLOUT, self._connect)
                    return
                if not result:
                    self._on_connected(self._socket)
                    return
                self._untried.popleft()
                self._close_socket()
            raise Refused("unavailable", f"nothing listens on port {self._port}")
        except (OSError, Refused) as error:
            self._fail(failure(error))

    def _on_connected(self, connected: socket.socket) -> None:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._feeder = Feeder(self._loop, os.dup(connected.fileno()))
        self._answer_dial(DONE)
        while self._early_writes:
            self._feeder.feed(*self._early_writes[0])
            self._early_writes.popleft()
        self._receive()

    def _receive(self, _events: int = 0) -> None:
        assert self._socket
        while self._reads:
            answer: wire.Answer
            try:
                answer = wire.Data(self._socket.recv(self._reads[0][0]))
            except BlockingIOError:
                self._loop.watch(self._socket.fileno(), EPOLLIN, self._receive)
                return
            except OSError as error:
                answer = failure(error)
            self._reads.popleft()[1](answer)
        self._loop.unwatch(self._socket.fileno())

    def _answer_dial(self, answer: wire.Answer) -> None:
        if self._dialing:
            self._dialing(answer)
            self._dialing = None

    def _fail(self, failed: wire.Failed) -> None:
        self._failed = failed
        self._answer_dial(failed)
        for waiting in (self._early_writes, self._reads):
            while waiting:
                waiting.popleft()[1](failed)
        if self._feeder:
            self._feeder.close(failed)
        self._close_socket()

    def _close_socket(self) -> None:
        if self._socket:
            self._loop.unwatch(self._socket.fileno())
            self._socket.close()
            self._socket = None
