"""The storage daemon's transports, for tests that each must pass, and what ublk devices leave on the host."""

import os

import pytest

from agentenv.storage import ublk_probe
from agentenv.storage.ublk_host import Host

_obstacle = None if "IN_LAB" in os.environ else ublk_probe.obstacle()  # In there, its absence is a failure.
needs_ublk = pytest.mark.skipif(bool(_obstacle), reason=f"`make test-lab` runs this, since here {_obstacle}")
TRANSPORTS = ["fuse"] if _obstacle else ["fuse", "ublk"]


def ublk_traces(home):
    """The ids of the home's devices, and its directory of nodes if that exists."""
    host = Host(home)
    return [*host.owned(), *filter(os.path.exists, [host.directory])]
