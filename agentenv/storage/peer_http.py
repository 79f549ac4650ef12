"""The HTTP between fetchers: `GET /v1/blobs/DIGEST/SIZE` with a range of the blob's uncompressed content.

A request carries an HMAC of itself and of its time, so the secret never travels. With `Cache-Control: only-if-cached`
the peer does not read the repository for it.
"""

import hmac
import re
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

import h11
import httpx
import trio

from agentenv import errors

RANGE_BYTES_MAX = 4 << 20
HEAD_BYTES_MAX = 8192
CONNECTIONS_MAX = 4096  # Each way.
STRANGERS_MAX = 256  # Of those, how many may not yet have signed a request.
CONNECT_SECONDS_MAX = 1
FIRST_REQUEST_SECONDS_MAX = 5
IDLE_SECONDS_MAX = 30  # Clients keep a connection for half as long, and send for no longer.
CLOCKS_APART_SECONDS_MAX = 300

_ONLY_IF_CACHED = "only-if-cached"
_NOT_HERE = 504  # As RFC 9111 has it for `only-if-cached`; also when the peer cannot read the repository.


class Wanted(NamedTuple):
    digest: str
    blob_size: int
    offset: int
    size: int
    may_load: bool

    def authorization(self, secret: bytes, at: int) -> str:
        signed = " ".join(map(str, ("agentenv peer 1", at, *self)))
        return f"AgentEnv-Peer {at}:{hmac.digest(secret, signed.encode(), 'sha256').hex()}"


def new_client() -> httpx.AsyncClient:
    limits = httpx.Limits(max_connections=CONNECTIONS_MAX, keepalive_expiry=IDLE_SECONDS_MAX / 2)
    timeout = httpx.Timeout(None, connect=CONNECT_SECONDS_MAX)
    return httpx.AsyncClient(limits=limits, timeout=timeout, trust_env=False, verify=False)  # It speaks no TLS.


async def get(client: httpx.AsyncClient, peer: str, wanted: Wanted, secret: bytes, seconds: float) -> bytes | None:
    """None if the peer has not got it. Raises Unavailable if it is at fault. The caller checks the content."""
    headers = {
        "Range": f"bytes={wanted.offset}-{wanted.offset + wanted.size - 1}",
        "Authorization": wanted.authorization(secret, int(time.time())),
    } | ({} if wanted.may_load else {"Cache-Control": _ONLY_IF_CACHED})
    url = f"http://{peer}/v1/blobs/{wanted.digest}/{wanted.blob_size}"
    try:
        with trio.fail_after(seconds):
            async with client.stream("GET", url, headers=headers) as response:
                length = wanted.size if response.status_code == 206 else 0
                if response.status_code not in (206, _NOT_HERE):
                    advice = "; is its clock right, and its repository this one?" * (response.status_code == 401)
                    raise errors.Unavailable(f"it answers {response.status_code}{advice}")
                if response.headers.get("Content-Length") != str(length) or "Transfer-Encoding" in response.headers:
                    raise errors.Unavailable("its answer has the wrong length")
                return b"".join([piece async for piece in response.aiter_raw()]) or None
    except (httpx.HTTPError, httpx.InvalidURL, trio.TooSlowError) as error:
        raise errors.Unavailable(f"it does not answer ({type(error).__name__})") from None


def listen(address: str) -> trio.SocketListener:
    host, _, port = address.rpartition(":")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host.strip("[]"), int(port)), family=family, backlog=CONNECTIONS_MAX)
    except OSError as error:
        raise errors.Conflict(f"cannot listen on {address}: {error.strerror}; set p2p.listen_addr") from None
    return trio.SocketListener(trio.socket.from_stdlib_socket(listener))


async def serve(
    listener: trio.SocketListener,
    nursery: trio.Nursery,
    secret: Callable[[], bytes],
    lend: Callable[[Wanted], Awaitable[bytes | None]],
) -> None:
    """Until it is cancelled. Connections run in `nursery`."""
    connections: set[trio.SocketStream] = set()
    strangers: set[trio.SocketStream] = set()

    async def answer(stream: trio.SocketStream, request: h11.Request) -> tuple[int, dict[str, str], bytes]:
        headers = {name.decode(): value.decode("latin-1") for name, value in request.headers}
        if not (wanted := _parsed(request, headers)):
            return 400, {}, b""
        if not _is_signed(wanted, headers.get("authorization", ""), secret()):
            return 401, {"WWW-Authenticate": "AgentEnv-Peer"}, b""
        strangers.discard(stream)
        with suppress(errors.AgentEnvError):
            if (data := await lend(wanted)) and len(data) == wanted.size:
                return 206, {"Content-Range": f"bytes {wanted.offset}-{wanted.offset + wanted.size - 1}/*"}, data
        return _NOT_HERE, {}, b""

    async def converse(stream: trio.SocketStream) -> None:
        connection = h11.Connection(h11.SERVER, HEAD_BYTES_MAX)
        # Whatever goes wrong with one connection, the fetcher must go on serving its own node.
        with stream.socket, suppress(Exception):
            while True:
                with trio.fail_after(FIRST_REQUEST_SECONDS_MAX if stream in strangers else IDLE_SECONDS_MAX):
                    request, end = [await _next_event(connection, stream) for _ in range(2)]
                if not (isinstance(request, h11.Request) and isinstance(end, h11.EndOfMessage)):
                    break
                status, headers, body = await answer(stream, request)
                head = h11.Response(status_code=status, headers=[*headers.items(), ("Content-Length", str(len(body)))])
                with trio.fail_after(IDLE_SECONDS_MAX):
                    for event in (head, h11.Data(body), h11.EndOfMessage()):
                        await stream.send_all(connection.send(event) or b"")
                if stream in strangers:
                    break
                connection.start_next_cycle()
        connections.discard(stream)
        strangers.discard(stream)

    async with listener:
        while True:
            try:
                stream = await listener.accept()
            except OSError:  # Out of descriptors, for now.
                await trio.sleep(1)
                continue
            if len(connections) < CONNECTIONS_MAX and len(strangers) < STRANGERS_MAX:
                connections.add(stream)
                strangers.add(stream)
                nursery.start_soon(converse, stream)
            else:
                stream.socket.close()


async def _next_event(connection: h11.Connection, stream: trio.SocketStream) -> object:
    while (event := connection.next_event()) is h11.NEED_DATA:
        connection.receive_data(await stream.receive_some())
    return event


def _parsed(request: h11.Request, headers: dict[str, str]) -> Wanted | None:
    path = re.fullmatch(rb"/v1/blobs/(sha256:[a-f0-9]{64})/([0-9]{1,15})", request.target)
    span = re.fullmatch("bytes=([0-9]{1,15})-([0-9]{1,15})", headers.get("range", ""))
    if request.method != b"GET" or not path or not span:
        return None
    size, may_load = int(span[2]) + 1 - int(span[1]), headers.get("cache-control") != _ONLY_IF_CACHED
    return Wanted(path[1].decode(), int(path[2]), int(span[1]), size, may_load) if 0 < size <= RANGE_BYTES_MAX else None


def _is_signed(wanted: Wanted, authorization: str, secret: bytes) -> bool:
    if not (match := re.fullmatch("AgentEnv-Peer ([0-9]{1,12}):[a-f0-9]{64}", authorization)):
        return False
    is_fresh = abs(int(match[1]) - time.time()) <= CLOCKS_APART_SECONDS_MAX
    return is_fresh and hmac.compare_digest(authorization, wanted.authorization(secret, int(match[1])))
