"""The one place that decides which of the host's errors mean that its disk is full."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from agentenv.errors import NoSpace


def is_cause_of(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def refusal(what: str = "") -> NoSpace:
    return NoSpace("the server's disk is full" + (f": it has no room for {what}" if what else ""))


@contextmanager
def reporting(what: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_cause_of(error):
            raise refusal(what) from error
        raise
