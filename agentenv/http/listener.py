"""One port for everything: sandbox traffic is picked out by its headers, and the rest is the control plane."""

import os
import socket
import sys
from typing import Any

import hypercorn
import hypercorn.trio
import trio

from agentenv.actors.services import Services
from agentenv.errors import Conflict
from agentenv.http.control.app import Control
from agentenv.http.traffic import Traffic
from agentenv.supervisor import Mailbox

BACKLOG = 4096
IDLE_SECONDS = 620  # Longer than any client keeps an idle connection, so that reuse cannot race with our closing it.


def bind(address: str) -> socket.socket:
    """Done first, so that a port in use is found before minutes of set-up. Nothing connects until `serve`."""
    host, _, port = address.rpartition(":")
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host.strip("[]"), int(port)))
    except OSError as error:
        listener.close()
        raise Conflict(f"cannot listen on {address}: {error.strerror}; set API_ADDR") from None
    return listener


async def serve(services: Services, listener: socket.socket, mailbox: Mailbox[None]) -> None:
    control, traffic = Control(services), Traffic(services.node, services.node.config.domains)

    async def app(scope: Any, receive: Any, send: Any) -> None:
        await (traffic if scope["type"] != "lifespan" and traffic.claims(scope) else control)(scope, receive, send)

    config = hypercorn.Config()
    config.bind = [f"fd://{os.dup(listener.fileno())}"]
    config.backlog = BACKLOG
    config.keep_alive_timeout = IDLE_SECONDS
    config.keep_alive_max_requests = sys.maxsize
    config.include_server_header = False
    config.graceful_timeout = 0  # Streams never end by themselves, and their commands outlive us.
    config.loglevel = "WARNING"
    async with trio.open_nursery() as nursery:
        await nursery.start(hypercorn.trio.serve, app, config)
        mailbox.ready()
