"""Who may reach a sandbox: its two tokens, and URLs signed with one of them. No I/O happens here."""

import base64
import hashlib
import hmac
import time

from agentenv.errors import Forbidden, Unauthenticated
from agentenv.http.traffic.request import Request, whole_number
from agentenv.model import Sandbox

ENVD_TOKEN_HEADER = b"x-access-token"
TRAFFIC_TOKEN_HEADER = b"e2b-traffic-access-token"


def is_token(given: bytes, token: str) -> bool:
    return bool(given) and hmac.compare_digest(given, token.encode())


def check_envd_token(request: Request, sandbox: Sandbox) -> None:
    if not is_token(request.headers.get(ENVD_TOKEN_HEADER, b""), sandbox.envd_token):
        raise Unauthenticated("the header X-Access-Token is missing, or is not this sandbox's access token")


def check_traffic_token(request: Request, sandbox: Sandbox) -> None:
    if sandbox.settings.ingress.public:
        return
    if TRAFFIC_TOKEN_HEADER not in request.headers:
        raise Forbidden("this sandbox's ports are private, and the header E2B-Traffic-Access-Token is missing")
    if not is_token(request.headers[TRAFFIC_TOKEN_HEADER], sandbox.traffic_token):
        raise Forbidden("this sandbox's ports are private, and the header E2B-Traffic-Access-Token is invalid")


def check_file_access(request: Request, sandbox: Sandbox) -> None:
    if ENVD_TOKEN_HEADER in request.headers or "signature" not in request.query:
        check_envd_token(request, sandbox)
    else:
        Signature(request).check(sandbox)


class Signature:
    """Of a file URL. It covers the path, the direction, the user and the expiry."""

    def __init__(self, request: Request) -> None:
        query = request.query
        operation = "write" if request.method == "POST" else "read"
        self._given = query.get("signature", "").replace(" ", "+").encode()  # Some tools leave a plus unescaped.
        expiry = query.get("signature_expiration")
        self._before_token = hashlib.sha256(
            f"{query.get('path', '')}:{operation}:{query.get('username', '')}:".encode()
        )
        self._after_token = f":{expiry}" if expiry else ""
        self._expires_at = whole_number(expiry, "signature_expiration") if expiry else None

    def is_from(self, sandbox: Sandbox) -> bool:
        digest = self._before_token.copy()
        digest.update((sandbox.envd_token + self._after_token).encode())
        return hmac.compare_digest(self._given, b"v1_" + base64.b64encode(digest.digest()).rstrip(b"="))

    def check(self, sandbox: Sandbox) -> None:
        if not self.is_from(sandbox):
            raise Unauthenticated("invalid signature")
        if self._expires_at is not None and self._expires_at < time.time():
            raise Unauthenticated("signature is already expired")
