"""The little HTTP that the host's proxy speaks: one request for each connection, which it has already checked."""

import asyncio
import json
from http import HTTPStatus
from typing import Any, NamedTuple

HEAD_BYTES_MAX = 128 << 10
BODY_BYTES_MAX = 16 << 20


class Refused(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Request(NamedTuple):
    method: str
    path: str
    body: bytes


async def read_request(reader: asyncio.StreamReader) -> Request:
    try:
        first, *lines = (await reader.readuntil(b"\r\n\r\n"))[:-4].split(b"\r\n")
        method, target, _ = first.decode().split(" ")
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(b":") for line in lines)}
        if b"transfer-encoding" in headers:
            body = await _read_chunks(reader)
        else:
            body = await reader.readexactly(_checked(int(headers.get(b"content-length", 0))))
    except (ValueError, asyncio.LimitOverrunError):
        raise Refused(400, "the request is not valid HTTP/1.1, or its headers are too long") from None
    return Request(method, target.partition("?")[0], body)


async def _read_chunks(reader: asyncio.StreamReader) -> bytes:
    body = bytearray()
    while size := int(await reader.readline(), 16):
        _checked(len(body) + size)
        body += (await reader.readexactly(size + 2))[:-2]
    await reader.readline()
    return bytes(body)


def _checked(body_bytes: int) -> int:
    if body_bytes > BODY_BYTES_MAX:
        raise Refused(413, f"the request is over {BODY_BYTES_MAX >> 20} MiB; upload data as a file instead")
    return body_bytes


def json_object(content: bytes) -> dict[str, Any]:
    try:
        value = json.loads(content or b"{}")
    except (ValueError, RecursionError) as error:
        raise Refused(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise Refused(400, "the body must be a JSON object")
    return value


def response(status: int, content: object) -> bytes:
    body = json.dumps(content).encode()
    return _head(status, "application/json", f"content-length: {len(body)}") + body


def stream_head() -> bytes:
    """In chunks, so that a client can tell a run that ended from a server that died."""
    return _head(200, "application/x-ndjson", "transfer-encoding: chunked")


def chunk(data: bytes) -> bytes:
    """An empty one ends the stream."""
    return b"%x\r\n%b\r\n" % (len(data), data)


def _head(status: int, kind: str, framing: str) -> bytes:
    first = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}"
    return f"{first}\r\ncontent-type: {kind}\r\n{framing}\r\nconnection: close\r\n\r\n".encode()
