"""What can go wrong. A message names the cause and, where there is one, the remedy."""

INTERRUPTED = 130  # As a shell reports SIGINT.


class Failure(Exception):
    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Unreachable(Failure):
    """The server did not answer, or stopped in the middle."""


class NotSent(Unreachable):
    """The request has not left, so it is safe to repeat."""


class Refused(Failure):
    """The server answered with an error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"HTTP {status}: {message}")
        self.status, self.said = status, message
