"""Gives each request an id, times it, and logs it."""

import os
import re
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import cache
from typing import Any

import structlog

from agentenv import logs, metrics

App = Callable[[Any, Any, Any], Awaitable[None]]

ID_HEADER = b"x-request-id"
CONTROL_PLANE = "control_plane"

_MADE_HEADER = b"x-agentenv-sandbox-id"
_GIVEN_ID = re.compile(rb"[A-Za-z0-9._-]{1,64}")
_SANDBOX_ID = re.compile("[a-z2-7]{20}")
_METHODS = frozenset(("GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS"))
_HEADS = {"http.response.start": 0, "websocket.http.response.start": 0, "websocket.accept": 101}
_HUNG_UP = 499  # As nginx has it: the client left before there was a response.

log = structlog.get_logger()


class Visit:
    """In each request's scope, for whoever routes it to fill in. Paths and queries stay out: they can hold secrets."""

    def __init__(self, scope: Any) -> None:
        given = next((value for name, value in scope["headers"] if name == ID_HEADER), b"")
        self.id: bytes = given if _GIVEN_ID.fullmatch(given) else os.urandom(8).hex().encode()
        self.origin: logs.Origin = {"request": self.id.decode()}
        self._method = method if (method := scope.get("method", "GET")) in _METHODS else "OTHER"
        self._route, self._source = "unmatched", CONTROL_PLANE
        self._began: float | None = time.perf_counter()

    def routed(self, route: str, sandbox_id: str | None, source: str = CONTROL_PLANE) -> None:
        """`route` and `source` become labels, so they must not come from the client."""
        self._route, self._source = route, source
        if sandbox_id and _SANDBOX_ID.fullmatch(sandbox_id):
            self.origin["sandbox"] = sandbox_id

    def answered(self, status: int, headers: Iterable[tuple[bytes, bytes]] = ()) -> None:
        if self._began is None:
            return
        seconds, self._began = time.perf_counter() - self._began, None
        _series(self._method, self._route, self._source, status // 100).observe(seconds)
        if status == 201 and self._source == CONTROL_PLANE and (made := dict(headers).get(_MADE_HEADER)):
            self.origin["sandbox"] = made.decode()
        is_notable = self._source == CONTROL_PLANE and (self._method not in ("GET", "HEAD", "OPTIONS") or status >= 500)
        write = log.info if is_notable and status != 401 and self._route != "unmatched" else log.debug
        write("request", method=self._method, route=self._route, status=status, ms=round(seconds * 1000, 1))


@cache
def _series(method: str, route: str, source: str, hundreds: int) -> Any:
    return metrics.REQUEST_SECONDS.labels(method, route, source, f"{hundreds}xx")


def observed(app: App) -> App:
    async def observe(scope: Any, receive: Any, send: Any) -> None:
        async def send_with_id(event: Any) -> None:
            if event["type"] in _HEADS:
                headers = event.get("headers", ())
                visit.answered(_HEADS[event["type"]] or event["status"], headers)
                if all(name != ID_HEADER for name, _ in headers):  # A server in a guest may have given its own.
                    event = {**event, "headers": [*headers, (ID_HEADER, visit.id)]}
            await send(event)

        visit = scope["visit"] = Visit(scope)
        metrics.REQUESTS_OPEN.inc()
        with logs.working_for(visit.origin):
            try:
                await app(scope, receive, send_with_id)
            except Exception:
                visit.answered(500)
                raise
            finally:
                visit.answered(_HUNG_UP)
                metrics.REQUESTS_OPEN.dec()

    return observe
