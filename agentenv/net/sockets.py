"""The server's sockets inside a slot, and the limits on what a guest can make it do with them."""

import socket
import struct
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

import structlog
import trio

from agentenv.errors import Unavailable
from agentenv.net.firewall import PROXY_MARK
from agentenv.net.slot import GATEWAY_ADDRESS, inside

ACCEPT_BACKLOG = 512
ACCEPT_RETRY_SECONDS = 0.1

log = structlog.get_logger()


class Quota:
    """Counts work in progress, against a limit of its own and that of a wider quota."""

    def __init__(self, limit: int, within: "Quota | None" = None) -> None:
        self._left = limit
        self._within = within

    def take(self) -> bool:
        if self._left == 0 or (self._within and not self._within.take()):
            return False
        self._left -= 1
        return True

    def give_back(self) -> None:
        self._left += 1
        if self._within:
            self._within.give_back()


def open_gateway_socket(net_fd: int, kind: socket.SocketKind, port: int) -> trio.socket.SocketType:
    with inside(net_fd):
        sock = socket.socket(socket.AF_INET, kind)
    with sock:
        if kind == socket.SOCK_STREAM:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            sock.bind((GATEWAY_ADDRESS, port))
        except OSError as error:  # The address goes with the tap, and that with a VMM that has died.
            raise Unavailable(f"cannot serve the sandbox's network: {error.strerror}") from error
        if kind == socket.SOCK_STREAM:
            sock.listen(ACCEPT_BACKLOG)
        return trio.socket.socket(socket.AF_INET, kind, fileno=sock.detach())


async def connect(address: str, port: int, kind: socket.SocketKind, net_fd: int | None) -> trio.socket.SocketType:
    """Connect from a slot, where the host's firewall treats us as it does the guest; or, given None, from the host."""
    if net_fd is None:
        sock = trio.socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)
    else:
        with inside(net_fd):
            sock = trio.socket.socket(socket.AF_INET, kind)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, PROXY_MARK)
    try:
        await sock.connect((address, port))
    except BaseException:
        sock.close()
        raise
    return sock


async def receive_exactly(stream: trio.SocketStream, size: int) -> bytes:
    """Raises EOFError if the stream ends first."""
    data = bytearray()
    while len(data) < size:
        if not (more := await stream.receive_some(size - len(data))):
            raise EOFError
        data += more
    return bytes(data)


def reset_on_close(sock: trio.socket.SocketType, reset: bool = True) -> None:
    """A reset keeps the peer from taking a cut stream for a complete one."""
    with suppress(OSError):  # Already closed.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))


async def serve_connections(
    listener: trio.socket.SocketType, quota: Quota, handle: Callable[[trio.SocketStream], Awaitable[None]]
) -> None:
    """Serve each connection that fits the quota. One whose handler fails or is cancelled is reset."""

    async def serve(sock: trio.socket.SocketType) -> None:
        with sock, contained(quota):
            await handle(trio.SocketStream(sock))
            reset_on_close(sock, False)

    async with trio.open_nursery() as nursery:
        while True:
            try:
                sock, _ = await listener.accept()
            except OSError:  # Out of descriptors, or the guest gave up.
                await trio.sleep(ACCEPT_RETRY_SECONDS)
                continue
            reset_on_close(sock)
            if quota.take():
                nursery.start_soon(serve, sock)
            else:
                sock.close()


@contextmanager
def contained(taken: Quota) -> Iterator[None]:
    """Wrap one piece of a guest's work, so that however it fails it ends nothing else."""
    try:
        yield
    except* (OSError, trio.BrokenResourceError, trio.TooSlowError):
        pass
    except* Exception as bugs:
        # The message and the locals stay out of the log: they may hold a secret.
        bug: BaseException = bugs
        while isinstance(bug, BaseExceptionGroup):
            bug = bug.exceptions[0]
        log.error("egress failed", error=type(bug).__name__, at="".join(traceback.format_tb(bug.__traceback__)))
    finally:
        taken.give_back()
