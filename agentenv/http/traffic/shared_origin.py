"""Keeps a guest from taking the dashboard's place in a browser.

Traffic that names its sandbox in headers shares the dashboard's origin. A browser would let it leave behind a service
worker or a cached page, and then show that, instead of ours, to whoever next comes to type a key.
"""

from typing import Any

from agentenv.errors import Forbidden
from agentenv.http.traffic.exchange import Exchange
from agentenv.http.traffic.routing import DASHBOARD_PATH, is_under


def guard(exchange: Exchange) -> None:
    async def send_uncached(event: Any) -> None:
        if event["type"] == "http.response.start":
            headers = [(name, value) for name, value in event["headers"] if name != b"cache-control"]
            event = {**event, "headers": [*headers, (b"cache-control", b"no-store")]}
        await send(event)

    if b"service-worker" in exchange.headers:
        raise Forbidden("a service worker needs an origin of its own: reach the sandbox by its host name")
    if is_under(exchange.scope["raw_path"], DASHBOARD_PATH):
        send, exchange.send = exchange.send, send_uncached
