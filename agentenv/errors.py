"""The error family. Each class says whose fault it is and suggests an HTTP status; the message names the cause."""


class AgentEnvError(Exception):
    """An expected failure. Raised bare, it is the host's fault."""

    status = 500
    code: str | None = None  # E2B's `error_code`, for the few failures that clients tell apart by it.


class Invalid(AgentEnvError):
    status = 400


class Unauthenticated(AgentEnvError):
    status = 401


class Forbidden(AgentEnvError):
    status = 403


class NotFound(AgentEnvError):
    status = 404


class Conflict(AgentEnvError):
    status = 409


class GuestUnresponsive(Conflict):
    code = "sandbox_snapshot_guest_agent_unresponsive"


class TooLarge(AgentEnvError):
    status = 413


class Busy(AgentEnvError):
    """A stated limit is reached. Trying again later may work."""

    status = 429


class OverQuota(Busy):
    pass


class Unavailable(AgentEnvError):
    """A part of the server is restarting or too slow. Trying again should work."""

    status = 503


class Silent(Unavailable):
    """A guest's agent or its VMM did not answer in time. Not a 409, which clients of a pause read as "done already"."""


class AgentSilent(Silent):
    """The guest's own fault, or a very busy host's."""


class NoSpace(AgentEnvError):
    status = 507


class Damaged(AgentEnvError):
    """Stored data is not what its format says."""
