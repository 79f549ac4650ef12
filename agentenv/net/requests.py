"""What the proxy makes of one HTTP request: the checks that keep it to its host, and the headers that a rule sets."""

import re
from collections.abc import Callable
from http import HTTPStatus

import h11

from agentenv.net.greeting import host_of
from agentenv.net.policy import CONTROL_CHARACTER, RANDOMIZED_PLACEHOLDER, SECRET_PLACEHOLDER
from agentenv.net.relay import Refusal

Secrets = Callable[[str], str | None]


def vetted(request: h11.Request, host: str, rule_headers: dict[str, str], secrets: Secrets) -> h11.Request:
    """Return the request to send on a connection to `host`, or raise a `Refusal`."""
    sent = dict(request.headers)
    if host_of(request) != host:
        raise Refusal(HTTPStatus.MISDIRECTED_REQUEST, f"this connection is only for {host}")
    if request.method == b"CONNECT" or not (request.target.startswith(b"/") or request.target == b"*"):
        raise Refusal(HTTPStatus.FORBIDDEN, "a request's target must be a path")
    if b"content-length" in sent and b"transfer-encoding" in sent:
        raise Refusal(HTTPStatus.BAD_REQUEST, "a request cannot have both Content-Length and Transfer-Encoding")
    if rule_headers and request.method.upper() in (b"TRACE", b"TRACK"):
        raise Refusal(HTTPStatus.FORBIDDEN, "TRACE would echo the headers that the network rules add")

    dropped = {name.encode() for name in rule_headers}
    if [value.lower() for name, value in request.headers if name == b"upgrade"] != [b"websocket"]:
        dropped.add(b"upgrade")  # After h2c, say, requests for any host would pass unseen.
    headers = [(name, value) for name, value in request.headers.raw_items() if name.lower() not in dropped]
    for name, template in rule_headers.items():
        # E2B applies a randomized placeholder only for a guest that shows it knows the value.
        if RANDOMIZED_PLACEHOLDER not in template or sent.get(name.encode()) == template.strip().encode():
            headers.append((name.encode(), _filled(name, template, secrets)))
    return h11.Request(method=request.method, target=request.target, headers=headers)


def _filled(header: str, template: str, secrets: Secrets) -> bytes:
    def value_of(placeholder: re.Match[str]) -> str:
        value = secrets(placeholder[1])
        if value is None:
            raise Refusal(HTTPStatus.BAD_GATEWAY, f"the secret for header {header} does not exist")
        return value

    value = SECRET_PLACEHOLDER.sub(value_of, template).strip()
    if CONTROL_CHARACTER.search(value):
        raise Refusal(HTTPStatus.BAD_GATEWAY, f"the secret for header {header} has a control character")
    return value.encode()
