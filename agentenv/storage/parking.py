"""Reads that wait for the fetcher. Nothing here blocks, so the daemon serves all else meanwhile.

A read of a remote layer leaves gaps where the cache misses. Each is filled from the fetcher's reply, not from the
cache, so the read ends even if the chunk cannot be stored or is evicted at once.
"""

import logging
import select
import socket
import time
from collections import Counter
from collections.abc import Callable

from agentenv import errors
from agentenv.storage import descriptor, fetching
from agentenv.storage.descriptor import RemoteData

FETCHES_PER_LAYER_MAX = 16  # For each, so that one source's outage holds up no other.

log = logging.getLogger(__name__)

Done = Callable[[errors.AgentEnvError | None], None]


class _Read:
    def __init__(self, owner: int, gaps: int, done: Done) -> None:
        self.owner, self.gaps, self._done = owner, gaps, done

    def end(self, error: errors.AgentEnvError | None) -> None:
        self.gaps = 0
        self._done(error)


class _Fetch:
    def __init__(self, data: RemoteData, chunk: int) -> None:
        self.data, self.chunk = data, chunk
        self.gaps: list[tuple[_Read, memoryview, int]] = []
        self.received: list[bytes] = []
        self.failures = 0
        self.due = 0.0


class Parking:
    """Call `receive` when `fileno` is readable, and `send_due_at_intervals` while there are `unsent` fetches."""

    def __init__(self) -> None:
        self.gaps: list[tuple[RemoteData, memoryview, int, int]] = []  # Of the read in progress.
        self.unsent: list[_Fetch] = []
        self._fetches: dict[tuple[RemoteData, int], _Fetch] = {}
        self._sent: dict[int, tuple[socket.socket, _Fetch]] = {}
        self._poller = select.epoll()
        self._is_stalled = False
        self._next_round = 0.0

    def fileno(self) -> int:
        return self._poller.fileno()

    def note_gap(self, data: RemoteData, part: memoryview, chunk: int, start: int) -> None:
        self.gaps.append((data, part, chunk, start))

    def park(self, owner: int, done: Done) -> None:
        """Fill the gaps that were noted, and then call `done`."""
        read = _Read(owner, len(self.gaps), done)
        for data, part, chunk, start in self.gaps:
            if (data, chunk) not in self._fetches:
                self._fetches[data, chunk] = _Fetch(data, chunk)
                self.unsent.append(self._fetches[data, chunk])
            self._fetches[data, chunk].gaps.append((read, part, start))
        self.gaps.clear()
        self._send_due()

    def abandon(self, owner: int) -> None:
        """A process cannot even die while it waits for a read."""
        for fetch in self._fetches.values():
            for read, _, _ in fetch.gaps:
                if read.owner == owner and read.gaps:
                    read.end(errors.NotFound("the device was removed"))

    def receive(self) -> None:
        for fd, _ in self._poller.poll(0):
            connection, fetch = self._sent[fd]
            try:
                while received := connection.recv(1 << 20):
                    fetch.received.append(received)
            except BlockingIOError:
                continue
            except OSError:
                pass  # The reply is then incomplete.
            self._poller.unregister(fd)
            self._sent.pop(fd)[0].close()
            self._settle(fetch)
        self._send_due()

    def send_due_at_intervals(self) -> None:
        if time.monotonic() >= self._next_round:
            self._next_round = time.monotonic() + fetching.RETRY_SECONDS_MIN
            self._send_due()

    def _send_due(self) -> None:
        now, sent = time.monotonic(), Counter(fetch.data for _, fetch in self._sent.values())
        waiting, self.unsent = self.unsent, []
        for fetch in waiting:
            if fetch.due > now or sent[fetch.data] >= FETCHES_PER_LAYER_MAX:
                self.unsent.append(fetch)
            elif any(read.gaps for read, _, _ in fetch.gaps):
                sent[fetch.data] += 1
                self._send(fetch)
            else:
                del self._fetches[fetch.data, fetch.chunk]

    def _send(self, fetch: _Fetch) -> None:
        connection = None
        try:
            connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            fetching.send(connection, fetch.data.home, fetching.Load(fetch.data.blob, fetch.chunk))
            self._poller.register(connection, select.EPOLLIN)
            self._sent[connection.fileno()] = connection, fetch
        except OSError as error:
            if connection:
                connection.close()
            self._retry(fetch, error)

    def _settle(self, fetch: _Fetch) -> None:
        reply, fetch.received = b"".join(fetch.received), []
        failure = None
        try:
            chunk = fetching.decode_reply(reply)
            for _, part, start in fetch.gaps:
                descriptor.fill(part, chunk, start)
            self._is_stalled = False
        except errors.Damaged as error:
            failure = error
        except errors.AgentEnvError as error:  # Even a denial: credentials can be renewed, and an I/O error is final.
            self._retry(fetch, error)
            return
        del self._fetches[fetch.data, fetch.chunk]
        for read, _, _ in fetch.gaps:
            if read.gaps == 1 or (read.gaps and failure):
                read.end(failure)
            elif read.gaps:
                read.gaps -= 1

    def _retry(self, fetch: _Fetch, cause: Exception) -> None:
        if not self._is_stalled and fetch.failures < 2:
            log.warning("reads of blob %s wait: %s", fetch.data.blob.digest, cause)
        self._is_stalled = True
        fetch.due = time.monotonic() + fetching.retry_seconds(fetch.failures)
        fetch.failures += 1
        self.unsent.append(fetch)
