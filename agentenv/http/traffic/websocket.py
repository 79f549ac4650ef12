"""Relaying WebSocket messages between a client and a server in the guest."""

import base64
import os
from contextlib import suppress

import trio
from wsproto.connection import Connection, ConnectionState, ConnectionType
from wsproto.events import BytesMessage, CloseConnection, Event, Message, Ping, TextMessage
from wsproto.frame_protocol import CloseReason

from agentenv.errors import AgentEnvError
from agentenv.http.traffic.exchange import Exchange
from agentenv.http.traffic.failures import BadGateway
from agentenv.http.traffic.request import Headers
from agentenv.tasks import alongside

MESSAGE_BYTES_MAX = 16 * 1024 * 1024
WRITE_SECONDS_MAX = 300  # For the guest to take a message. Until then a hang-up goes unseen.
CLOSE_SILENCE_SECONDS = 2  # For the client to answer a close.

_PROTOCOL_HEADER = b"sec-websocket-protocol"
_BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError)


def upgrade_headers() -> Headers:
    return [
        (b"connection", b"Upgrade"),
        (b"upgrade", b"websocket"),
        (b"sec-websocket-version", b"13"),
        (b"sec-websocket-key", base64.b64encode(os.urandom(16))),
    ]


class Relay:
    def __init__(self, client: Exchange, guest: trio.abc.Stream, received: bytes) -> None:
        self._client = client
        self._guest = guest
        self._frames = Connection(ConnectionType.CLIENT, trailing_data=received)
        self._sending = trio.Lock()
        self._client_present = trio.CancelScope()
        self._client_spoke = True

    async def run(self, headers: Headers) -> None:
        """Accept the client with the guest's headers, and relay until either side closes."""
        subprotocol = dict(headers).get(_PROTOCOL_HEADER, b"").decode("latin-1") or None
        if subprotocol and subprotocol not in self._client.scope["subprotocols"]:
            raise BadGateway("the server in the sandbox chose a WebSocket subprotocol that was not offered")
        headers = [header for header in headers if header[0] not in (_PROTOCOL_HEADER, b"content-length")]
        await self._client.send({"type": "websocket.accept", "subprotocol": subprotocol, "headers": headers})
        async with alongside(self._relay_to_guest):
            with self._client_present:
                try:
                    close = await self._relay_to_client()
                except (*_BROKEN, AgentEnvError):
                    close = CloseConnection(CloseReason.INTERNAL_ERROR, "the connection to the sandbox ended")
                await self._client.send({"type": "websocket.close", "code": close.code, "reason": close.reason})
                await self._send(close)
                while self._client_spoke:  # Hypercorn never frees a connection that has messages left in its queue.
                    self._client_spoke = False
                    await trio.sleep(CLOSE_SILENCE_SECONDS)

    async def _relay_to_guest(self) -> None:
        while (event := await self._client.receive())["type"] != "websocket.disconnect":
            self._client_spoke = True
            if event.get("bytes") is not None:
                await self._send(BytesMessage(event["bytes"]))
            elif event.get("text") is not None:
                await self._send(TextMessage(event["text"]))
        await self._send(CloseConnection(CloseReason.NORMAL_CLOSURE))  # Hypercorn keeps the client's code to itself.
        self._client_present.cancel()

    async def _relay_to_client(self) -> CloseConnection:
        """Return how to close."""
        message = bytearray()
        while True:
            for event in self._frames.events():
                await trio.lowlevel.checkpoint()  # One read may hold very many tiny frames.
                if isinstance(event, CloseConnection):
                    return event
                if isinstance(event, Ping):
                    await self._send(event.response())
                elif isinstance(event, Message):
                    is_text = isinstance(event, TextMessage)
                    message += event.data.encode() if is_text else event.data
                    if len(message) > MESSAGE_BYTES_MAX:
                        return CloseConnection(CloseReason.MESSAGE_TOO_BIG, f"over {MESSAGE_BYTES_MAX} bytes")
                    if event.message_finished:
                        content = {"text": message.decode()} if is_text else {"bytes": message}
                        await self._client.send({"type": "websocket.send", **content})
                        message = bytearray()
            if not (data := await self._guest.receive_some()):
                raise trio.BrokenResourceError
            self._frames.receive_data(bytes(data))

    async def _send(self, event: Event) -> None:
        """A failure is left for the reading side to find, after what the guest has already sent."""
        closing = self._frames.state is ConnectionState.REMOTE_CLOSING and isinstance(event, CloseConnection)
        if self._frames.state is ConnectionState.OPEN or closing:
            data = self._frames.send(event)
            try:
                with suppress(*_BROKEN), trio.fail_after(WRITE_SECONDS_MAX):
                    async with self._sending:
                        await self._guest.send_all(data)
            except (trio.TooSlowError, AgentEnvError):  # To carry on would leave a hole in the stream.
                await trio.aclose_forcefully(self._guest)
