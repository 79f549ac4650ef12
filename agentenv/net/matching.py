"""Sets of addresses and of names: what rules are made of."""

import re
import socket
from bisect import bisect_right
from collections.abc import Iterable, Iterator

Span = tuple[int, int]  # IPv4 addresses from the first up to, but not including, the second.

NAME_CHARACTERS_MAX = 253
_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*(?!\d+$)[a-z0-9_-]{1,63}", re.ASCII)  # A numeric end is a bad address.
_PREFIX_LENGTH = re.compile(r"[0-9]{1,3}")


def address_number(address: str) -> int:
    return int.from_bytes(socket.inet_pton(socket.AF_INET, address))


def address_text(number: int) -> str:
    return socket.inet_ntoa(number.to_bytes(4))


def parse_span(text: str) -> Span | None:
    """Read an address or CIDR, or return None. IPv6 gives an empty span, since no IPv6 leaves a sandbox."""
    address, slash, length = text.partition("/")
    family, bits = (socket.AF_INET6, 128) if ":" in address else (socket.AF_INET, 32)
    try:
        number = int.from_bytes(socket.inet_pton(family, address))
    except (OSError, ValueError):
        return None
    if slash and not (_PREFIX_LENGTH.fullmatch(length) and int(length) <= bits):
        return None
    if family == socket.AF_INET6:
        return 0, 0
    size = 1 << (bits - int(length)) if slash else 1
    first = number - number % size
    return first, first + size


def parse_name(text: str) -> str | None:
    """Return a host name in lower case without its final dot, or None if it is not one."""
    name = text.lower().removesuffix(".")
    return name if text.isascii() and len(name) <= NAME_CHARACTERS_MAX and _NAME.fullmatch(name) else None


def parse_pattern(text: str) -> str | None:
    """Like `parse_name`, but also takes a leading `*.`."""
    wildcard = "*." if text.startswith("*.") else ""
    name = parse_name(text.removeprefix(wildcard))
    return name and wildcard + name


def patterns_matching(name: str) -> Iterator[str]:
    """Every pattern that matches a name, the most specific first."""
    yield name
    while name := name.partition(".")[2]:
        yield f"*.{name}"


class Addresses:
    """An immutable set of IPv4 addresses."""

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self._edges: list[int] = []  # Ascending; each pair is a span, and no two spans touch.
        for first, end in sorted(spans):
            if self._edges and first <= self._edges[-1]:
                self._edges[-1] = max(end, self._edges[-1])
            elif first < end:
                self._edges += first, end

    @classmethod
    def among(cls, entries: Iterable[str]) -> "Addresses":
        """The addresses and CIDRs in a list that may also hold names."""
        return cls(filter(None, map(parse_span, entries)))

    def __iter__(self) -> Iterator[Span]:
        return zip(self._edges[::2], self._edges[1::2], strict=True)

    def __bool__(self) -> bool:
        return bool(self._edges)

    def __contains__(self, address: str) -> bool:
        return bisect_right(self._edges, address_number(address)) % 2 == 1

    def __invert__(self) -> "Addresses":
        edges = [0, *self._edges, 1 << 32]
        return Addresses(zip(edges[::2], edges[1::2], strict=True))

    def __or__(self, other: "Addresses") -> "Addresses":
        return Addresses([*self, *other])

    def __sub__(self, other: "Addresses") -> "Addresses":
        return ~(~self | other)


class Names:
    """An immutable set of host names."""

    def __init__(self, entries: Iterable[str]) -> None:
        """Take the patterns from a list that may also hold addresses."""
        self._patterns = frozenset(filter(None, map(parse_pattern, entries)))

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def __contains__(self, name: str) -> bool:
        return not self._patterns.isdisjoint(patterns_matching(name))
