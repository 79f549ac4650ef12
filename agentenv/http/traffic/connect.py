"""Connect RPC's frames and JSON messages. No I/O happens here."""

import struct
from typing import TypeVar

import msgspec

from agentenv.errors import Invalid, TooLarge
from agentenv.http.traffic.failures import Unimplemented

MESSAGE_BYTES_MAX = 16 * 1024 * 1024

_HEADER = struct.Struct(">BI")
_MESSAGE, _COMPRESSED, _END = 0, 1, 2

M = TypeVar("M")


class Message(msgspec.Struct, frozen=True, rename="camel"):
    """In protobuf's JSON any field may be left out, so each has a default."""


def decode(data: bytes | bytearray, kind: type[M]) -> M:
    try:
        return msgspec.json.decode(data, type=kind, strict=False)  # Protobuf may quote its numbers.
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Invalid(f"the request's message is malformed: {error}") from None


def check_size(size: int) -> None:
    if size > MESSAGE_BYTES_MAX:
        raise TooLarge(f"the request's message is over the limit of {MESSAGE_BYTES_MAX} bytes")


def frame(message: object, flag: int = _MESSAGE) -> bytes:
    body = msgspec.json.encode(message)
    return _HEADER.pack(flag, len(body)) + body


def end_frame(error: object = None) -> bytes:
    return frame({"error": error} if error else {}, _END)


def take_frame(buffer: bytearray) -> bytearray | None:
    """Remove one frame and return its message, or return None and change nothing if it is incomplete."""
    if len(buffer) < _HEADER.size:
        return None
    flag, size = _HEADER.unpack_from(buffer)
    if flag == _COMPRESSED:
        raise Unimplemented("compressed messages are not supported")
    if flag != _MESSAGE:
        raise Invalid(f"a request's frame cannot have the flag {flag}")
    check_size(size)  # The client picks this number: refuse before waiting for the body.
    end = _HEADER.size + size
    if len(buffer) < end:
        return None
    message = buffer[_HEADER.size : end]
    del buffer[:end]
    return message
