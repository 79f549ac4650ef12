"""Gives the engine's devices their ublk block devices: starts, pools, recovers and removes those.

Each of these takes the kernel milliseconds and needs the device served meanwhile, so it runs in a thread. All state
belongs to the daemon's loop, and a thread changes it only through `_in_loop`.
"""

import logging
import os
import queue
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from agentenv import errors
from agentenv.storage.devices import Device, Devices
from agentenv.storage.ublk import Queue, UblkTransport
from agentenv.storage.ublk_host import COMMANDS_AT_ONCE_MAX, Host
from agentenv.storage.ublk_kernel import Control, controlling

SPARES_PER_SIZE = 4
SPARE_SIZES_MAX = 4  # A device cannot be resized, so there are spares of the sizes that were last asked for.
RECOVERY_SECONDS_MAX = 120
RECOVERY_RETRY_SECONDS = 0.005

# The guest has a scheduler already. The timeout fails nothing: if a daemon dies holding all of a device's requests,
# some kernels notice only then.
_TUNING = {"scheduler": "none", "io_timeout": "1000"}

log = logging.getLogger(__name__)


class Disks:
    """Call `advance` when `fileno` is readable."""

    def __init__(self, host: Host, devices: Devices, new_transport: Callable[[], UblkTransport]) -> None:
        """Take over what the last daemon served, and remove all else that it left."""
        host.prepare()
        owned, bindings = host.owned(), host.bindings()
        self.transport = new_transport()
        self._host, self._devices = host, devices.by_node
        self._ready: dict[int, Queue] = {}  # By the engine's node, as are the next two.
        self._coming: set[int] = set()
        self._failures: dict[int, BaseException] = {}
        self._spares: dict[int, list[Queue]] = {}  # By size, the last used last.
        self._spares_coming = Counter[int]()
        self._threads = ThreadPoolExecutor(COMMANDS_AT_ONCE_MAX)
        self._removing = ThreadPoolExecutor(COMMANDS_AT_ONCE_MAX)  # Apart, so that no start waits behind a mass kill.
        self._calls = queue.SimpleQueue[Callable[[], object]]()
        self._wakeup = os.eventfd(0, os.EFD_CLOEXEC)
        for id_ in bindings.keys() - set(owned):
            host.revoke(id_)
        for id_ in owned:
            if device := self._devices.get(bindings.get(id_, 0)):
                self._expect(device, partial(self._recover, id_, device))
            else:
                self._removing.submit(host.discard, id_).add_done_callback(_log_failure)

    def fileno(self) -> int:
        return self._wakeup

    def advance(self) -> None:
        for _ in range(os.eventfd_read(self._wakeup)):
            self._calls.get()()

    def locate(self, device: Device) -> Path | None:
        """The device's node, or None while it is being made."""
        node, record = device.node, device.record
        if error := self._failures.pop(node, None):
            raise errors.Unavailable(f'cannot start a ublk device: {error}; storage.transport = "fuse" needs none')
        if node not in self._ready and node not in self._coming:
            # No spare is read-only: the kernel would keep the blank pages that anything on the host had read of it.
            if record.writable and self._spares.get(record.size_bytes):
                self._bind(self._spares[record.size_bytes].pop(), device)
            else:
                self._expect(device, partial(self._start, record.size_bytes, device))
            if record.writable:
                self._refill(record.size_bytes)
        return self._host.path(self._ready[node].id, node) if node in self._ready else None

    def withdraw(self, device: Device) -> None:
        """For a device that the engine has removed. Its block device is never used again."""
        self._failures.pop(device.node, None)
        if ready := self._ready.pop(device.node, None):
            self._retire(ready)

    # In the loop

    def _expect(self, device: Device, make: Callable[[], Queue]) -> None:
        self._coming.add(device.node)
        self._in_thread(make, partial(self._arrived, device))

    def _arrived(self, device: Device, made: Future[Queue]) -> None:
        self._coming.remove(device.node)
        if error := made.exception():
            log.error("device %s has no ublk device", device.record.name, exc_info=error)
            if device.node in self._devices:
                self._failures[device.node] = error
        elif device.node in self._devices:
            self._bind(made.result(), device)
        else:
            self._retire(made.result())

    def _bind(self, queue: Queue, device: Device) -> None:
        with suppress(FileNotFoundError):  # One that was recovered has its name.
            self._host.path(queue.id, None).rename(self._host.path(queue.id, device.node))
        queue.device, queue.is_spare = device, False
        self._ready[device.node] = queue

    def _refill(self, size_bytes: int) -> None:
        spares = self._spares[size_bytes] = self._spares.pop(size_bytes, [])
        if len(self._spares) > SPARE_SIZES_MAX:
            for spare in self._spares.pop(next(iter(self._spares))):
                self._retire(spare)
        for _ in range(SPARES_PER_SIZE - len(spares) - self._spares_coming[size_bytes]):
            self._spares_coming[size_bytes] += 1
            self._in_thread(partial(self._start, size_bytes, None), partial(self._spare_arrived, size_bytes))

    def _spare_arrived(self, size_bytes: int, made: Future[Queue]) -> None:
        self._spares_coming -= Counter([size_bytes])
        if made.exception():
            _log_failure(made)
        elif size_bytes in self._spares:
            self._spares[size_bytes].append(made.result())
        else:
            self._retire(made.result())

    def _retire(self, queue: Queue) -> None:
        queue.device, queue.is_spare = None, False
        self._removing.submit(self._remove, queue).add_done_callback(_log_failure)

    def _in_thread(self, make: Callable[[], Queue], then: Callable[[Future[Queue]], None]) -> None:
        self._threads.submit(make).add_done_callback(lambda made: self._post(partial(then, made)))

    # In threads

    def _start(self, size_bytes: int, device: Device | None) -> Queue:
        writable = device is None or device.record.writable

        def start(control: Control) -> None:
            control.start(id_)
            for name, value in _TUNING.items():
                with suppress(OSError):  # A container's /sys may be read-only.
                    Path(f"/sys/block/ublkb{id_}/queue/{name}").write_text(value)
            self._host.add_spare(control, id_, writable=writable)

        with controlling() as control:
            id_ = control.add(self._host.owner)
        return self._bring_up(id_, device, lambda control: control.shape(id_, size_bytes, writable=writable), start)

    def _recover(self, id_: int, device: Device) -> Queue:
        def begin(control: Control) -> None:
            deadline = time.monotonic() + RECOVERY_SECONDS_MAX
            while control.is_started(id_) and time.monotonic() < deadline:
                if control.begin_recovery(id_):
                    return
                time.sleep(RECOVERY_RETRY_SECONDS)
            raise TimeoutError("it was stopped, or the last daemon has not let go of it")

        return self._bring_up(id_, device, begin, lambda control: control.end_recovery(id_))

    def _bring_up(
        self, id_: int, device: Device | None, before: Callable[[Control], None], after: Callable[[Control], None]
    ) -> Queue:
        """Have the loop serve it, between two steps. One that fails is removed, so that its users do not hang."""
        queue = None
        try:
            with controlling() as control:
                before(control)
                queue = Queue(id_, self._host.open_requests(control, id_), device)
                self._in_loop(partial(self.transport.add, queue))
                after(control)
                return queue
        except Exception:
            if queue:
                self._remove(queue)
            else:
                self._host.discard(id_)
            raise

    def _remove(self, queue: Queue) -> None:
        self._host.revoke(queue.id)
        with controlling() as control:
            control.stop(queue.id)
            self._in_loop(partial(self.transport.close, queue))
            control.delete(queue.id)

    def _in_loop(self, call: Callable[[], None]) -> None:
        """Have the loop make a call, and wait for that."""
        done = Future[None]()

        def make() -> None:
            try:
                call()
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        self._post(make)
        done.result()

    def _post(self, call: Callable[[], object]) -> None:
        self._calls.put(call)
        os.eventfd_write(self._wakeup, 1)


def _log_failure(done: Future[None] | Future[Queue]) -> None:
    if error := done.exception():
        log.error("a ublk device could not be made or removed", exc_info=error)
