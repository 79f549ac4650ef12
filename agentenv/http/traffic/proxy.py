"""The port proxy. Each request gets its own connection in the guest, and whatever comes back is parsed afresh."""

from contextlib import suppress
from functools import partial

import h11
import trio

from agentenv.actors.accounts import Accounts
from agentenv.errors import Invalid
from agentenv.http.traffic import forwarding, websocket
from agentenv.http.traffic.exchange import Exchange
from agentenv.http.traffic.failures import BadGateway, DeadlineExceeded
from agentenv.http.traffic.port import dial
from agentenv.http.traffic.request import Headers
from agentenv.http.traffic.routing import Route
from agentenv.model import Sandbox
from agentenv.tasks import alongside, within
from agentenv.vmm.channel import Channel, ChannelClosed

HEAD_BYTES_MAX = 64 * 1024
INTERIM_RESPONSES_MAX = 16
WRITE_SECONDS_MAX = 300  # For the guest to take a piece of the request's body. Until then a hang-up goes unseen.
HANDSHAKE_SECONDS_MAX = 60

_EVENTS_PER_TURN = 64


async def proxy(exchange: Exchange, route: Route, sandbox: Sandbox, channel: Channel, accounts: Accounts) -> None:
    query = exchange.scope["query_string"]
    target = route.path + b"?" + query if query else route.path
    headers = forwarding.request_headers(exchange, sandbox, route.port, accounts)
    if exchange.method == "CONNECT":
        raise Invalid("the proxy does not tunnel: the method CONNECT is not supported")
    with dial(channel, route.port, tls=route.port in sandbox.settings.ingress.https_ports) as stream:
        forward = _forward_websocket if exchange.is_websocket else _forward_http
        await forward(exchange, Upstream(stream), target, headers)


class Upstream:
    """HTTP/1.1 to a server in the guest."""

    def __init__(self, stream: trio.abc.Stream) -> None:
        self.stream = stream
        self.http = h11.Connection(h11.CLIENT, max_incomplete_event_size=HEAD_BYTES_MAX)

    async def send_head(self, method: str, target: bytes, headers: Headers) -> None:
        try:
            head = self.http.send(h11.Request(method=method, target=target, headers=headers))
        except h11.LocalProtocolError:  # Its message would quote the header, which may be a secret.
            raise Invalid("the request's target or headers are not valid in HTTP/1.1") from None
        await self.stream.send_all(head)

    async def send(self, event: h11.Data | h11.EndOfMessage) -> None:
        await self.stream.send_all(self.http.send(event))

    async def receive_head(self) -> h11.Response | h11.InformationalResponse:
        """The final response, or one that switches protocols."""
        for _ in range(INTERIM_RESPONSES_MAX):
            while (head := self._next_event()) is h11.NEED_DATA:
                self.http.receive_data(bytes(await self.stream.receive_some(HEAD_BYTES_MAX)))
            if not isinstance(head, (h11.Response, h11.InformationalResponse)):
                break
            if head.status_code == 101 or 200 <= head.status_code < 600:
                return head
        raise BadGateway("the server in the sandbox gave no valid final response")

    async def relay_response(self, head: h11.Response | h11.InformationalResponse, exchange: Exchange) -> None:
        await exchange.start(head.status_code, forwarding.response_headers(head.headers))
        pieces: list[bytes] = []
        while True:
            event = self._next_event()
            if isinstance(event, h11.Data):
                pieces.append(event.data)
                if len(pieces) < _EVENTS_PER_TURN:
                    continue
            if pieces:
                await exchange.write(b"".join(pieces))
                pieces.clear()
            if event is h11.NEED_DATA:
                self.http.receive_data(bytes(await self.stream.receive_some()))
            elif not isinstance(event, h11.Data):
                return

    def _next_event(self) -> object:
        try:
            return self.http.next_event()
        except h11.RemoteProtocolError as error:
            raise BadGateway(f"the server in the sandbox did not answer in valid HTTP: {error}") from None


async def _forward_http(exchange: Exchange, upstream: Upstream, target: bytes, headers: Headers) -> None:
    first = b""
    is_chunked = b"transfer-encoding" in exchange.headers
    if not is_chunked and b"content-length" not in exchange.headers:
        first = await exchange.read()  # Over HTTP/2, nothing else says whether there is a body.
    if is_chunked or first:
        headers.append((b"transfer-encoding", b"chunked"))
    await upstream.send_head(exchange.method, target, [*headers, (b"connection", b"close")])
    async with alongside(partial(_send_body, exchange, upstream, first)):
        await upstream.relay_response(await upstream.receive_head(), exchange)


async def _send_body(exchange: Exchange, upstream: Upstream, first: bytes) -> None:
    """To give up on a server that still listens ends the request, since that server would wait for the rest."""
    too_slow = DeadlineExceeded(f"the server in the sandbox took none of the body for {WRITE_SECONDS_MAX} seconds")
    # A server may answer and close without reading it all, and then the response decides the outcome.
    with suppress(trio.BrokenResourceError, h11.LocalProtocolError, ChannelClosed):
        data = first or await exchange.read()
        while data:
            with within(WRITE_SECONDS_MAX, lambda: too_slow):
                await upstream.send(h11.Data(data))
            data = await exchange.read()
        await upstream.send(h11.EndOfMessage())
    await exchange.discard_body()


async def _forward_websocket(exchange: Exchange, upstream: Upstream, target: bytes, headers: Headers) -> None:
    too_slow = DeadlineExceeded(f"the WebSocket handshake took over {HANDSHAKE_SECONDS_MAX} seconds")
    with within(HANDSHAKE_SECONDS_MAX, lambda: too_slow):
        await upstream.send_head("GET", target, [*headers, *websocket.upgrade_headers()])
        await upstream.send(h11.EndOfMessage())
        head = await upstream.receive_head()
        if head.status_code != 101:
            await upstream.relay_response(head, exchange)
            return
    relay = websocket.Relay(exchange, upstream.stream, upstream.http.trailing_data[0])
    await relay.run(forwarding.response_headers(head.headers))
