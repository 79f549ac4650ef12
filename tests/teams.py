"""A team of a test's own on the shared server, so that it sees and ends only its own sandboxes."""

import os
from contextlib import contextmanager
from unittest import mock

import httpx


@contextmanager
def new_team(server):
    """The SDK has its key for the length of the block, and so has the HTTP client that this gives."""
    key = server.http.post("/admin/keys", json={"team": f"t{os.urandom(6).hex()}"}).raise_for_status().json()["key"]
    with (
        mock.patch.dict(os.environ, E2B_API_KEY=key),
        httpx.Client(base_url=server.url, headers={"X-API-Key": key}, timeout=120) as http,
    ):
        try:
            yield http
        finally:
            for each in http.get("/v2/sandboxes").json():
                http.delete(f"/sandboxes/{each['sandboxID']}")
