"""The ublk transport's data path: one ring, on which the daemon's loop serves the queues of all block devices."""

import errno
import logging
import mmap
import os
import select
from contextlib import suppress
from functools import partial

from agentenv.storage import ublk_kernel as kernel
from agentenv.storage.batch import Batch
from agentenv.storage.devices import Device
from agentenv.storage.lsmt import SECTOR_BYTES
from agentenv.storage.parking import Parking
from agentenv.storage.ring import Ring
from agentenv.storage.stacks import fill_zeros
from agentenv.storage.transport import Transport
from agentenv.storage.ublk_kernel import COMMIT_AND_FETCH, DATA_AT, DATA_TAG_SHIFT, DEPTH, REQUEST, TAGGED
from agentenv.storage.waiting_writes import WaitingWrites

BATCH_READS_MIN, BATCH_READS_MAX = 16, 256
BATCH_READ_BYTES_MAX = 16 << 10  # For larger ones, the kernel's read-ahead does as well.

_OTHER_EVENTS = 0  # The key of the daemon's poller on the ring. A request's is its device's id * DEPTH + its tag.

log = logging.getLogger(__name__)


class Queue:
    """The requests of one block device. With no `device` it is a spare, which is blank, or is on its way out."""

    def __init__(self, id_: int, fd: int, device: Device | None) -> None:
        self.id, self.fd, self.device = id_, fd, device
        self.is_spare = device is None
        self.requests: mmap.mmap


class UblkTransport(Transport):
    """The kernel takes a queue's commands only from the thread that sent the first, so one thread does all this."""

    def __init__(self, parking: Parking, writes: WaitingWrites, batch: Batch, poller: select.epoll) -> None:
        super().__init__(parking, writes)
        self._ring = Ring(1024, 16384)
        self._poller = poller
        self._batch, self._batch_ring = batch, Ring(BATCH_READS_MAX, 16 * BATCH_READS_MAX)
        self._batch_data = memoryview(mmap.mmap(-1, BATCH_READS_MAX * BATCH_READ_BYTES_MAX))
        self._queues: dict[int, Queue] = {}
        self._data = memoryview(mmap.mmap(-1, kernel.TRANSFER_BYTES_MAX))
        self._is_polling = False
        kernel.mark_as_flusher()

    def add(self, queue: Queue) -> None:
        self._ring.submit()
        with kernel.untrusted():
            for tag in range(DEPTH):
                self._ring.command(queue.id * DEPTH + tag, queue.fd, kernel.FETCH, TAGGED.pack(tag, 0))
            self._ring.submit()
        # Only now. Killed between mapping and fetching, a daemon would leave a device that no other could map.
        queue.requests = mmap.mmap(queue.fd, REQUEST.size * DEPTH + -REQUEST.size * DEPTH % 4096, prot=mmap.PROT_READ)
        self._queues[queue.id] = queue

    def close(self, queue: Queue) -> None:
        """Once its device has stopped."""
        self._ring.submit()
        if self._queues.pop(queue.id, None):
            queue.requests.close()
        os.close(queue.fd)

    def poll(self, seconds: float | None) -> list[tuple[int, int]]:
        """Wait in the poller's place, and serve what requests arrive. One system call both answers and waits."""
        if not self._is_polling:
            self._ring.poll(_OTHER_EVENTS, self._poller.fileno())
            self._is_polling = True
        events, requests = [], []
        for key, result in self._ring.wait(seconds):
            if key == _OTHER_EVENTS:
                events, self._is_polling = self._poller.poll(0), False
            elif result == 0 and (queue := self._queues.get(key // DEPTH)):
                requests.append((queue, key % DEPTH))
            elif result != -errno.ENODEV:  # That one says that the device has stopped.
                log.error("ublk device %d has lost a tag: %s", key // DEPTH, os.strerror(-result))
        for queue, tag in self._read_together(requests) if len(requests) >= BATCH_READS_MIN else requests:
            self._serve(queue, tag)
        if events:  # Answers must not wait for whatever these start.
            self._ring.submit()
        return events

    def _read_together(self, requests: list[tuple[Queue, int]]) -> list[tuple[Queue, int]]:
        """Serve the small reads that go well, and return all other requests."""
        others, filled = [], list[tuple[Queue, int, memoryview]]()
        self._batch.begin(self._batch_ring)
        for number, (queue, tag) in enumerate(requests[:BATCH_READS_MAX]):
            operation, sectors, first = REQUEST.unpack_from(queue.requests, tag * REQUEST.size)
            if operation == kernel.READ and queue.device and sectors * SECTOR_BYTES <= BATCH_READ_BYTES_MAX:
                start = number * BATCH_READ_BYTES_MAX
                data = self._batch_data[start : start + sectors * SECTOR_BYTES]
                with suppress(Exception):  # It happens again when the request is served alone.
                    if self._read_now(queue.device, data, first * SECTOR_BYTES):
                        filled.append((queue, tag, data))
                        continue
                self._parking.gaps.clear()
            others.append((queue, tag))
        if not self._batch.finish():
            return requests
        for queue, tag, data in filled:
            self._reply(queue, tag, data)
        return others + requests[BATCH_READS_MAX:]

    def _serve(self, queue: Queue, tag: int) -> None:
        operation, sectors, first = REQUEST.unpack_from(queue.requests, tag * REQUEST.size)
        device, size, offset = queue.device, sectors * SECTOR_BYTES, first * SECTOR_BYTES
        try:
            if device is None:
                if operation != kernel.READ or not queue.is_spare:
                    raise OSError(errno.ENXIO, "the device was removed")
                fill_zeros(self._data[:size])
                self._reply(queue, tag, self._data[:size])
            elif operation == kernel.READ:
                if self._read_now(device, data := self._data[:size], offset):
                    self._reply(queue, tag, data)
                else:
                    self._read_later(device, size, offset, partial(self._reply, queue, tag))
            elif not device.record.writable:
                raise OSError(errno.EROFS, "the device is read-only")
            elif operation == kernel.WRITE:
                if os.preadv(queue.fd, (data := self._data[:size],), DATA_AT + (tag << DATA_TAG_SHIFT)) != size:
                    raise OSError(errno.EIO, "the kernel gave only a part of a write")
                self._change(queue, tag, device, data, offset, size)
            elif operation in (kernel.DISCARD, kernel.WRITE_ZEROES):
                self._change(queue, tag, device, size, offset, 0)
            else:
                raise OSError(errno.EOPNOTSUPP, "a device can only read, write and discard")
        except Exception as error:
            self._commit(queue, tag, -self._errno_of(error, device))

    def _change(self, queue: Queue, tag: int, device: Device, data: memoryview | int, offset: int, result: int) -> None:
        if self._write_now(device, data, offset):
            self._commit(queue, tag, result)
        else:
            self._write_later(device, data, offset, lambda status: self._commit(queue, tag, -status or result))

    def _reply(self, queue: Queue, tag: int, data: memoryview | None) -> None:
        try:
            result = -errno.EIO if data is None else os.pwrite(queue.fd, data, DATA_AT + (tag << DATA_TAG_SHIFT))
        except OSError as error:
            result = -self._errno_of(error, queue.device)
        self._commit(queue, tag, result)

    def _commit(self, queue: Queue, tag: int, result: int) -> None:
        self._ring.command(queue.id * DEPTH + tag, queue.fd, COMMIT_AND_FETCH, TAGGED.pack(tag, result))
