"""Each port serves everything: sandbox traffic is picked out by its headers, and the rest is the control plane."""

import os
import socket
import ssl
import sys
from typing import Any, NamedTuple

import hypercorn
import hypercorn.trio
import trio

from agentenv.actors.services import Services
from agentenv.config import Config
from agentenv.errors import Conflict
from agentenv.http import tls
from agentenv.http.control.app import Control
from agentenv.http.traffic import Traffic
from agentenv.supervisor import Mailbox

BACKLOG = 4096
IDLE_SECONDS = 620  # Longer than any client keeps an idle connection, so that reuse cannot race with our closing it.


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
    try:
        listener.bind((host.strip("[]"), int(port)))
    except OSError as error:
        listener.close()
        raise Conflict(f"cannot listen on {address}: {error.strerror}; set {setting}") from None
    return listener


async def serve(services: Services, ports: list[Port], mailbox: Mailbox[None]) -> None:
    control, traffic = Control(services), Traffic(services.node, services.node.config.domains)

    async def app(scope: Any, receive: Any, send: Any) -> None:
        await (traffic if scope["type"] != "lifespan" and traffic.claims(scope) else control)(scope, receive, send)

    async with trio.open_nursery() as nursery:
        for port in ports:
            await nursery.start(hypercorn.trio.serve, app, _Settings(port))
        mailbox.ready()


class _Settings(hypercorn.Config):
    backlog = BACKLOG
    keep_alive_timeout = IDLE_SECONDS
    keep_alive_max_requests = sys.maxsize
    include_server_header = False
    graceful_timeout = 0  # Streams never end by themselves, and their commands outlive us.
    loglevel = "WARNING"

    def __init__(self, port: Port) -> None:
        self.bind = [f"fd://{os.dup(port.socket.fileno())}"]
        self._tls = port.tls

    @property
    def ssl_enabled(self) -> bool:
        return self._tls is not None

    def create_ssl_context(self) -> ssl.SSLContext | None:
        return self._tls
