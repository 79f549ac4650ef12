"""The kernel's FUSE interface: message layouts, and making a mount."""

import enum
import os
import struct
from pathlib import Path

from agentenv import errors
from agentenv.storage.detached_mount import mount_detached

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
_SYSCTLS = Path("/proc/sys/fs/fuse")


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
    """Returns the connection, the root directory, and whether the kernel can resend what a dead daemon had read."""
    try:
        connection = os.open("/dev/fuse", os.O_RDWR)
        access = {"user_id": os.geteuid(), "group_id": os.getegid(), "allow_other": None}
        root = mount_detached("fuse", {"source": "agentenv", "fd": connection, "rootmode": "40000", **access})
    except OSError as error:
        raise errors.AgentEnvError(f"cannot mount FUSE, which needs root and /dev/fuse: {error}") from None
    return connection, root, _initialise(connection)


def request_timeouts() -> list[str]:
    """The sysctls that are set to end the whole connection when one request waits long. Newer kernels have them."""
    return [f"fs.fuse.{path.name}" for path in sorted(_SYSCTLS.glob("*_request_timeout")) if int(path.read_text())]


def _initialise(connection: int) -> bool:
    request = os.read(connection, REQUEST_BYTES_MAX).ljust(REQUEST.size + _INIT.size, b"\0")
    unique = REQUEST.unpack_from(request)[2]
    _, _, read_ahead, offered, more = _INIT.unpack_from(request, REQUEST.size)
    flags = offered & (_ASYNC_READ | _BIG_WRITES | _ASYNC_DIRECT_IO | _PARALLEL_LOOKUPS | _MAX_PAGES)
    queue = (_BACKGROUND_REQUESTS_MAX, _BACKGROUND_REQUESTS_MAX)
    body = _INITIALISED.pack(_MAJOR, _MINOR, read_ahead, flags, *queue, TRANSFER_BYTES_MAX, 1, TRANSFER_BYTES_MAX >> 12)
    os.write(connection, REPLY.pack(REPLY.size + len(body), 0, unique) + body)
    return bool(more & _HAS_RESEND)
