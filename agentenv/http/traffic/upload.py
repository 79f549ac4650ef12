"""`POST /files`: one file as the body, or several in a form. Either may be gzipped."""

import posixpath
import zlib
from collections.abc import Awaitable, Callable
from contextlib import closing

import msgspec
import trio
from python_multipart.multipart import parse_options_header

from agentenv.errors import Invalid, TooLarge
from agentenv.guest import wire
from agentenv.http.traffic.exchange import Exchange
from agentenv.http.traffic.failures import WrongMediaType
from agentenv.http.traffic.guest import WINDOW_REQUESTS_MAX, Window
from agentenv.http.traffic.multipart import FileStart, Form
from agentenv.vmm.channel import Channel, Pending

REPLY_BYTES_MAX = 16 * 1024 * 1024  # It lists every file: about 150,000 usual ones.
METADATA_BYTES_MAX = 4096

_METADATA_HEADER = b"x-metadata-"
_ATTRIBUTE_PREFIX = "user.e2b."  # E2B counts it against the limit.
_INFLATED_BYTES = 128 * 1024  # At a time, however little input that takes.
_GZIP = 16 + zlib.MAX_WBITS

Read = Callable[[], Awaitable[bytes]]


async def upload(exchange: Exchange, channel: Channel) -> None:
    path = exchange.query.get("path")
    media_type, options = parse_options_header(exchange.header(b"content-type"))
    read = _body(exchange)
    with closing(Writer(channel, exchange.query.get("username"), _metadata(exchange))) as writer:
        if media_type == b"multipart/form-data":
            await _write_form(read, Form(options.get(b"boundary", b"")), path, writer)
        elif media_type == b"application/octet-stream":
            await writer.begin_file(path)
            while data := await read():
                await writer.write(data)
        else:
            raise Invalid("an upload's Content-Type must be multipart/form-data or application/octet-stream")
        written = await writer.finish()
    await exchange.reply_json(200, written)


async def _write_form(read: Read, form: Form, path: str | None, writer: "Writer") -> None:
    while data := await read():
        for event in form.feed(data):
            if not isinstance(event, FileStart):
                await writer.write(event)
            elif path and writer.file_count:
                raise Invalid("the form holds several files, but the query parameter `path` names one")
            else:
                await writer.begin_file(path or event.name)
    form.finish()


class Writer:
    """Writes files one after another, in whole chunks, without waiting for the guest in between."""

    def __init__(self, channel: Channel, user: str | None, metadata: dict[str, str]) -> None:
        self._channel = channel
        self._user = user
        self._metadata = metadata
        self._window = Window(channel)
        self._handle: wire.Handle | None = None
        self._buffer = bytearray()
        self._written: list[object] = []
        self._reply_bytes = 0
        self._opened: list[Pending[wire.Entry]] = []
        self.file_count = 0

    async def begin_file(self, path: str | None) -> None:
        if not path:
            raise Invalid("the file has no name: give the query parameter `path`")
        await self._end_file()
        if len(self._opened) == WINDOW_REQUESTS_MAX:
            await self._note_written(self._opened.pop(0))
        self.file_count += 1
        self._handle = self._channel.new_handle()
        opened = self._channel.ask(wire.OpenWrite(self._handle, path, self._user, self._metadata), wire.Entry)
        self._opened.append(opened)
        await self._window.add(opened)

    async def write(self, data: bytes) -> None:
        self._buffer += data
        while len(self._buffer) >= wire.CHUNK_BYTES_MAX:
            await self._write_chunk()

    async def finish(self) -> list[object]:
        """Return what the reply says of each file."""
        await self._end_file()
        await self._window.drain()
        for opened in self._opened:
            await self._note_written(opened)
        return self._written

    def close(self) -> None:
        if self._handle is not None:
            self._channel.tell(wire.Close(self._handle))
            self._handle = None

    async def _end_file(self) -> None:
        if self._buffer:
            await self._write_chunk()
        self.close()

    async def _write_chunk(self) -> None:
        assert self._handle is not None
        chunk = bytes(memoryview(self._buffer)[: wire.CHUNK_BYTES_MAX])
        del self._buffer[: len(chunk)]
        await self._window.write(self._handle, chunk)

    async def _note_written(self, opened: Pending[wire.Entry]) -> None:
        entry = await opened.answer()
        described = {"name": posixpath.basename(entry.path), "path": entry.path, "type": "file"}
        encoded = msgspec.json.encode({**described, "metadata": entry.metadata} if entry.metadata else described)
        self._reply_bytes += len(encoded)
        if self._reply_bytes > REPLY_BYTES_MAX:
            raise TooLarge(f"the list of uploaded files is over the limit of {REPLY_BYTES_MAX} bytes; send fewer")
        self._written.append(msgspec.Raw(encoded))


class Gunzip:
    def __init__(self, read: Read) -> None:
        self._read = read
        self._inflater = zlib.decompressobj(_GZIP)

    async def read(self) -> bytes:
        while True:
            await trio.lowlevel.checkpoint()  # A few bytes of input may be a great deal of work.
            inflater = self._inflater
            data = (inflater.unused_data if inflater.eof else inflater.unconsumed_tail) or await self._read()
            if inflater.eof:
                if not data:
                    return b""
                inflater = self._inflater = zlib.decompressobj(_GZIP)  # Gzip streams may be joined end to end.
            try:
                inflated = inflater.decompress(data, _INFLATED_BYTES)
            except zlib.error as error:
                raise Invalid(f"the body is not valid gzip: {error}") from None
            if inflated:
                return inflated
            if not data:
                raise Invalid("the gzipped body is cut short")


def _body(exchange: Exchange) -> Read:
    encoding = exchange.header(b"content-encoding").lower()
    if encoding not in ("", "identity", "gzip"):
        raise WrongMediaType("an upload's Content-Encoding must be gzip, or absent")
    return Gunzip(exchange.read_in_time).read if encoding == "gzip" else exchange.read_in_time


def _metadata(exchange: Exchange) -> dict[str, str]:
    metadata = {
        name.removeprefix(_METADATA_HEADER).decode("latin-1"): value.decode(errors="replace")
        for name, value in exchange.headers.items()
        if name.startswith(_METADATA_HEADER)
    }
    if sum(len(f"{_ATTRIBUTE_PREFIX}{key}{value}".encode()) for key, value in metadata.items()) > METADATA_BYTES_MAX:
        raise Invalid(f"the file's metadata is over the limit of {METADATA_BYTES_MAX} bytes")
    return metadata
