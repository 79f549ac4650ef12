"""The Quart app: it checks the key, hands the request to its route, and turns every failure into E2B's JSON."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import msgspec
import structlog
from quart import Response, request
from quart.utils import encode_headers
from quart_trio import QuartTrio
from quart_trio.asgi import TrioASGIHTTPConnection
from werkzeug.exceptions import HTTPException

from agentenv.actors.records import Ended
from agentenv.actors.services import Services
from agentenv.errors import AgentEnvError, Busy, Unavailable
from agentenv.http.control import (
    accounts,
    images,
    listing,
    nodes,
    observing,
    openapi,
    operator,
    overview,
    repository,
    sandboxes,
    scrape,
    secrets,
    shapes,
    snapshots,
    steps,
    template_builds,
    templates,
    volumes,
)
from agentenv.http.control.routing import Call, Download, Route, Routes, Text, bearer_token
from agentenv.http.traffic.exchange import Exchange, Receive, Send
from agentenv.http.traffic.request import Scope

_AREAS = (
    sandboxes,
    listing,
    overview,
    observing,
    snapshots,
    steps,
    template_builds,
    templates,
    images,
    volumes,
    secrets,
    accounts,
    nodes,
    operator,
    scrape,
    repository,
)
ROUTES = Routes(route for area in _AREAS for route in area.route)

log = structlog.get_logger()


@ROUTES("GET", "/openapi.json", 200, access="public")
async def describe(call: Call) -> dict[str, Any]:
    """This document."""
    return _document()


@cache
def _document() -> dict[str, Any]:
    return openapi.document(ROUTES)


class Control:
    """An ASGI app."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._quart = app = QuartTrio(__name__, static_folder=None)
        app.config["MAX_CONTENT_LENGTH"] = None
        app.asgi_http_class = _Carrier
        app.url_map.merge_slashes = False
        for route in ROUTES:
            view = partial(self._answer, route)
            app.add_url_rule(route.path, f"{route.method} {route.path}", view, methods=[route.method])
        app.register_error_handler(Exception, _failure)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._quart(scope, receive, send)  # type: ignore[arg-type]

    async def _answer(self, route: Route, **path: str) -> Response:
        scope: Mapping[str, Any] = request.scope
        scope["visit"].routed(route.template, path.get("sandbox_id"))
        node, team = self._services.node, ""
        if route.access == "volume":
            token = bearer_token(request.headers.get("Authorization"))
            team = node.volumes.authenticate(path["volume_id"], token).team
        elif route.access != "public":
            team = node.accounts.authenticate(request.headers.get("X-API-Key", ""), admin=route.access == "admin").team
        call = Call(self._services, team, request.headers.get, scope["exchange"].body())
        # A list may come as `a=1,2` or as `a=1&a=2`. Taking only the first would silently widen or narrow a filter.
        query = {name: ",".join(values) for name, values in request.args.lists()} if route.query else {}
        reply = await route.answer(call, path, query)
        if isinstance(reply.value, Text):
            return Response(reply.value.content, content_type=reply.value.content_type)
        if isinstance(reply.value, Download):
            response = Response(reply.value.chunks, content_type="application/octet-stream")
            if reply.value.size is not None:
                response.content_length = reply.value.size
            return response
        return _json(reply.value, reply.status or route.statuses[0], reply.headers)


class _Carrier(TrioASGIHTTPConnection):
    """Moves both bodies by an `Exchange`. Quart's own way would take in a body as fast as it comes, however large."""

    async def __call__(self, receive: Any, send: Any) -> None:
        await Exchange(self.scope, receive, send).serve(self._handle)

    async def _handle(self, exchange: Exchange) -> None:
        self.scope["exchange"] = exchange  # type: ignore[typeddict-unknown-key]
        response = await self.app.handle_request(self._create_request_from_scope(exchange.send))
        assert isinstance(response, Response)
        async with response.response as pieces:
            await exchange.start(response.status_code, encode_headers(response.headers))
            async for piece in pieces:
                await exchange.write(piece)


async def _failure(error: Exception) -> Response:
    headers = {}
    body: dict[str, object]
    if isinstance(error, AgentEnvError):
        body = {"code": error.status, "message": str(error)} | ({"error_code": error.code} if error.code else {})
        if isinstance(error, Ended):
            body["ending"] = shapes.ending(error.ending)
        if isinstance(error, Busy | Unavailable):
            headers["Retry-After"] = "1"
    elif isinstance(error, HTTPException):
        body = {"code": error.code, "message": f"{request.method} {request.path[:200]}: {error.name.lower()}"}
        headers = {name: value for name, value in error.get_headers() if name == "Allow"}
    else:
        body = {"code": 500, "message": "the server failed; its log has the cause"}
    status = body["code"]
    assert isinstance(status, int)
    if status == 500:
        log.error("request failed", method=request.method, path=request.path, exc_info=error)
    return _json(body, status, headers)


def _json(value: object, status: int, headers: Mapping[str, str] | None = None) -> Response:
    body = b"" if status == 204 else msgspec.json.encode(value)
    return Response(body, status, dict(headers or {}), content_type="application/json")
