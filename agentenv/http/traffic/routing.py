"""Which sandbox and port a request is for. No I/O happens here."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from agentenv.errors import Invalid
from agentenv.http.traffic.request import Request, whole_number

ENVD_PORT = 49983
ID_HEADERS = (b"x-agentenv-sandbox-id", b"e2b-sandbox-id")
PORT_HEADERS = (b"x-agentenv-target-port", b"e2b-sandbox-port")
DASHBOARD_PATH = b"/dashboard"

_PREFIX = b"/proxy"
_SANDBOX_HOST = re.compile(r"([0-9]+)-([a-z0-9]+)\.([^:]+?)\.?(?::[0-9]*)?")


class Route(NamedTuple):
    sandbox_id: str | None  # None for a signed URL that names no sandbox.
    port: int
    path: bytes  # Still percent-encoded.


class Router:
    def __init__(self, domains: Sequence[str]) -> None:
        # A load balancer may stand in front, so the port that a client used says nothing.
        self._domains = {domain.lower().partition(":")[0] for domain in domains}

    def claims(self, request: Request) -> bool:
        return bool(
            _first(request, ID_HEADERS) or self._host(request) or _has_prefix(request) or _is_signed_url(request)
        )

    def route(self, request: Request) -> Route:
        path: bytes = request.scope["raw_path"]
        sandbox_id, port = _first(request, ID_HEADERS), _first(request, PORT_HEADERS)
        if sandbox_id and _has_prefix(request):
            path = path.removeprefix(_PREFIX) or b"/"
        elif host := self._host(request):
            port, sandbox_id = host[1], host[2]
        elif not sandbox_id and _is_signed_url(request):
            return Route(None, ENVD_PORT, path)
        if not (sandbox_id and port):
            raise Invalid("sandbox traffic needs both headers E2b-Sandbox-Id and E2b-Sandbox-Port")
        number = whole_number(port, "the sandbox port")
        if not 0 < number < 65536:
            raise Invalid(f"{number} is not a TCP port")
        return Route(sandbox_id, number, path)

    def source(self, request: Request) -> str:
        """What made it sandbox traffic, in the words of the metrics."""
        if _first(request, ID_HEADERS) and _has_prefix(request):
            return "proxy_prefix"
        return "proxy_host" if self._host(request) else "proxy_header"

    def has_sandbox_host(self, request: Request) -> bool:
        return bool(self._host(request))

    def _host(self, request: Request) -> re.Match[str] | None:
        match = _SANDBOX_HOST.fullmatch(request.header(b"host").lower())
        return match if match and match[3] in self._domains else None


def _first(request: Request, names: tuple[bytes, bytes]) -> str:
    return request.header(names[0]) or request.header(names[1])


def is_under(path: bytes, prefix: bytes) -> bool:
    return (path + b"/").startswith(prefix + b"/")


def _has_prefix(request: Request) -> bool:
    return is_under(request.scope["raw_path"], _PREFIX)


def _is_signed_url(request: Request) -> bool:
    return request.scope["raw_path"] == b"/files" and b"signature=" in request.scope["query_string"]
