"""How an exception becomes an answer."""

import errno
import os
from collections.abc import Callable
from contextlib import suppress

from agentenv.guest import wire

Reply = Callable[[wire.Answer], None]  # Answers one request, now or later.

DONE = wire.Done()
CLOSED = wire.Failed("unavailable", "the handle was closed")

_CODES: dict[int | None, wire.FailureCode] = {
    errno.ENOENT: "not_found",
    errno.ESRCH: "not_found",
    errno.EEXIST: "already_exists",
    errno.ENOTEMPTY: "already_exists",
    errno.EACCES: "permission_denied",
    errno.EPERM: "permission_denied",
    errno.EROFS: "permission_denied",
    errno.ENOSPC: "no_space",
    errno.EDQUOT: "no_space",
    errno.EAGAIN: "resource_exhausted",
    errno.EMFILE: "resource_exhausted",
    errno.ENFILE: "resource_exhausted",
    errno.ENOMEM: "resource_exhausted",
    errno.E2BIG: "invalid_argument",
    errno.EINVAL: "invalid_argument",
    errno.EISDIR: "invalid_argument",
    errno.ELOOP: "invalid_argument",
    errno.ENAMETOOLONG: "invalid_argument",
    errno.ENOEXEC: "invalid_argument",
    errno.ENOTDIR: "invalid_argument",
    errno.ENXIO: "invalid_argument",
    errno.ERANGE: "invalid_argument",
    errno.ECONNRESET: "unavailable",
    errno.EPIPE: "unavailable",
    errno.ETIMEDOUT: "unavailable",
}
_MESSAGE_CHARACTERS_MAX = 8192


class Refused(Exception):
    def __init__(self, code: wire.FailureCode, message: str) -> None:
        super().__init__(message)
        self.code = code


def failure(error: Exception) -> wire.Failed:
    code: wire.FailureCode
    if isinstance(error, Refused):
        code, message = error.code, str(error)
    elif isinstance(error, OSError):
        code, message = _CODES.get(error.errno, "internal"), error.strerror or str(error)
        if isinstance(error.filename, str):
            message = f"{error.filename}: {message}"
    elif isinstance(error, (ValueError, OverflowError)):  # A zero byte in a name, or a number out of range.
        code, message = "invalid_argument", str(error)
    elif isinstance(error, MemoryError):
        code, message = "resource_exhausted", "the sandbox is out of memory"
    else:
        code, message = "internal", report(error)
    return wire.Failed(code, printable(message[:_MESSAGE_CHARACTERS_MAX]))


def report(error: Exception) -> str:
    """Describe an unexpected error, on the console too. `traceback` would look for sources in the user's root."""
    description, trace = repr(error), error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    if trace:
        description += f" in {trace.tb_frame.f_code.co_qualname}, line {trace.tb_lineno}"
    with suppress(OSError):
        os.write(2, os.fsencode(f"agent: {description}\n"))
    return description


def printable(name: str) -> str:
    """File names are any bytes, but the channel's strings are UTF-8."""
    return name if name.isascii() else os.fsencode(name).decode(errors="replace")
