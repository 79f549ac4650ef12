"""Which headers cross the proxy, in each direction. No I/O happens here."""

from collections.abc import Iterable

from agentenv.actors.accounts import Accounts
from agentenv.http.traffic import access
from agentenv.http.traffic.request import Headers, Request
from agentenv.http.traffic.routing import ID_HEADERS, PORT_HEADERS
from agentenv.model import Sandbox

_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"),
    *(b"proxy-authenticate", b"proxy-authorization", b"proxy-connection", b"http2-settings"),
    *(b"sec-websocket-accept", b"sec-websocket-extensions", b"sec-websocket-key", b"sec-websocket-version"),
}
_NOT_FOR_THE_GUEST = {
    *(*ID_HEADERS, *PORT_HEADERS, access.TRAFFIC_TOKEN_HEADER),
    *(b"host", b"expect", b"x-forwarded-for", b"x-forwarded-host", b"x-forwarded-proto"),
}
_NOT_FOR_THE_CLIENT = {b"date", b"alt-svc"}  # Our server adds a date, and only it may say where else it is served.


def request_headers(request: Request, sandbox: Sandbox, port: int, accounts: Accounts) -> Headers:
    host = request.headers.get(b"host") or b"localhost:%d" % port
    mask = sandbox.settings.ingress.mask_host
    headers = [(b"host", mask.replace("${PORT}", str(port)).encode() if mask else host)]
    headers += [
        (name, value)
        for name, value in _end_to_end(request.scope["headers"])
        if name not in _NOT_FOR_THE_GUEST and not _is_our_secret(name, value, sandbox, accounts)
    ]
    headers.append((b"x-forwarded-host", host))
    headers.append((b"x-forwarded-proto", b"https" if request.scope["scheme"] in ("https", "wss") else b"http"))
    if client := request.scope.get("client"):
        headers.append((b"x-forwarded-for", client[0].encode()))
    return headers


def response_headers(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    return [(name, value) for name, value in _end_to_end(list(headers)) if name not in _NOT_FOR_THE_CLIENT]


def _end_to_end(headers: Headers) -> Headers:
    dropped = set(_HOP_BY_HOP)
    for name, value in headers:
        if name == b"connection":
            dropped |= {token.strip() for token in value.lower().split(b",")} - {b"content-length"}
        elif name == b"transfer-encoding":  # It overrules a length, which could otherwise smuggle a second message.
            dropped.add(b"content-length")
    return [(name, value) for name, value in headers if name not in dropped]


def _is_our_secret(name: bytes, value: bytes, sandbox: Sandbox, accounts: Accounts) -> bool:
    """An application in the guest may use the same headers for secrets of its own."""
    if name == access.ENVD_TOKEN_HEADER:
        return access.is_token(value, sandbox.envd_token)
    if name == b"x-api-key":  # The operator may choose a key of any shape.
        return value.startswith(b"e2b_") or bool(accounts.key(value.decode("latin-1")))
    return False
