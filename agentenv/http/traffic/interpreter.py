"""What the port proxy does first for the code interpreter: it guards the port, and starts a server that is missing."""

import re

from agentenv.guest import wire
from agentenv.http.traffic import access
from agentenv.http.traffic.failures import DeadlineExceeded
from agentenv.http.traffic.guest import Guest
from agentenv.http.traffic.request import Request
from agentenv.http.traffic.routing import Route
from agentenv.interpreter import PORT
from agentenv.model import Sandbox
from agentenv.tasks import within
from agentenv.vmm import interpreter_image
from agentenv.vmm.channel import GuestError

START_SECONDS_MAX = 60

# The stock clients send no token to these. None of them runs code or shows its results.
_CONTEXT_PATHS = re.compile(rb"/contexts(/[\w-]+(/restart)?)?")


def is_target(route: Route, sandbox: Sandbox) -> bool:
    return route.port == PORT and interpreter_image.LABEL in sandbox.context.labels


async def admit(request: Request, route: Route, sandbox: Sandbox, guest: Guest) -> None:
    """Opens `guest`."""
    if not _CONTEXT_PATHS.fullmatch(route.path):
        access.check_envd_token(request, sandbox)
    await guest.open()
    try:
        with guest.channel.handle() as handle:
            await guest.channel.call(wire.Dial(handle, PORT), wire.Done)
    except GuestError:  # The guest has booted from its disk alone, or the server was killed.
        too_slow = DeadlineExceeded(f"the code interpreter took over {START_SECONDS_MAX} seconds to start")
        with within(START_SECONDS_MAX, lambda: too_slow):
            await interpreter_image.start(guest.channel)
