"""Each port serves everything: sandbox traffic is picked out by its headers, and the rest is the control plane."""

import socket
import ssl
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import structlog
import trio

from agentenv.actors.services import Services
from agentenv.config import Config
from agentenv.errors import Conflict
from agentenv.http import tls, visits
from agentenv.http.connection import Connection
from agentenv.http.control.app import Control
from agentenv.http.dashboard import Dashboard
from agentenv.http.traffic import Traffic
from agentenv.supervisor import Mailbox

BACKLOG = 4096
PROBE_AFTER_SECONDS = 120
IDLE_SECONDS = 620  # Longer than any client keeps an idle connection, so that reuse cannot race with our closing it.

Front = Callable[[visits.App], visits.App]  # What a fleet puts before the app.

log = structlog.get_logger()


class Port(NamedTuple):
    socket: socket.socket
    tls: ssl.SSLContext | None = None


def bind(config: Config) -> list[Port]:
    """Done first, so that a port in use is found before minutes of set-up. Nothing connects until `serve`."""
    ports = [Port(_bind(config.api_addr, "API_ADDR"))]
    if config.tls.listen_addr:
        if int(config.tls.listen_addr.rpartition(":")[2]) == config.port:
            raise Conflict(f"tls.listen_addr and API_ADDR both name port {config.port}; give each its own")
        ports.append(Port(tls=tls.load(config), socket=_bind(config.tls.listen_addr, "tls.listen_addr")))
    return ports


def _bind(address: str, setting: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    # Connections inherit this. A client that vanishes under an idle stream would otherwise hold it for ever.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, PROBE_AFTER_SECONDS)
    try:
        listener.bind((host.strip("[]"), int(port)))
    except OSError as error:
        listener.close()
        raise Conflict(f"cannot listen on {address}: {error.strerror}; set {setting}") from None
    return listener


async def serve(services: Services, ports: list[Port], mailbox: Mailbox[None], front: Front = lambda app: app) -> None:
    """We accept connections ourselves, since under `hypercorn.trio.serve` an error in one of them ends them all."""
    control, traffic = Control(services), Traffic(services.node, services.node.config.domains)
    dashboard = Dashboard(services.node.accounts, control, traffic)
    connections: set[trio.SocketStream] = set()

    @visits.observed
    @front
    async def app(scope: Any, receive: Any, send: Any) -> None:
        chosen = traffic if traffic.claims(scope) else dashboard if dashboard.claims(scope) else control
        await chosen(scope, receive, send)

    async def converse(context: ssl.SSLContext | None, plain: trio.SocketStream) -> None:
        stream: Any = trio.SSLStream(plain, context, server_side=True, https_compatible=True) if context else plain
        connections.add(plain)
        try:
            await Connection(app, stream, IDLE_SECONDS).run()
        except* Exception as failures:
            log.warning("dropped a connection", cause=place_of(failures))
        finally:
            connections.remove(plain)

    async with trio.open_nursery() as nursery:
        for port in ports:
            port.socket.listen(BACKLOG)
            listener = trio.SocketListener(trio.socket.from_stdlib_socket(port.socket.dup()))
            await nursery.start(trio.serve_listeners, partial(converse, port.tls), [listener])
        mailbox.ready()
        try:
            await trio.sleep_forever()
        finally:
            for each in connections:  # hypercorn shields its writes, so a client that does not read would hold us.
                each.socket.close()


def place_of(error: BaseException) -> str:
    """Without its message, which may quote a request and its key."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
