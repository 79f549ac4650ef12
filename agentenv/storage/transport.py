"""What the transports have in common: how a read waits for a layer and a write for room, and what a failure becomes."""

import errno
import logging
from collections.abc import Callable
from functools import partial

from agentenv import errors, full_disk
from agentenv.storage.devices import Device
from agentenv.storage.parking import Parking
from agentenv.storage.waiting_writes import WaitingWrites, is_worth_waiting

_REFUSALS = (errno.EINVAL, errno.EPERM, errno.EROFS, errno.EOPNOTSUPP, errno.ENXIO)

log = logging.getLogger(__name__)


class Transport:
    def __init__(self, parking: Parking, writes: WaitingWrites) -> None:
        self._parking, self._writes = parking, writes

    def _read_now(self, device: Device, buffer: memoryview, offset: int) -> bool:
        """False if it has missed the block cache. Then call `_read_later`."""
        if buffer:
            device.image().read_into(buffer, offset)
        if device.recording:
            device.recording.note(offset, len(buffer))
        return not self._parking.gaps

    def _read_later(self, device: Device, size: int, offset: int, reply: Callable[[memoryview | None], None]) -> None:
        """Repeat the read into a buffer that it can keep. `reply` gets that, or None if the read has failed."""
        buffer = memoryview(bytearray(size))

        def done(error: errors.AgentEnvError | None) -> None:
            if error:
                _log_failure(device, error)
            reply(None if error else buffer)

        self._parking.gaps.clear()
        device.image().read_into(buffer, offset)
        if self._parking.gaps:
            self._parking.park(device.node, done)
        else:
            done(None)

    def _write_now(self, device: Device, data: memoryview | int, offset: int) -> bool:
        """A number stands for that many bytes to discard. False if the host has no room. Then call `_write_later`."""
        try:
            _change(device, data, offset)
        except OSError as error:
            if not is_worth_waiting(error):
                raise
            return False
        return True

    def _write_later(self, device: Device, data: memoryview | int, offset: int, reply: Callable[[int], None]) -> None:
        """`reply` gets an errno, or 0."""
        attempt = partial(_change, device, data if isinstance(data, int) else memoryview(bytes(data)), offset)
        self._writes.add(device.node, attempt, lambda error: reply(self._errno_of(error, device) if error else 0))

    def _errno_of(self, error: Exception, device: Device | None) -> int:
        """A crash would not help: the same request would be sent to the next daemon."""
        self._parking.gaps.clear()
        number = error.errno if isinstance(error, OSError) else None
        if full_disk.is_cause_of(error):
            return errno.ENOSPC
        if number in _REFUSALS:
            return number
        _log_failure(device, error)
        return errno.EIO


def _change(device: Device, data: memoryview | int, offset: int) -> None:
    if isinstance(data, int):
        device.image().discard(offset, data)
    else:
        device.image().write(data, offset)


def _log_failure(device: Device | None, error: Exception) -> None:
    if device and not device.has_failed:
        device.has_failed = True  # Once, or a guest could fill the log.
        log.error("device %s gives I/O errors", device.record.name, exc_info=error)
