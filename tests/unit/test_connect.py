"""The parts of sandbox traffic that do no I/O."""

import pytest

from agentenv.errors import Invalid, TooLarge
from agentenv.http.traffic import connect
from agentenv.http.traffic.commands import StartRequest
from agentenv.http.traffic.download import parse_range
from agentenv.http.traffic.failures import Unimplemented
from agentenv.http.traffic.multipart import FileStart, Form
from agentenv.http.traffic.request import Request
from agentenv.http.traffic.routing import ENVD_PORT, Route, Router


def test_frames_survive_being_cut_at_every_byte():
    buffer, taken = bytearray(), []
    for byte in connect.frame({"a": b"\xff"}) + connect.frame({}):
        buffer.append(byte)
        if (message := connect.take_frame(buffer)) is not None:
            taken.append(message)
    assert (taken, buffer) == ([b'{"a":"/w=="}', b"{}"], b"")


@pytest.mark.parametrize(
    ("header", "error"), [(b"\0\xff\xff\xff\xff", TooLarge), (b"\1\0\0\0\1", Unimplemented), (b"\2\0\0\0\1", Invalid)]
)
def test_a_bad_frame_is_refused_by_its_header_alone(header, error):
    with pytest.raises(error):
        connect.take_frame(bytearray(header))


@pytest.mark.parametrize(
    "data",
    [b"", b"[]", b'{"tag":"\xff"}', b'{"tag":"\\ud800"}', b'{"pty":{"size":{"cols":-1}}}', b'{"x":' + b"[" * 100_000],
    ids=lambda data: repr(data[:30]),
)
def test_a_malformed_message_is_the_clients_fault(data):
    with pytest.raises(Invalid):
        connect.decode(data, StartRequest)


def test_messages_follow_protobufs_json():
    request = connect.decode(b'{"pty":{"size":{"cols":"80"}},"newField":1}', StartRequest)
    assert (request.pty.terminal, request.stdin) == ((80, 0), True)


@pytest.mark.parametrize("piece_bytes", [1, 7, 1000])
def test_a_form_survives_being_cut_anywhere(piece_bytes):
    body = (
        '--b\r\nContent-Disposition: form-data; name="other"\r\n\r\nskipped\r\n'
        '--b\r\nContent-Disposition: form-data; name="file"; filename="/a/é; b"\r\n\r\nx\r\n--c\r\n--b--\r\n'
    ).encode()
    form = Form(b"b")
    events = [event for at in range(0, len(body), piece_bytes) for event in form.feed(body[at : at + piece_bytes])]
    form.finish()
    assert (events[0], b"".join(events[1:])) == (FileStart("/a/é; b"), b"x\r\n--c")


@pytest.mark.parametrize(
    ("header", "span"),
    [("2-99", range(2, 10)), ("-99", range(10)), ("-0", range(0)), ("5-2", range(0)), ("-", None), ("0-1,4-5", None)],
)
def test_ranges(header, span):
    assert parse_range(f"bytes={header}", 10) == span


def request(target="/", **headers):
    path, _, query = target.encode().partition(b"?")
    pairs = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    return Request({"type": "http", "raw_path": path, "query_string": query, "headers": pairs})


ROUTER = Router(["Sandboxes.test:8443"])


@pytest.mark.parametrize(
    ("given", "route"),
    [
        (request(host="80-abc.sandboxes.test"), Route("abc", 80, b"/")),
        (request(host="80-ABC.sandboxes.test.:443"), Route("abc", 80, b"/")),
        (request("/proxy", e2b_sandbox_id="abc", e2b_sandbox_port="80"), Route("abc", 80, b"/")),
        (request("/proxying", e2b_sandbox_id="abc", e2b_sandbox_port="80"), Route("abc", 80, b"/proxying")),
        (request("/files?signature=v1_x"), Route(None, ENVD_PORT, b"/files")),
    ],
)
def test_routes(given, route):
    assert ROUTER.claims(given)
    assert ROUTER.route(given) == route


@pytest.mark.parametrize("host", ["api.sandboxes.test", "80-abc.other.test", "80-abc.sandboxes.test.other.test", ""])
def test_other_hosts_are_left_to_the_control_plane(host):
    assert not ROUTER.claims(request("/health", host=host))


@pytest.mark.parametrize("port", ["", "0", "65536", "-1", "http", "9" * 5000], ids=lambda port: port[:9])
def test_a_bad_port_is_refused(port):
    with pytest.raises(Invalid):
        ROUTER.route(request(e2b_sandbox_id="abc", e2b_sandbox_port=port))
