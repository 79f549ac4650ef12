"""Read whom a connection is for from its first bytes: the SNI of TLS, or the Host of HTTP."""

from typing import NamedTuple

import h11

from agentenv.net.matching import parse_name

GREETING_BYTES_MAX = 65536
HELLO_RECORDS_MAX = 64

_TLS_HANDSHAKE = 22
_CLIENT_HELLO = 1
_SERVER_NAME = b"\0\0"


class Greeting(NamedTuple):
    name: str | None  # None: an address, no name, or some other protocol.
    tls: bool = False


def read_greeting(data: bytes) -> Greeting | None:
    """Return None until there are enough bytes to tell."""
    if len(data) > GREETING_BYTES_MAX:
        return Greeting(None)
    try:
        return _read_tls(data) if data[0] == _TLS_HANDSHAKE else _read_http(data)
    except (ValueError, h11.RemoteProtocolError):
        return Greeting(None)


def host_of(request: h11.Request) -> str | None:
    host, _, port = dict(request.headers).get(b"host", b"").partition(b":")  # h11 refuses a second Host.
    return parse_name(host.decode("latin-1")) if not port or port.isdigit() else None


def _read_http(data: bytes) -> Greeting | None:
    connection = h11.Connection(h11.SERVER, GREETING_BYTES_MAX)
    connection.receive_data(data)
    request = connection.next_event()
    return Greeting(host_of(request)) if isinstance(request, h11.Request) else None


def _read_tls(data: bytes) -> Greeting | None:
    """`ssl` could do this, but it prints a traceback for each SNI that is not ASCII, so a guest could flood the log."""
    message = b""
    for _ in range(HELLO_RECORDS_MAX):
        if len(data) < 5 + int.from_bytes(data[3:5]):
            return None
        if data[0] != _TLS_HANDSHAKE:
            break
        fragment, data = _take(data[3:], 2)
        message += fragment
        if len(message) >= 4 + int.from_bytes(message[1:4]):
            if message[0] != _CLIENT_HELLO:
                break
            return Greeting(_server_name(_take(message[1:], 3)[0]), tls=True)
    raise ValueError("not a ClientHello")


def _server_name(hello: bytes) -> str | None:
    rest = hello[2 + 32 :]  # After the version and the random bytes.
    for length_bytes in (1, 2, 1):  # The session, the ciphers and the compression methods.
        _, rest = _take(rest, length_bytes)
    extensions, _ = _take(rest, 2)
    names = []
    while extensions:
        kind = extensions[:2]
        body, extensions = _take(extensions[2:], 2)
        entries = _take(body, 2)[0] if kind == _SERVER_NAME else b""
        while entries:
            name, entries = _take(entries[1:], 2)
            names.append(name)
    return parse_name(names[0].decode("latin-1")) if len(names) == 1 else None


def _take(data: bytes, length_bytes: int) -> tuple[bytes, bytes]:
    """Split off a length-prefixed field."""
    end = length_bytes + int.from_bytes(data[:length_bytes])
    if len(data) < end:
        raise ValueError("a field runs past the end")
    return data[length_bytes:end], data[end:]
