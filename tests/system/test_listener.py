"""One client's odd connection is its own affair."""

import signal
import socket

import h2.connection
import psutil
import pytest
from e2b import Sandbox

from tests.envd_client import Envd, bash, frame
from tests.running_server import eventually

WEBSOCKET = b"GET / HTTP/1.1\r\nHost: a\r\nConnection: upgrade\r\nUpgrade: websocket\r\n"


def http2(path):
    client = h2.connection.H2Connection()
    client.initiate_connection()
    client.send_headers(1, [(":method", "POST"), (":scheme", "http"), (":authority", "a"), (":path", path)])
    head = client.data_to_send()
    client.send_data(1, b"a body that comes after the reply", end_stream=True)
    return head, client.data_to_send()


ODD = {
    "http/2 with a late body": http2("/health"),
    "http/2 with a path that is not ascii": http2("/é"),
    "h2c with bad settings": [b"GET /health HTTP/1.1\r\nHost: a\r\nUpgrade: h2c\r\nHTTP2-Settings: \xff\r\n\r\n"],
    "websocket with a header that is not ascii": [WEBSOCKET + b"Sec-WebSocket-Protocol: \xff\r\n\r\n"],
    "tls on the plain port": [b"\x16\x03\x01\x00\x05hello"],
}


@pytest.mark.parametrize("case", ODD)
def test_an_odd_connection_does_not_break_the_others(server, case):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as bystander:
        bystander.sendall(b"GET /health HTTP/1.1\r\n")
        with socket.create_connection(("127.0.0.1", server.port), timeout=0.3) as odd:
            for piece in ODD[case]:
                try:
                    odd.sendall(piece)
                    while odd.recv(65536):
                        pass
                except OSError:
                    pass
        bystander.sendall(b"Host: a\r\n\r\n")
        assert bystander.recv(100).startswith(b"HTTP/1.1 204")


def test_a_connection_that_its_client_has_closed_is_not_kept(server):
    def sockets_to_it():
        return [each for each in psutil.Process(server.process.pid).net_connections() if each.raddr == address]

    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as client:
        address = client.getsockname()
        client.sendall(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")
        assert client.recv(4096).startswith(b"HTTP/1.1 204")
        assert sockets_to_it()
    eventually(lambda: not sockets_to_it(), 10)


def test_a_client_that_does_not_read_cannot_keep_the_server_from_stopping(own_server):
    sandbox, body = Sandbox.create(timeout=600), frame(bash("head -c 8M /dev/zero; touch /tmp/written; yes"))
    headers = Envd(own_server, sandbox).headers | {"Content-Type": "application/connect+json"}
    head = "".join(f"{name}: {value}\r\n" for name, value in (headers | {"Content-Length": len(body)}).items())
    with socket.create_connection(("127.0.0.1", own_server.port)) as deaf:
        deaf.sendall(f"POST /process.Process/Start HTTP/1.1\r\nHost: a\r\n{head}\r\n".encode() + body)
        eventually(lambda: sandbox.files.exists("/tmp/written"), 120)
        assert own_server.kill(signal.SIGTERM) == 0


def test_a_large_body_that_its_route_leaves_unread_does_not_wedge_the_connection(server, sandbox):
    """The route must take a while, so that hypercorn's queue is full by the time that it answers."""
    path, larger_than_all_buffers = f"/sandboxes/{sandbox.sandbox_id}", bytes(32 << 20)
    assert server.http.request("GET", f"{path}/metrics", content=larger_than_all_buffers, timeout=30).is_success
    assert server.http.request("DELETE", path, content=larger_than_all_buffers, timeout=30).is_success
