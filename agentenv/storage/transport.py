"""What the transports have in common: how a read waits for a remote layer, and what a failure becomes."""

import errno
import logging
from collections.abc import Callable

from agentenv import errors
from agentenv.storage import files
from agentenv.storage.devices import Device
from agentenv.storage.parking import Parking

_REFUSALS = (errno.EINVAL, errno.EPERM, errno.EROFS, errno.EOPNOTSUPP, errno.ENXIO)

log = logging.getLogger(__name__)


class Transport:
    def __init__(self, parking: Parking) -> None:
        self._parking = parking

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

    def _errno_of(self, error: Exception, device: Device | None) -> int:
        """A crash would not help: the same request would be sent to the next daemon."""
        self._parking.gaps.clear()
        number = error.errno if isinstance(error, OSError) else None
        if number in files.NO_SPACE:
            return errno.ENOSPC
        if number in _REFUSALS:
            return number
        _log_failure(device, error)
        return errno.EIO


def _log_failure(device: Device | None, error: Exception) -> None:
    if device and not device.has_failed:
        device.has_failed = True  # Once, or a guest could fill the log.
        log.error("device %s gives I/O errors", device.record.name, exc_info=error)
