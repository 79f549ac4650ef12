"""The kernel's FUSE interface: message layouts, and making a mount."""

import enum
import os
import struct

from agentenv import errors, linux

ROOT_NODE = 1
TRANSFER_BYTES_MAX = 1 << 20
REQUEST_BYTES_MAX = TRANSFER_BYTES_MAX + 4096

REQUEST = struct.Struct("<IIQQI12x")  # size, operation, unique, node, uid
REPLY = struct.Struct("<IiQ")  # size, -errno, unique
TRANSFER = struct.Struct("<8xQI20x")  # offset, size. A write's data follows.
WRITTEN = struct.Struct("<I4x")
FALLOCATE = struct.Struct("<8xQQI")  # offset, size, mode
OPEN = struct.Struct("<I")  # flags
OPENED = struct.Struct("<8xI4x")
ATTRIBUTES = struct.Struct("<QQQ36xII12xI4x")  # inode, size, blocks, mode, links, block size
ENTRY = struct.Struct("<Q8xQQ8x")  # node, seconds to keep the name, and the attributes, which follow
ATTRIBUTES_LIFE = struct.Struct("<Q8x")  # seconds. The attributes follow.
FILE_SYSTEM = struct.Struct("<40xIII28x")  # block size, longest name, fragment size

OPEN_DIRECT_IO = 1 << 0
OPEN_KEEP_CACHE = 1 << 1
OPEN_NO_FLUSH = 1 << 5
NOTIFY_RESEND = 7

_INIT = struct.Struct("<IIIII")  # major, minor, read-ahead, flags, more flags
_INITIALISED = struct.Struct("<IIIIHHIIH34x")
_MAJOR, _MINOR = 7, 36
_ASYNC_READ, _BIG_WRITES, _ASYNC_DIRECT_IO, _PARALLEL_LOOKUPS, _MAX_PAGES = 1, 1 << 5, 1 << 15, 1 << 18, 1 << 22
_HAS_RESEND = 1 << 7
_BACKGROUND_REQUESTS_MAX = 1024  # For all devices together.

_SYS_FSOPEN, _SYS_FSCONFIG, _SYS_FSMOUNT = 430, 431, 432
_SET_FLAG, _SET_STRING, _CREATE = 0, 1, 6
_CLOSE_ON_EXEC = 1


class Operation(enum.IntEnum):
    LOOKUP = 1
    FORGET = 2
    GETATTR = 3
    SETATTR = 4
    OPEN = 14
    READ = 15
    WRITE = 16
    STATFS = 17
    RELEASE = 18
    INTERRUPT = 36
    BATCH_FORGET = 42
    FALLOCATE = 43


def mount() -> tuple[int, int, bool]:
    """Make a mount that is never part of any tree, and so ends with its descriptors.

    Returns the connection, the root directory, and whether the kernel can resend what a dead daemon had read.
    """
    try:
        connection = os.open("/dev/fuse", os.O_RDWR)
        context = _call("fsopen", _SYS_FSOPEN, b"fuse", _CLOSE_ON_EXEC)
        owner = {"user_id": os.geteuid(), "group_id": os.getegid()}
        for key, value in {"source": "agentenv", "fd": connection, "rootmode": 40000, **owner}.items():
            _call(f"set {key}", _SYS_FSCONFIG, context, _SET_STRING, key.encode(), str(value).encode(), 0)
        _call("set allow_other", _SYS_FSCONFIG, context, _SET_FLAG, b"allow_other", None, 0)
        _call("create", _SYS_FSCONFIG, context, _CREATE, None, None, 0)
        root = _call("fsmount", _SYS_FSMOUNT, context, _CLOSE_ON_EXEC, linux.MS_NOSUID | linux.MS_NODEV)
        os.close(context)
    except OSError as error:
        raise errors.AgentEnvError(f"cannot mount FUSE, which needs root and /dev/fuse: {error}") from None
    return connection, root, _initialise(connection)


def _call(what: str, number: int, *arguments: int | bytes | None) -> int:
    return linux.checked(linux.libc.syscall(number, *arguments), what)


def _initialise(connection: int) -> bool:
    request = os.read(connection, REQUEST_BYTES_MAX).ljust(REQUEST.size + _INIT.size, b"\0")
    unique = REQUEST.unpack_from(request)[2]
    _, _, read_ahead, offered, more = _INIT.unpack_from(request, REQUEST.size)
    flags = offered & (_ASYNC_READ | _BIG_WRITES | _ASYNC_DIRECT_IO | _PARALLEL_LOOKUPS | _MAX_PAGES)
    queue = (_BACKGROUND_REQUESTS_MAX, _BACKGROUND_REQUESTS_MAX)
    body = _INITIALISED.pack(_MAJOR, _MINOR, read_ahead, flags, *queue, TRANSFER_BYTES_MAX, 1, TRANSFER_BYTES_MAX >> 12)
    os.write(connection, REPLY.pack(REPLY.size + len(body), 0, unique) + body)
    return bool(more & _HAS_RESEND)
