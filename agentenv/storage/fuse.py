"""The FUSE transport: each device is a file, named by its node id, in a directory that cannot be listed.

It keeps no state that matters, not even file handles, so a new daemon can answer whatever the last one left.
"""

import contextlib
import errno
import mmap
import os
import stat
from collections.abc import Callable

from agentenv.storage import fuse_kernel as kernel
from agentenv.storage.devices import Device, Devices
from agentenv.storage.fuse_kernel import REPLY, REQUEST, TRANSFER, Operation
from agentenv.storage.lsmt import BLOCK_BYTES, SECTOR_BYTES
from agentenv.storage.parking import Parking
from agentenv.storage.transport import Transport

REQUESTS_PER_TURN_MAX = 32  # Then the control socket gets its turn.

_UNANSWERED = frozenset((Operation.FORGET, Operation.BATCH_FORGET, Operation.INTERRUPT))
_ATTRIBUTE_SECONDS = 1 << 30
_KEEP_SIZE, _PUNCH_HOLE, _ZERO_RANGE = 1, 2, 16
_DATA_AT = REQUEST.size + TRANSFER.size


class _Parked(Exception):
    """The request is answered later."""


class FuseTransport(Transport):
    def __init__(self, connection: int, devices: Devices, parking: Parking) -> None:
        super().__init__(parking, devices.waiting_writes)
        self._connection = connection
        self._devices = devices.by_node
        # A write's data starts on a page boundary, where it is copied fastest.
        self._request = memoryview(mmap.mmap(-1, kernel.REQUEST_BYTES_MAX + BLOCK_BYTES))[BLOCK_BYTES - _DATA_AT :]
        self._data = memoryview(mmap.mmap(-1, kernel.TRANSFER_BYTES_MAX))
        self._handlers: dict[int, Callable[[int], bytes | memoryview]] = {
            Operation.READ: self._read,
            Operation.WRITE: self._write,
            Operation.FALLOCATE: self._fallocate,
            Operation.LOOKUP: self._lookup,
            Operation.GETATTR: lambda node: kernel.ATTRIBUTES_LIFE.pack(_ATTRIBUTE_SECONDS) + self._attributes(node),
            Operation.SETATTR: self._refuse,
            Operation.OPEN: self._open,
            Operation.RELEASE: lambda _: b"",
            Operation.STATFS: lambda _: kernel.FILE_SYSTEM.pack(BLOCK_BYTES, 255, BLOCK_BYTES),
        }
        os.set_blocking(connection, False)
        with contextlib.suppress(OSError):  # The keeper has warned if the kernel lacks this.
            os.write(connection, REPLY.pack(REPLY.size, kernel.NOTIFY_RESEND, 0))

    def serve(self) -> None:
        """Answer the requests that are waiting."""
        for _ in range(REQUESTS_PER_TURN_MAX):
            try:
                os.readv(self._connection, (self._request,))
            except BlockingIOError:
                return
            _, operation, unique, node, _ = REQUEST.unpack_from(self._request)
            if operation in _UNANSWERED:
                continue
            try:
                status, body = self._answer(operation, node)
            except _Parked:
                continue
            self._reply(unique, status, body)

    def _reply(self, unique: int, status: int, body: bytes | memoryview) -> None:
        try:
            os.writev(self._connection, (REPLY.pack(REPLY.size + len(body), -status, unique), body))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EFAULT):  # The caller, or its buffer, is gone.
                raise

    def _answer(self, operation: int, node: int) -> tuple[int, bytes | memoryview]:
        handler = self._handlers.get(operation)
        if handler is None:
            return errno.ENOSYS, b""  # For fsync and flush this means success, and the kernel stops asking.
        try:
            return 0, handler(node)
        except _Parked:
            raise
        except Exception as error:
            if isinstance(error, FileNotFoundError) and operation == Operation.LOOKUP:
                return errno.ENOENT, b""
            return self._errno_of(error, self._devices.get(node)), b""

    def _device(self, node: int, *, writing: bool = False) -> Device:
        device = self._devices.get(node)
        if device is None:
            raise OSError(errno.ENXIO, "the device was removed")
        if writing and not device.record.writable:
            raise OSError(errno.EROFS, "the device is read-only")
        return device

    def _read(self, node: int) -> memoryview:
        device = self._device(node)
        offset, size = TRANSFER.unpack_from(self._request, REQUEST.size)
        buffer = self._data[: max(0, min(size, device.record.size_bytes - offset))]
        if self._read_now(device, buffer, offset):
            return buffer
        unique = REQUEST.unpack_from(self._request)[2]
        self._read_later(
            device, len(buffer), offset, lambda data: self._reply(unique, 0 if data else errno.EIO, data or b"")
        )
        raise _Parked

    def _write(self, node: int) -> bytes:
        offset, size = TRANSFER.unpack_from(self._request, REQUEST.size)
        return self._change(node, self._request[_DATA_AT : _DATA_AT + size], offset, kernel.WRITTEN.pack(size))

    def _fallocate(self, node: int) -> bytes:
        offset, size, mode = kernel.FALLOCATE.unpack_from(self._request, REQUEST.size)
        if mode & ~_KEEP_SIZE not in (_PUNCH_HOLE, _ZERO_RANGE):
            raise OSError(errno.EOPNOTSUPP, "a device can only discard")
        return self._change(node, size, offset, b"")

    def _change(self, node: int, data: memoryview | int, offset: int, answer: bytes) -> bytes:
        device = self._device(node, writing=True)
        if self._write_now(device, data, offset):
            return answer
        unique = REQUEST.unpack_from(self._request)[2]
        self._write_later(device, data, offset, lambda status: self._reply(unique, status, b"" if status else answer))
        raise _Parked

    def _lookup(self, _: int) -> bytes:
        size, _, _, _, uid = REQUEST.unpack_from(self._request)
        name = bytes(self._request[REQUEST.size : size - 1])
        if uid != os.geteuid() or not name.isdigit() or int(name) not in self._devices:
            raise OSError(errno.ENOENT, "no such device")
        # The name is not kept, so that looking up a removed device makes the kernel drop its cached pages.
        return kernel.ENTRY.pack(int(name), 0, _ATTRIBUTE_SECONDS) + self._attributes(int(name))

    def _open(self, node: int) -> bytes:
        (flags,) = kernel.OPEN.unpack_from(self._request, REQUEST.size)
        device = self._device(node, writing=flags & os.O_ACCMODE != os.O_RDONLY)
        caching = kernel.OPEN_DIRECT_IO if device.record.writable else kernel.OPEN_KEEP_CACHE
        return kernel.OPENED.pack(caching | kernel.OPEN_NO_FLUSH)  # So that `close` never waits for this process.

    def _refuse(self, _: int) -> bytes:
        raise OSError(errno.EPERM, "a device's size and mode are fixed")

    def _attributes(self, node: int) -> bytes:
        if node == kernel.ROOT_NODE:
            return kernel.ATTRIBUTES.pack(node, 0, 0, stat.S_IFDIR | 0o700, 2, BLOCK_BYTES)
        record = self._device(node).record
        mode = stat.S_IFREG | (0o666 if record.writable else 0o444)
        return kernel.ATTRIBUTES.pack(node, record.size_bytes, record.size_bytes // SECTOR_BYTES, mode, 1, BLOCK_BYTES)
