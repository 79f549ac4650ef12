"""Writing in order to a pipe, terminal or socket whose reader may be slow."""

import os
from collections import deque
from select import EPOLLERR, EPOLLHUP, EPOLLOUT

from agentenv.guest import wire
from agentenv.guest.failures import DONE, Refused, Reply, failure
from agentenv.guest.loop import Loop

WAITING_BYTES_MAX = 8 * 1024 * 1024


class Feeder:
    """Owns its descriptor, which must not block."""

    def __init__(self, loop: Loop, fd: int) -> None:
        self._loop = loop
        self.fd = fd
        self._waiting: deque[tuple[memoryview, Reply]] = deque()
        self._waiting_bytes = 0
        self.finishing = False

    def feed(self, data: bytes, reply: Reply) -> None:
        if self._waiting_bytes + len(data) > WAITING_BYTES_MAX:
            raise Refused("resource_exhausted", f"{self._waiting_bytes} bytes of earlier input have not been read")
        self._waiting.append((memoryview(data), reply))
        self._waiting_bytes += len(data)
        if len(self._waiting) == 1:
            self._write()

    def finish(self) -> None:
        """Close once all that waits has been written."""
        self.finishing = True
        if not self._waiting:
            self.close(DONE)

    def close(self, answer: wire.Answer) -> None:
        """`answer` is for the writes that still wait."""
        while self._waiting:
            self._waiting.popleft()[1](answer)
        if self.fd >= 0:
            self._loop.unwatch(self.fd)
            os.close(self.fd)
            self.fd = -1

    def _write(self, events: int = 0) -> None:
        while self._waiting:
            data, reply = self._waiting[0]
            answer: wire.Answer = DONE
            try:
                written = os.write(self.fd, data)
            except BlockingIOError:
                written = 0
                if events & (EPOLLHUP | EPOLLERR):  # A full terminal that nobody holds reports no error.
                    written, answer = len(data), wire.Failed("unavailable", "nothing reads this input any more")
            except OSError as error:
                written, answer = len(data), failure(error)
            self._waiting_bytes -= written
            if written < len(data):
                self._waiting[0] = (data[written:], reply)
                self._loop.watch(self.fd, EPOLLOUT, self._write)
                return
            self._waiting.popleft()
            reply(answer)
        self._loop.unwatch(self.fd)
        if self.finishing:
            self.close(DONE)
