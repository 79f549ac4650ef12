"""`GET /files`: a file's contents, or a range of them."""

import posixpath
import re
from collections import deque
from email.utils import formatdate
from urllib.parse import quote

from agentenv.errors import Invalid
from agentenv.guest import wire
from agentenv.http.traffic.exchange import Exchange
from agentenv.http.traffic.failures import BadGateway
from agentenv.http.traffic.request import Headers
from agentenv.vmm.channel import Channel, Pending

READS_AHEAD = 3
NAME_CHARACTERS_MAX = 255

_RANGE = re.compile(r"bytes=([0-9]{0,18})-([0-9]{0,18})")


async def download(exchange: Exchange, channel: Channel) -> None:
    path = exchange.query.get("path")
    if not path:
        raise Invalid("the query parameter `path` is missing")
    await exchange.discard_body()
    with channel.handle() as handle:
        opened = channel.ask(wire.OpenRead(handle, path, exchange.query.get("username")), wire.Entry)
        first_read = channel.ask(wire.Read(handle), wire.Data)
        entry = await opened.answer()
        data = (await first_read.answer()).data
        modified = formatdate(entry.modified_ns // 10**9, usegmt=True)
        headers = _headers(entry, modified)

        if len(data) != min(entry.size, wire.CHUNK_BYTES_MAX):  # The size is untrue, as under /proc and /sys.
            await exchange.start(200, headers)
            while data and exchange.method == "GET":
                await exchange.write(data)
                data = (await channel.call(wire.Read(handle), wire.Data)).data
            return

        is_unchanged = exchange.header(b"if-range") in ("", modified)
        span = parse_range(exchange.header(b"range"), entry.size) if is_unchanged else None
        if span is None:
            status, span = 200, range(entry.size)
        elif span:
            status = 206
            headers.append((b"content-range", b"bytes %d-%d/%d" % (span.start, span.stop - 1, entry.size)))
        else:
            await exchange.start(416, [(b"content-range", b"bytes */%d" % entry.size), (b"content-length", b"0")])
            return
        await exchange.start(status, [*headers, (b"accept-ranges", b"bytes"), (b"content-length", b"%d" % len(span))])
        if exchange.method == "GET":
            if span.start > len(data):
                await channel.call(wire.Seek(handle, span.start), wire.Done)
            data = data[span.start : span.stop]
            await exchange.write(data)
            await _copy(exchange, channel, handle, len(span) - len(data))


def parse_range(header: str, size: int) -> range | None:
    """None means the whole file, which HTTP allows for any range. An empty range cannot be satisfied."""
    match = _RANGE.fullmatch(header)
    if not match or not size:
        return None
    first, last = match.groups()
    if not first:
        return range(max(size - int(last), 0), size) if last else None
    return range(int(first), min(int(last) + 1, size) if last else size)


async def _copy(exchange: Exchange, channel: Channel, handle: wire.Handle, size: int) -> None:
    reads: deque[Pending[wire.Data]] = deque()
    while size:
        while len(reads) < READS_AHEAD and (unasked := size - len(reads) * wire.CHUNK_BYTES_MAX) > 0:
            reads.append(channel.ask(wire.Read(handle, min(unasked, wire.CHUNK_BYTES_MAX)), wire.Data))
        data = (await reads.popleft().answer()).data[:size]
        if not data:
            raise BadGateway("the file became shorter while it was read")
        size -= len(data)
        await exchange.write(data)


def _headers(entry: wire.Entry, modified: str) -> Headers:
    name = quote(posixpath.basename(entry.path)[:NAME_CHARACTERS_MAX], safe="")
    return [
        # A signed URL may share the API's origin, where a browser must never run a page that the guest wrote.
        (b"content-type", b"application/octet-stream"),
        (b"x-content-type-options", b"nosniff"),
        (b"content-disposition", f"inline; filename*=utf-8''{name}".encode()),
        (b"last-modified", modified.encode()),
    ]
