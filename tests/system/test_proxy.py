"""The port proxy, against a server that listens only on the guest's loopback."""

import random
import socket
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from e2b import Sandbox
from wsproto import ConnectionType, WSConnection
from wsproto.events import BytesMessage, CloseConnection, Request, TextMessage

from tests import guest_web_server
from tests.guest_web_server import PORT, TLS_PORT
from tests.running_server import eventually

DATA = random.Random(1).randbytes(3_000_000)
SERVE = (
    "openssl req -x509 -newkey ed25519 -nodes -subj /CN=guest -keyout /tmp/tls.pem -out /tmp/tls.pem 2>/dev/null"
    " && python3 /tmp/server.py"
)


@contextmanager
def serving(api_key=None, **network):
    with Sandbox.create(network=network, api_key=api_key) as sandbox:
        sandbox.files.write("/tmp/server.py", Path(guest_web_server.__file__).read_text())
        assert next(iter(sandbox.commands.run(SERVE, background=True, timeout=0)))[0].startswith("ready")
        yield sandbox


@pytest.fixture(scope="module")
def sandbox(server):
    with serving(https_ports=[TLS_PORT]) as shared:
        yield shared


@pytest.fixture
def web(server, sandbox):
    with httpx.Client(base_url=server.url, headers={"Host": sandbox.get_host(PORT)}, timeout=60) as client:
        yield client


def routing(sandbox, port=PORT):
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(port)}


class WebSocket:
    def __init__(self, connection, host, path):
        self.connection = connection
        self._frames = WSConnection(ConnectionType.CLIENT)
        self.send(Request(host, path, subprotocols=["other", "echo"]))

    def send(self, event):
        self.connection.sendall(self._frames.send(event))

    def receive(self):
        while not (event := next(self._frames.events(), None)):
            self._frames.receive_data(self.connection.recv(1 << 20) or None)
        return event


@contextmanager
def websocket(server, host, path="/socket"):
    url = httpx.URL(server.url)
    with socket.create_connection((url.host, url.port), timeout=60) as connection:
        yield WebSocket(connection, host, path)


def test_there_are_three_ways_in_and_the_path_is_left_as_it_came(server, sandbox, web):
    path = "/a%2Fb/c?x=%20+&x"
    original = {"X-Agentenv-Sandbox-Id": sandbox.sandbox_id, "X-Agentenv-Target-Port": str(PORT)}
    assert web.get(path).json()["path"] == path
    assert web.get("/proxy/mine").json()["path"] == "/proxy/mine"
    assert server.http.get(path, headers=routing(sandbox)).json()["path"] == path
    assert server.http.get(f"/proxy{path}", headers=original).json()["path"] == path
    assert server.http.get("/proxy/x").status_code == 400


def test_the_guest_sees_its_own_headers_and_none_of_our_secrets(server, sandbox, web):
    secrets = {"X-Access-Token": sandbox._envd_access_token, "X-API-Key": server.api_key, **routing(sandbox)}
    seen = web.get("/", headers={**secrets, "Cookie": "a=b", "X-Forwarded-For": "forged"}).json()["headers"]
    assert not {name.lower() for name in secrets} & set(seen)
    assert (seen["host"], seen["cookie"], seen["x-forwarded-for"]) == (sandbox.get_host(PORT), "a=b", "127.0.0.1")
    own = {"x-access-token": "the app's", "x-api-key": "the app's"}
    assert own.items() <= web.get("/", headers=own).json()["headers"].items()


@pytest.mark.parametrize("port", [PORT, TLS_PORT])
def test_large_bodies_go_both_ways(sandbox, web, port):
    host = {"Host": sandbox.get_host(port)}
    assert web.post("/", content=DATA, headers=host).content == DATA
    assert web.post("/", content=iter([b"in ", b"chunks"]), headers=host).content == b"in chunks"


def test_an_operators_key_of_any_shape_is_kept_from_the_guest(own_server):
    own_server.kill()
    own_server.api_key = own_server.http.headers["X-API-Key"] = "chosen-by-the-operator-" + "0" * 20
    own_server.start()
    with serving(api_key=own_server.api_key) as sandbox:
        assert "x-api-key" not in own_server.http.get("/", headers=routing(sandbox)).json()["headers"]


def test_a_response_streams_and_a_hang_up_reaches_the_guest(sandbox, web):
    with web.stream("GET", "/hold/stream") as reply:
        pieces = reply.iter_raw()
        assert next(pieces) == b"first"
        assert not sandbox.files.exists("/tmp/closed-stream")
    eventually(lambda: sandbox.files.exists("/tmp/closed-stream"))


def test_an_answer_that_comes_before_the_body_is_read_gets_through(web):
    assert web.post("/refuse", content=bytes(32 << 20)).status_code == 413


def test_a_closed_port_and_an_unknown_sandbox_are_told_apart(sandbox, web):
    closed = web.post("/", content=DATA, headers={"Host": sandbox.get_host(9)})
    assert (closed.status_code, closed.json()["sandboxId"]) == (502, sandbox.sandbox_id)
    assert "port is not open" in closed.json()["message"]
    unknown = web.get("/", headers={"Host": sandbox.get_host(PORT).replace(sandbox.sandbox_id, "unknown")})
    assert unknown.status_code == 502
    assert "was not found" in unknown.json()["message"]


@pytest.mark.parametrize(
    "response",
    [
        b"",
        b"not HTTP\r\n\r\n",
        b"HTTP/1.1 999 Odd\r\n\r\n",
        b"HTTP/1.1 101 Unasked\r\nUpgrade: x\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nA: b\rSet-Cookie: c\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nA: " + b"b" * 200_000 + b"\r\n\r\n",
        b"HTTP/1.1 100 Continue\r\n\r\n" * 100 + b"HTTP/1.1 200 OK\r\n\r\n",
    ],
    ids=lambda response: repr(response[:40]),
)
def test_a_malformed_response_is_a_502(web, response):
    assert web.post("/raw", content=response).status_code == 502


@pytest.mark.parametrize(
    ("response", "body"),
    [
        (b"HTTP/1.0 200 OK\r\n\r\nuntil the end", b"until the end"),
        (b"HTTP/1.1 204 None\r\nContent-Length: 5\r\n\r\nextra", b""),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nokHTTP/1.1 200 Smuggled\r\n\r\n", b"ok"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n", b"ok"),
    ],
)
def test_a_response_cannot_spill_into_the_next(web, response, body):
    assert web.post("/raw", content=response).content == body
    assert web.get("/next").json()["path"] == "/next"


def test_a_response_that_is_cut_short_stays_cut_short(web):
    with pytest.raises(httpx.RemoteProtocolError):
        web.post("/raw", content=b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n")


def test_websocket_messages_pings_and_close_codes_get_through(server, sandbox):
    with websocket(server, sandbox.get_host(TLS_PORT)) as peer:
        assert peer.receive().subprotocol == "echo"
        for sent, expected in [("héllo", "héllo"), ("", ""), ("ping", "ponged")]:
            peer.send(TextMessage(sent))
            assert peer.receive() == TextMessage(expected)
        peer.send(BytesMessage(DATA))
        pieces = [peer.receive()]
        while not pieces[-1].message_finished:
            pieces.append(peer.receive())
        assert b"".join(piece.data for piece in pieces) == DATA
        peer.send(TextMessage("bye"))
        assert peer.receive() == CloseConnection(4001, "asked")


def test_a_websocket_carries_on_through_a_fork_and_is_closed_by_a_pause(server, sandbox):
    with websocket(server, sandbox.get_host(PORT)) as peer:
        peer.receive()
        sandbox.fork()[0].kill()
        peer.send(TextMessage("still here"))
        assert peer.receive() == TextMessage("still here")
        sandbox.pause()
        sandbox.connect()
        assert peer.receive().code == 1011


def test_a_websocket_that_is_dropped_or_refused_ends_on_the_other_side(server, sandbox):
    sandbox.files.remove("/tmp/closed-socket")
    with websocket(server, sandbox.get_host(PORT)) as peer:
        peer.receive()
    eventually(lambda: sandbox.files.exists("/tmp/closed-socket"))
    for port, status in [(PORT, 200), (9, 502)]:
        with websocket(server, sandbox.get_host(port), "/plain") as peer:
            assert peer.receive().status_code == status


def test_a_private_sandbox_needs_the_traffic_token_and_may_mask_its_host(server):
    with serving(allow_public_traffic=False, mask_request_host="inside:${PORT}") as private:
        name = "E2B-Traffic-Access-Token"
        for token in ({}, {name: "wrong"}, {name: private._envd_access_token}):
            assert server.http.get("/", headers=routing(private) | token).status_code == 403
        with websocket(server, private.get_host(PORT)) as peer:
            assert peer.receive().status_code == 403
        seen = server.http.get("/", headers=routing(private) | {name: private.traffic_access_token}).json()["headers"]
        assert seen["host"] == f"inside:{PORT}"
        assert name.lower() not in seen
