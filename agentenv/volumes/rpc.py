"""XDR and ONC RPC (RFC 4506 and 5531), as far as an NFS server needs them. No I/O happens here."""

import struct
from typing import NamedTuple

from agentenv.volumes.syscalls import Caller

SUCCESS, NO_PROGRAM, NO_PROCEDURE, GARBAGE = 0, 1, 3, 4
LAST_FRAGMENT = 1 << 31
AUTH_UNIX = 1

_AUTH_BYTES_MAX = 400
_GROUPS_MAX = 16
_NOBODY = Caller(65534, 65534, ())


class Malformed(Exception):
    pass


class Reader:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def fixed(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size + -size % 4
        if self._at > len(self._data):
            raise Malformed
        return self._data[start : start + size]

    def u32(self) -> int:
        return int.from_bytes(self.fixed(4))

    def u64(self) -> int:
        return int.from_bytes(self.fixed(8))

    def opaque(self, size_max: int) -> bytes:
        if (size := self.u32()) > size_max:
            raise Malformed
        return self.fixed(size)


def u32(*numbers: int) -> bytes:
    return struct.pack(f">{len(numbers)}I", *numbers)


def u64(*numbers: int) -> bytes:
    return struct.pack(f">{len(numbers)}Q", *numbers)


def opaque(data: bytes) -> bytes:
    return u32(len(data)) + data + bytes(-len(data) % 4)


class Call(NamedTuple):
    xid: int
    program: tuple[int, int]  # Its number and version.
    procedure: int
    caller: Caller
    arguments: Reader


def parse_call(record: bytes) -> Call:
    reader = Reader(record)
    xid, kind, rpc_version, program, version, procedure, flavor = (reader.u32() for _ in range(7))
    if (kind, rpc_version) != (0, 2):
        raise Malformed
    credentials = Reader(reader.opaque(_AUTH_BYTES_MAX))
    reader.u32(), reader.opaque(_AUTH_BYTES_MAX)  # The verifier.
    return Call(xid, (program, version), procedure, _caller(credentials) if flavor == AUTH_UNIX else _NOBODY, reader)


def _caller(credentials: Reader) -> Caller:
    credentials.u32(), credentials.opaque(255)  # A stamp and a host's name.
    uid, gid, count = credentials.u32(), credentials.u32(), credentials.u32()
    if count > _GROUPS_MAX:
        raise Malformed
    return Caller(uid, gid, [credentials.u32() for _ in range(count)])


def reply(xid: int, status: int, results: bytes = b"") -> bytes:
    """With its record mark."""
    return u32(LAST_FRAGMENT | 24 + len(results), xid, 1, 0, 0, 0, status) + results
