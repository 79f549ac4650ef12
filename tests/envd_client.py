"""envd's protocol as raw HTTP, for what the SDK cannot send or does not show."""

import base64
import json
import struct
from contextlib import contextmanager

STREAMING = {"Content-Type": "application/connect+json"}


def frame(message, flag=0):
    body = json.dumps(message).encode()
    return struct.pack(">BI", flag, len(body)) + body


def messages(pieces):
    """The messages in a streamed reply. The trailer comes as `{"trailer": ...}`."""
    buffer = bytearray()
    for piece in pieces:
        buffer += piece
        while len(buffer) >= 5 and len(buffer) >= (end := 5 + int.from_bytes(buffer[1:5], "big")):
            message = json.loads(buffer[5:end])
            yield {"trailer": message} if buffer[0] == 2 else message
            del buffer[:end]
    assert not buffer


def output(events, stream="stdout"):
    return b"".join(base64.b64decode(event.get("event", {}).get("data", {}).get(stream, "")) for event in events)


def bash(text):
    return {"process": {"cmd": "/bin/bash", "args": ["-c", text]}}


class Envd:
    def __init__(self, server, sandbox):
        self.http = server.http
        self.routing = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "49983"}
        self.headers = {**self.routing, "X-Access-Token": sandbox._envd_access_token}

    def call(self, method, message, headers=None):
        return self.http.post(f"/{method}", json=message, headers=self.headers | (headers or {}))

    def files(self, method, path=None, headers=None, **options):
        params = {"path": path} if path else {}
        return self.http.request(method, "/files", params=params, headers=self.headers | (headers or {}), **options)

    @contextmanager
    def stream(self, method, message, headers=None):
        """Leaving the block hangs up."""
        headers = self.headers | STREAMING | (headers or {})
        with self.http.stream("POST", f"/{method}", content=frame(message), headers=headers) as response:
            assert response.status_code == 200, response.read()
            yield messages(response.iter_raw())

    def start(self, text, headers=None):
        return self.stream("process.Process/Start", bash(text), headers)

    def connect(self, pid, offset=None):
        headers = {} if offset is None else {"X-Agentenv-Offset": str(offset)}
        return self.stream("process.Process/Connect", {"process": {"pid": pid}}, headers)
