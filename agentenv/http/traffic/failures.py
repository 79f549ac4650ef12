"""How an error reads to a client: as an HTTP status, or as one of Connect's codes."""

from agentenv.errors import AgentEnvError
from agentenv.vmm.channel import ChannelClosed, GuestError

ERROR_CHARACTERS_MAX = 8192  # The guest writes some messages.


class BadGateway(AgentEnvError):
    status = 502


class SandboxGone(BadGateway):
    def __init__(self) -> None:
        super().__init__("The sandbox was not found")  # Clients match on "was not found".


class PortClosed(BadGateway):
    def __init__(self, port: int) -> None:
        super().__init__(f"The sandbox is running but port is not open: {port}")  # And on "port is not open".


class WrongMethod(AgentEnvError):
    status = 405


class Stalled(AgentEnvError):
    status = 408


class WrongMediaType(AgentEnvError):
    status = 415


class Unimplemented(AgentEnvError):
    status = 501


class DeadlineExceeded(AgentEnvError):
    status = 504


_STATUS_OF_CODE = {
    "invalid_argument": 400,
    "unauthenticated": 401,
    "permission_denied": 403,
    "not_found": 404,
    "already_exists": 409,
    "resource_exhausted": 429,
    "internal": 500,
    "unimplemented": 501,
    "unavailable": 503,
    "deadline_exceeded": 504,
}
_CODE_OF_STATUS = {status: code for code, status in _STATUS_OF_CODE.items()} | {
    408: "deadline_exceeded",
    413: "invalid_argument",  # Clients read `resource_exhausted` as a rate limit, and waiting would not help.
    502: "unavailable",
}


def http_status(error: AgentEnvError) -> int:
    if isinstance(error, GuestError):
        return 507 if error.reason == "no_space" else _STATUS_OF_CODE[error.reason]
    return 502 if isinstance(error, ChannelClosed) else error.status


def connect_code(error: AgentEnvError) -> str:
    return _CODE_OF_STATUS.get(http_status(error), "internal")


def connect_status(error: AgentEnvError) -> int:
    return _STATUS_OF_CODE[connect_code(error)]


def message(error: AgentEnvError) -> str:
    text = str(error)[:ERROR_CHARACTERS_MAX]
    return f"the connection to the sandbox ended: {text}" if isinstance(error, ChannelClosed) else text
