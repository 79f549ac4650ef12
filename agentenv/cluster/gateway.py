"""The gateway's process. It keeps nothing that matters, so any number may run. `passage` carries each request."""

import resource
import ssl
from contextlib import suppress
from functools import partial

import h11
import structlog
import trio
from msgspec.structs import replace

from agentenv.actors.rounds import repeat
from agentenv.cluster.guesses import Guesses
from agentenv.cluster.links import BROKEN, READ_BYTES, Link
from agentenv.cluster.passage import Passage, Site, refuse
from agentenv.cluster.rpc import open_schedulers
from agentenv.cluster.trust import Trust
from agentenv.config import Config
from agentenv.errors import Invalid, Unavailable
from agentenv.http import listener
from agentenv.http.traffic.routing import Router
from agentenv.supervisor import Supervisor

CONNECTIONS_MAX = 50_000
DESCRIPTORS_PER_CONNECTION = 3  # The client's, its node's, and room for idle links and for saying no.
FIRST_REQUEST_SECONDS = 30
FOLLOW_SECONDS = 0.5
LINGER_SECONDS = 2  # Closing with input unread would reset the connection, and could take the answer with it.

log = structlog.get_logger()


async def run(config: Config) -> None:
    trust, config = Trust.load(config.cluster), replace(config, api_addr=config.gateway.http_listen_addr)
    async with open_schedulers(config.cluster.schedulers, trust) as schedulers, trio.open_nursery() as nursery:
        site = Site(trust, Router(config.domains), Guesses(schedulers), config.image.metadata_key)
        tree = Supervisor()
        tree.child("nodes", partial(repeat, site.guesses.follow, FOLLOW_SECONDS))
        nursery.start_soon(tree)
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        seats = trio.CapacityLimiter(min(CONNECTIONS_MAX, descriptors // DESCRIPTORS_PER_CONNECTION))
        for port in listener.bind(config):
            port.socket.listen(listener.BACKLOG)
            accepting = trio.SocketListener(trio.socket.from_stdlib_socket(port.socket))
            await nursery.start(trio.serve_listeners, partial(_serve, site, seats, port.tls), [accepting])
        log.info(
            "listening",
            address=config.api_addr,
            tls_address=config.tls.listen_addr or None,
            connections_max=seats.total_tokens,
        )


async def _serve(site: Site, seats: trio.CapacityLimiter, tls: ssl.SSLContext | None, plain: trio.SocketStream) -> None:
    client = Link(trio.SSLStream(plain, tls, server_side=True, https_compatible=True) if tls else plain, h11.SERVER)
    try:
        if seats.available_tokens:
            async with seats:
                await _converse(site, client, plain.socket.getpeername()[0], tls=bool(tls))
        elif head := await _next_request(client, LINGER_SECONDS):
            full = Unavailable(f"this gateway has its limit of {seats.total_tokens} connections; retry")
            await refuse(client, full, with_body=head.method != b"HEAD", closing=True)
        with trio.move_on_after(LINGER_SECONDS):
            plain.socket.shutdown(trio.socket.SHUT_WR)
            while await plain.receive_some(READ_BYTES):
                pass
    except* (*BROKEN, OSError):
        pass
    except* Exception as failures:  # Without its message, which may quote a request and its key.
        log.error("dropped a connection", cause=listener.place_of(failures))


async def _converse(site: Site, client: Link, address: str, *, tls: bool) -> None:
    head = await _next_request(client, FIRST_REQUEST_SECONDS)
    while head:
        await Passage(site, client, head, address, tls=tls).run()
        head = await _next_request(client, listener.IDLE_SECONDS) if client.start_next() else None


async def _next_request(client: Link, seconds: float) -> h11.Request | None:
    with trio.move_on_after(seconds), suppress(trio.BrokenResourceError):
        try:
            event = await client.next_event()
            if not isinstance(event, h11.Request):
                return None
            if event.http_version.startswith(b"1."):
                return event
        except h11.RemoteProtocolError:
            pass
        await refuse(client, Invalid("this is not an HTTP/1.1 request, or its headers are too large"))
    return None
