import asyncio
import json

import pytest

from agentenv.interpreter import events, web


def read(data):
    async def feed():
        reader = asyncio.StreamReader(limit=web.HEAD_BYTES_MAX)
        reader.feed_data(data)
        reader.feed_eof()
        return await web.read_request(reader)

    return asyncio.run(feed())


@pytest.mark.parametrize(
    "rest", [b"Content-Length: 3\r\n\r\nabc", b"Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n2\r\nbc\r\n0\r\n\r\n"]
)
def test_a_body_may_have_a_length_or_come_in_chunks(rest):
    assert read(b"POST /execute?x HTTP/1.1\r\n" + rest) == ("POST", "/execute", b"abc")


@pytest.mark.parametrize(
    ("rest", "status"),
    [
        (b"content-length: many\r\n\r\n", 400),
        (b"content-length: -1\r\n\r\n", 400),
        (b"content-length: %d\r\n\r\n" % (web.BODY_BYTES_MAX + 1), 413),
        (b"transfer-encoding: chunked\r\n\r\n%x\r\n" % (web.BODY_BYTES_MAX + 1), 413),
    ],
)
def test_a_bad_or_huge_body_is_refused_before_it_is_read(rest, status):
    with pytest.raises(web.Refused) as refusal:
        read(b"POST / HTTP/1.1\r\n" + rest)
    assert refusal.value.status == status


def test_past_the_limit_a_run_gets_one_notice_and_one_error(monkeypatch):
    monkeypatch.setattr(events, "OUTPUT_BYTES_MAX", 200)
    lines = []
    output = events.Output(lines.append)
    for line in [events.text("stdout", "x" * 100)] * 3 + [events.error("Oops", "")] * 2:
        output.send(line)
    assert [json.loads(line)["type"] for line in lines] == ["stdout", "stderr", "error"]


def test_a_long_error_keeps_its_two_ends():
    value = json.loads(events.error("Oops", f"a{'.' * 10**6}z"))["value"]
    assert (value[0], value[-1]) == ("a", "z")
    assert len(value) < events.ERROR_CHARACTERS_MAX + 10
