"""One client's connection. hypercorn speaks the protocols; this moves their bytes in fewer turns of the event loop."""

import logging
import math
import os
import sys
from contextlib import suppress
from typing import Any

import hypercorn
import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.events import Closed, Event, RawData
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import TrioSingleTask, WorkerContext

from agentenv.http.visits import App

RECEIVE_BYTES = 256 * 1024  # hypercorn holds up to ten such pieces of a body that its handler has not yet read.
QUICK_SENDS_MAX = 8  # For each read. A longer answer takes turns with other connections.


class Connection(TCPServer):
    idle_task: "_IdleTimer"

    def __init__(self, app: App, stream: Any, idle_seconds: float) -> None:
        super().__init__(ASGIWrapper(app), _SETTINGS, WorkerContext(None), {}, stream)
        self.idle_task = _IdleTimer(idle_seconds)
        self._plain = stream.socket if isinstance(stream, trio.SocketStream) else None
        self._quick_sends = 0

    async def protocol_send(self, event: Event) -> None:
        """What the socket has room for goes at once. hypercorn would take two turns for each part of a response."""
        may_be_quick = self._quick_sends < QUICK_SENDS_MAX and not self.send_lock.locked()
        if isinstance(event, RawData) and self._plain and may_be_quick:
            self._quick_sends += 1
            await trio.lowlevel.checkpoint_if_cancelled()  # Now, and not between the start of the data and the rest.
            sent = 0
            with suppress(OSError):  # hypercorn meets it again, and deals with it.
                sent = os.write(self._plain.fileno(), event.data) if event.data else 0
            if sent == len(event.data):
                return
            event = RawData(event.data[sent:])
        await super().protocol_send(event)

    async def _read_data(self) -> None:
        with self.idle_task.scope, suppress(trio.ClosedResourceError, trio.BrokenResourceError):
            while data := await self.stream.receive_some(RECEIVE_BYTES):
                self._quick_sends = 0
                await self.protocol.handle(RawData(bytes(data)))
            await self.protocol.handle(RawData(b""))
        await self.protocol.handle(Closed())
        await self.context.terminated.set()  # A response that is under way is the last.
        if self.idle_task.is_running:
            await self.stream.aclose()


class _IdleTimer(TrioSingleTask):
    """A deadline, where hypercorn would start and cancel a task for each request."""

    def __init__(self, seconds: float) -> None:
        self.scope, self._seconds = trio.CancelScope(), seconds

    @property
    def is_running(self) -> bool:
        return self.scope.deadline < math.inf

    async def restart(self, task_group: object, action: object) -> None:
        self.scope.deadline = trio.current_time() + self._seconds

    async def stop(self) -> None:
        self.scope.deadline = math.inf


class _Settings(hypercorn.Config):
    keep_alive_max_requests = sys.maxsize
    include_server_header = False
    errorlog = logging.getLogger("hypercorn")


_SETTINGS = _Settings()
