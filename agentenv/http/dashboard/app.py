"""Serves the dashboard's files, and passes its calls on to the API and to envd.

A guest's page can share our host name or even our origin, and with it cookies, storage and access to windows. So the
page keeps its key only in memory, and its policy puts it in a sandbox, whose origin equals no other. That makes each
of its calls cross-origin, which is why they come through here: CORS is allowed under these prefixes alone.
"""

import re
import secrets
from functools import partial
from importlib.resources import files
from typing import Any
from urllib.parse import unquote

from agentenv.actors.accounts import Accounts
from agentenv.http.traffic.exchange import Exchange, Receive, Send
from agentenv.http.traffic.request import Headers, Request, Scope
from agentenv.http.traffic.routing import DASHBOARD_PATH, ENVD_PORT, ID_HEADERS, PORT_HEADERS, is_under
from agentenv.http.visits import App

_CALL = re.compile(rb"/(?:api|envd/([a-z2-7]{20})(?=/process\.Process/))(/.*)")
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "sandbox allow-scripts allow-forms; default-src 'none'; "
    # A nonce and not 'self', since a signed URL serves any guest's file from this origin.
    "script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_ALWAYS: Headers = [
    (b"access-control-allow-origin", b"*"),  # Harmless: a browser holds nothing that would authorise a call.
    (b"cache-control", b"no-store"),
    (b"referrer-policy", b"no-referrer"),
    (b"x-content-type-options", b"nosniff"),
]
_PREFLIGHT: Headers = [
    (b"access-control-allow-methods", b"GET, POST, DELETE"),
    (b"access-control-allow-headers", b"content-type, x-api-key, x-access-token, x-agentenv-offset"),
    (b"access-control-max-age", b"7200"),
]


class Dashboard:
    """An ASGI app."""

    def __init__(self, accounts: Accounts, control: App, traffic: App) -> None:
        self._accounts, self._control, self._traffic = accounts, control, traffic
        self._files = {each.name: each.read_bytes() for each in (files(__package__) / "static").iterdir()}

    def claims(self, scope: Scope) -> bool:
        return scope["type"] == "http" and is_under(scope["raw_path"], DASHBOARD_PATH)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(event: Any) -> None:
            if event["type"] == "http.response.start":
                event = {**event, "headers": [*event["headers"], *_ALWAYS]}
            await send(event)

        scope["visit"].routed("/dashboard", None)
        call = _CALL.fullmatch(scope["raw_path"].removeprefix(DASHBOARD_PATH))
        # Even public routes need a key here, or any site that the operator visits could read those.
        if call and scope["method"] != "OPTIONS" and self._accounts.key(Request(scope).header(b"x-api-key")):
            await self._pass_on(call[1], call[2], scope, receive, send_with_headers)
        else:
            await Exchange(scope, receive, send_with_headers).serve(partial(self._answer, is_call=bool(call)))

    async def _pass_on(self, sandbox_id: bytes | None, path: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        inner = {**scope, "raw_path": path, "path": unquote(path.decode("latin-1"))}
        if sandbox_id:
            inner["headers"] = [*scope["headers"], (ID_HEADERS[0], sandbox_id), (PORT_HEADERS[0], b"%d" % ENVD_PORT)]
        await (self._traffic if sandbox_id else self._control)(inner, receive, send)

    async def _answer(self, exchange: Exchange, *, is_call: bool) -> None:
        path = exchange.scope["raw_path"].removeprefix(DASHBOARD_PATH).decode("latin-1")
        name = path[1:] or "index.html"
        if is_call and exchange.method == "OPTIONS":
            await exchange.start(204, _PREFLIGHT)
        elif is_call:
            await exchange.reply_json(401, {"code": 401, "message": "this is no API key of this server"})
        elif exchange.method not in ("GET", "HEAD") or name not in self._files:
            await exchange.reply_json(404, {"code": 404, "message": "the dashboard has no such page"})
        elif not path:  # Its links are relative, so that a reverse proxy can put it under any prefix.
            await exchange.start(302, [(b"location", b"dashboard/"), (b"content-length", b"0")])
        else:
            await self._send_file(exchange, name)

    async def _send_file(self, exchange: Exchange, name: str) -> None:
        nonce = secrets.token_urlsafe(16)
        content = self._files[name].replace(b"{nonce}", nonce.encode())
        headers = {
            "content-type": f"{_TYPES[name.rpartition('.')[2]]}; charset=utf-8",
            "content-length": str(len(content)),
            "content-security-policy": _POLICY.format(nonce=nonce),
        }
        await exchange.start(200, [(key.encode(), value.encode()) for key, value in headers.items()])
        await exchange.write(content)
