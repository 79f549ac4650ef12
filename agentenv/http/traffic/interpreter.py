"""What the port proxy does for the code interpreter: guard the port, start a missing server, and report each run."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from agentenv.guest import wire
from agentenv.http.traffic import access
from agentenv.http.traffic.exchange import Exchange
from agentenv.http.traffic.failures import DeadlineExceeded
from agentenv.http.traffic.guest import Guest
from agentenv.http.traffic.routing import Route
from agentenv.interpreter import PORT
from agentenv.model import Sandbox
from agentenv.tasks import within
from agentenv.vmm import interpreter_image
from agentenv.vmm.channel import GuestError

START_SECONDS_MAX = 60
REQUEST_BYTES_MAX = 1 << 20  # The code of a larger run is not listed in its step.

# The stock clients send no token to these. None of them runs code or shows its results.
_CONTEXT_PATHS = re.compile(rb"/contexts(/[\w-]+(/restart)?)?")
_ERROR_LINE = b'\n{"type": "error"'


def is_target(route: Route, sandbox: Sandbox) -> bool:
    return route.port == PORT and interpreter_image.LABEL in sandbox.context.labels


async def admit(exchange: Exchange, route: Route, sandbox: Sandbox, guest: Guest) -> None:
    """Opens `guest`."""
    if not _CONTEXT_PATHS.fullmatch(route.path):
        access.check_envd_token(exchange, sandbox)
    await guest.open()
    if route.path == b"/execute" and guest.takes_checkpoints():
        _Run(exchange, guest)
    try:
        with guest.channel.handle() as handle:
            await guest.channel.call(wire.Dial(handle, PORT), wire.Done)
    except GuestError:  # The guest has booted from its disk alone, or the server was killed.
        too_slow = DeadlineExceeded(f"the code interpreter took over {START_SECONDS_MAX} seconds to start")
        with within(START_SECONDS_MAX, lambda: too_slow):
            await interpreter_image.start(guest.channel)


class _Code(msgspec.Struct):
    code: str


class _Run:
    """Listens in on an exchange, and reports it as a command just before its response ends."""

    def __init__(self, exchange: Exchange, guest: Guest) -> None:
        self._guest, self._receive, self._send = guest, exchange.receive, exchange.send
        self._request = bytearray()
        self._tail = b"\n"
        self._is_accepted = self._has_failed = False
        exchange.receive, exchange.send = self._on_receive, self._on_send

    async def _on_receive(self) -> Mapping[str, Any]:
        event = await self._receive()
        self._request += event.get("body", b"")[: REQUEST_BYTES_MAX - len(self._request)]
        return event

    async def _on_send(self, event: Mapping[str, Any]) -> None:
        if "status" in event:
            self._is_accepted = event["status"] == 200
        elif event.get("more_body"):
            seen = self._tail + event["body"]
            self._has_failed |= _ERROR_LINE in seen
            self._tail = seen[-len(_ERROR_LINE) :]
        elif self._is_accepted:
            text = "(too much code to list)"
            with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                text = msgspec.json.decode(self._request, type=_Code).code
            self._guest.note_command(0, text, int(self._has_failed))
        await self._send(event)
