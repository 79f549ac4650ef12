"""What a gateway and a node tell each other in HTTP headers. Both headers bear the fleet's token.

A gateway only guesses where a request belongs. A node that it does not belong to answers 421 and names a better one.
"""

import msgspec

from agentenv.cluster.protocol import Place
from agentenv.cluster.trust import Trust
from agentenv.errors import Unauthenticated

HOP_HEADER = b"x-agentenv-hop"
TURN_HEADER = b"x-agentenv-turn"
MISDIRECTED = 421
QUOTA_WORDS = b"maximum number of concurrent"  # In a 429 that any other node would give too.


class Hop(msgspec.Struct, frozen=True, omit_defaults=True):
    """With a request."""

    client: str = ""
    tls: bool = False
    pinned: bool = False  # It is for this very node.
    probe: bool = False  # Only say whether it belongs here. A body that is streamed cannot be sent twice.
    take_over: bool = False  # The node that paused this sandbox cannot resume it.
    from_image: bool = False


class Turn(msgspec.Struct, frozen=True, omit_defaults=True):
    """With a 421."""

    to: Place | None = None  # Otherwise to any other.
    take_over: bool = False
    why: str = ""


def marked(trust: Trust, message: Hop | Turn) -> bytes:
    return b"%s %s" % (trust.token.encode(), msgspec.json.encode(message))


def unmarked(trust: Trust, header: bytes) -> bytes:
    token, _, message = header.partition(b" ")
    if not trust.is_token(token):
        raise Unauthenticated(f"the header {HOP_HEADER.decode()} is not from this fleet; check the cluster secret")
    return message
