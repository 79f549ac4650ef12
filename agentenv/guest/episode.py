"""What begins anew when the guest becomes another sandbox: its pinned clock and seed, and warm processes' seeds."""

import os
import socket
import time
from contextlib import suppress
from functools import partial
from select import EPOLLHUP, EPOLLIN

from msgspec.structs import replace

from agentenv.guest import wire
from agentenv.guest.loop import Loop
from agentenv.guest.seeded import Seeded

HOOK = "/run/agentenv-reseed.sock"
LISTENERS_MAX = 4096


class Episode:
    def __init__(self, loop: Loop) -> None:
        self._hook = _Hook(loop)
        self._seeded = Seeded()
        self._ahead_ns = 0  # Of the host's clock.
        self.is_pinned = False

    def shifted(self, wake: wire.Wake) -> wire.Wake:
        """A pinned clock keeps its distance from the host's through captures and pauses."""
        if self._ahead_ns and wake.unix_ns is not None:
            return replace(wake, unix_ns=wake.unix_ns + self._ahead_ns)
        return wake

    def follow(self, old: wire.Identity, new: wire.Identity) -> None:
        """The user's processes are frozen, so they find all of it done."""
        if new.hostname != old.hostname:
            self.is_pinned = False
            if new.seed or self._seeded.seed:
                self._seeded.follow(new.seed)
            self._hook.announce(new.seed)
            if new.clock_ns is not None or self._ahead_ns:
                self._set_clock(new.clock_ns)
            self.is_pinned = bool(new.seed) or new.clock_ns is not None
        elif new.rollbacks != old.rollbacks and not new.seed:
            self._hook.announce(b"")

    def _set_clock(self, pinned_ns: int | None) -> None:
        host_ns = time.time_ns() - self._ahead_ns
        self._ahead_ns = 0 if pinned_ns is None else pinned_ns - host_ns
        time.clock_settime_ns(time.CLOCK_REALTIME, host_ns + self._ahead_ns)


class _Hook:
    """A socket that gives each process connected to it a line with a seed of its own."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._listeners: dict[socket.socket, None] = {}  # In the order in which they came.
        with suppress(FileNotFoundError):  # /run starts as a copy of the image's.
            os.unlink(HOOK)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._socket.bind(HOOK)
        self._socket.listen(LISTENERS_MAX)
        os.chmod(HOOK, 0o666)
        loop.watch(self._socket.fileno(), EPOLLIN, self._accept)

    def announce(self, pinned: bytes) -> None:
        for number, listener in enumerate(self._listeners):
            seed = pinned[:28] + number.to_bytes(4) if pinned else os.urandom(32)
            with suppress(OSError):  # It has left, or reads nothing.
                listener.send(f"{seed.hex()}\n".encode(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def _accept(self, _events: int) -> None:
        with suppress(BlockingIOError):
            listener = self._socket.accept()[0]
            if len(self._listeners) < LISTENERS_MAX:
                self._listeners[listener] = None
                self._loop.watch(listener.fileno(), EPOLLHUP, partial(self._drop, listener))
            else:
                listener.close()

    def _drop(self, listener: socket.socket, _events: int) -> None:
        self._loop.unwatch(listener.fileno())
        del self._listeners[listener]
        listener.close()
