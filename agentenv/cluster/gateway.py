"""The gateway's process. It keeps nothing that matters, so any number may run. `passage` carries each request."""

import ssl
from contextlib import suppress
from functools import partial

import h11
import structlog
import trio
from msgspec.structs import replace

from agentenv.actors.repository.sharing import repeat
from agentenv.cluster.guesses import Guesses
from agentenv.cluster.links import BROKEN, READ_BYTES, Link
from agentenv.cluster.passage import Passage, Site, refuse
from agentenv.cluster.rpc import open_schedulers
from agentenv.cluster.trust import Trust
from agentenv.config import Config
from agentenv.errors import Invalid
from agentenv.http import listener
from agentenv.http.traffic.routing import Router
from agentenv.supervisor import Supervisor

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
        for port in listener.bind(config):
            port.socket.listen(listener.BACKLOG)
            accepting = trio.SocketListener(trio.socket.from_stdlib_socket(port.socket))
            await nursery.start(trio.serve_listeners, partial(_converse, site, port.tls), [accepting])
        log.info("listening", address=config.api_addr, tls_address=config.tls.listen_addr or None)


async def _converse(site: Site, tls: ssl.SSLContext | None, plain: trio.SocketStream) -> None:
    client = Link(trio.SSLStream(plain, tls, server_side=True, https_compatible=True) if tls else plain, h11.SERVER)
    try:
        address = plain.socket.getpeername()[0]
        while (head := await _next_request(client)) is not None:
            await Passage(site, client, head, address, tls=bool(tls)).run()
            if not client.start_next():
                break
        with trio.move_on_after(LINGER_SECONDS):
            plain.socket.shutdown(trio.socket.SHUT_WR)
            while await plain.receive_some(READ_BYTES):
                pass
    except* (*BROKEN, OSError):
        pass
    except* Exception as failures:  # Without its message, which may quote a request and its key.
        log.error("dropped a connection", cause=listener.place_of(failures))


async def _next_request(client: Link) -> h11.Request | None:
    with trio.move_on_after(listener.IDLE_SECONDS), suppress(trio.BrokenResourceError):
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
