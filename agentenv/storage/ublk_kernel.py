"""The kernel's ublk interface: its layouts, and its control commands. Those block."""

import ctypes
import enum
import errno
import os
import secrets
import struct
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from agentenv import linux
from agentenv.files import opened
from agentenv.storage.ring import Ring, address_of

CONTROL = "/dev/ublk-control"
DEPTH = 64  # Requests in flight on a device.
TRANSFER_BYTES_MAX = 1 << 20
DISCARD_BYTES_MAX = 1 << 31
# Other programs get the lowest free id. Ours are drawn from up here, so that none is soon used again, and so that udev
# can tell them by name.
IDS = range(900_000, 1_000_000)
ID_PATTERN = "9?????"

FETCH, COMMIT_AND_FETCH = 0xC0107520, 0xC0107521
TAGGED = struct.Struct("<2xHi8x")  # The body of those two: tag, result.
REQUEST = struct.Struct("<B3xIQ8x")  # operation, sectors, first sector. The kernel keeps one for each tag.
READ, WRITE, DISCARD, WRITE_ZEROES = 0, 1, 3, 5
DATA_AT, DATA_TAG_SHIFT = 0x8000_0000, 25  # Where a request's data lies in the character device.

_COMMAND = struct.Struct("<IHHQQ8x")  # id, queue, the buffer's size and address, argument
_INFO = struct.Struct("<HHH2xII8xQQ24x")  # queues, depth, state, largest transfer, id, features, owner
# size, kinds; attributes, four block sizes as shifts, largest transfer, sectors; discard's granularity and limits
_PARAMETERS = struct.Struct("<II I4BI4xQ8x 4xIIIH2x 4x")
_NUMBERS = struct.Struct("<I56x4I4x")  # size; the major and minor numbers of the character and the block device
_BASIC, _DISCARDS, _READ_ONLY = 1, 2, 1
# Requests outlive the daemon and are sent again. Their data is copied on demand, so a device needs no buffers.
FEATURES = 1 << 3 | 1 << 4 | 1 << 7
_NO_QUEUE = 0xFFFF
_ENOTSUPP = 524  # The kernel's own number, which some versions let out.
_PR_SET_IO_FLUSHER = 57
_SYS_CAPGET, _SYS_CAPSET, _CAPABILITIES_VERSION, _CAP_SYS_ADMIN = 125, 126, 0x20080522, 21


class _Command(enum.IntEnum):
    GET_DEV_INFO = 0x80207502
    ADD_DEV = 0xC0207504
    DEL_DEV = 0xC0207505
    START_DEV = 0xC0207506
    STOP_DEV = 0xC0207507
    SET_PARAMS = 0xC0207508
    GET_PARAMS = 0x80207509
    START_USER_RECOVERY = 0xC0207510
    END_USER_RECOVERY = 0xC0207511
    GET_FEATURES = 0x80207513
    DEL_DEV_ASYNC = 0x80207514


class Numbers(NamedTuple):
    character: int
    block: int  # Once it is started.


def ids() -> list[int]:
    """Of all the host's devices that could be some server's."""
    return [int(path.name.removeprefix("ublkc")) for path in Path("/sys/class/ublk-char").glob(f"ublkc{ID_PATTERN}")]


@contextmanager
def controlling() -> Iterator["Control"]:
    with ExitStack() as stack:
        yield Control(stack.enter_context(opened(CONTROL, os.O_RDWR)), stack.enter_context(closing(Ring(1, 2))))


class Control:
    """For one thread. Starting, stopping and recovering need another that serves the device meanwhile."""

    def __init__(self, fd: int, ring: Ring) -> None:
        self._fd, self._ring = fd, ring

    def features(self) -> int:
        return int.from_bytes(self._ask(_Command.GET_FEATURES, 0xFFFF_FFFF, bytes(8)), "little")

    def add(self, owner: int) -> int:
        """Make a device that the kernel marks with `owner`, and return its id."""
        for _ in range(100):
            with suppress(FileExistsError):
                id_ = secrets.choice(IDS)
                self._ask(_Command.ADD_DEV, id_, _INFO.pack(1, DEPTH, 0, TRANSFER_BYTES_MAX, id_, FEATURES, owner))
                return id_
        raise OSError(errno.ENOSPC, f"nearly all {len(IDS)} ublk ids are taken")

    def shape(self, id_: int, size_bytes: int, *, writable: bool) -> None:
        """It has no volatile cache, so the kernel itself answers a flush once the writes before it have ended."""
        kinds, attributes = (_BASIC | _DISCARDS, 0) if writable else (_BASIC, _READ_ONLY)
        basic = (attributes, 9, 12, 12, 9, TRANSFER_BYTES_MAX >> 9, size_bytes >> 9)
        discards = (512, DISCARD_BYTES_MAX >> 9, DISCARD_BYTES_MAX >> 9, 1)
        self._ask(_Command.SET_PARAMS, id_, _PARAMETERS.pack(_PARAMETERS.size, kinds, *basic, *discards))

    def owner(self, id_: int) -> int | None:
        """None if there is no such device."""
        with _unless_gone():
            return int(self._info(id_)[-1])
        return None

    def is_started(self, id_: int) -> bool:
        return bool(self._info(id_)[2])

    def numbers(self, id_: int) -> Numbers:
        _, *parts = _NUMBERS.unpack(self._ask(_Command.GET_PARAMS, id_, _NUMBERS.pack(_NUMBERS.size, 0, 0, 0, 0)))
        return Numbers(os.makedev(*parts[:2]), os.makedev(*parts[2:]))

    def start(self, id_: int) -> None:
        self._ask(_Command.START_DEV, id_, argument=os.getpid())

    def begin_recovery(self, id_: int) -> bool:
        """False while the kernel is still taking the device from its last daemon."""
        try:
            self._ask(_Command.START_USER_RECOVERY, id_)
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.EINVAL):  # The latter: that daemon had got just this far.
                raise
            return error.errno == errno.EINVAL
        return True

    def end_recovery(self, id_: int) -> None:
        self._ask(_Command.END_USER_RECOVERY, id_, argument=os.getpid())

    def stop(self, id_: int) -> None:
        """From now on its users get errors."""
        with _unless_gone():
            self._ask(_Command.STOP_DEV, id_)

    def delete(self, id_: int) -> None:
        with _unless_gone():
            try:
                self._ask(_Command.DEL_DEV_ASYNC, id_)
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL, _ENOTSUPP):
                    raise
                self._ask(_Command.DEL_DEV, id_)  # Before Linux 6.9. It waits until the last user has closed it.

    def _info(self, id_: int) -> tuple[int, ...]:
        return _INFO.unpack(self._ask(_Command.GET_DEV_INFO, id_, bytes(_INFO.size)))

    def _ask(self, command: _Command, id_: int, content: bytes = b"", argument: int = 0) -> bytearray:
        buffer = bytearray(content)
        body = _COMMAND.pack(id_, _NO_QUEUE, len(buffer), address_of(buffer) if buffer else 0, argument)
        self._ring.command(0, self._fd, command, body)
        while not (done := self._ring.wait()):
            pass
        if (result := done[0][1]) < 0:
            raise OSError(-result, f"ublk {command.name}: {os.strerror(-result)}")
        return buffer


@contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise


def mark_as_flusher() -> None:
    """So that, short of memory, this thread never waits for writes that only it can serve. A container may refuse."""
    linux.libc.prctl(_PR_SET_IO_FLUSHER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


@contextmanager
def untrusted() -> Iterator[None]:
    """The kernel looks for no partitions on a device whose first fetches this thread submits inside the block."""
    header, held = (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION, 0), (ctypes.c_uint32 * 6)()
    linux.checked(linux.libc.syscall(_SYS_CAPGET, header, held), "capget")
    fewer = (ctypes.c_uint32 * 6)(held[0] & ~(1 << _CAP_SYS_ADMIN), *held[1:])
    linux.checked(linux.libc.syscall(_SYS_CAPSET, header, fewer), "capset")
    try:
        yield
    finally:
        linux.checked(linux.libc.syscall(_SYS_CAPSET, header, held), "capset")
