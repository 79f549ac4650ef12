"""Requests to the server, with the standard library's client: importing another would double the time to start."""

import http.client
import json
import select
import ssl
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from agentenv.cli import credentials
from agentenv.cli.failures import Failure, NotSent, Refused, Unreachable

CONNECT_SECONDS_MAX = 10
ANSWER_SECONDS_MAX = 120
CHUNK_BYTES = 256 * 1024
ERROR_BYTES_MAX = 16 * 1024
SANDBOX_ID_LENGTH = 20
MATCHES_SHOWN_MAX = 5

Json = Any
Query = Mapping[str, object]


class Api:
    """One connection, which is kept open. Each thread needs its own: see `another`."""

    def __init__(self, given: credentials.Credentials | None = None, headers: Mapping[str, str] | None = None) -> None:
        self._given, self._headers = given, headers

    @cached_property
    def credentials(self) -> credentials.Credentials:
        return self._given or credentials.find()

    def another(self, headers: Mapping[str, str] | None = None) -> "Api":
        """With `headers`, those are sent in place of the key."""
        return Api(self.credentials, headers or self._headers)

    def close(self) -> None:
        self._connection.close()

    def get(self, path: str, query: Query | None = None) -> Json:
        return self.call("GET", path, query=query)

    def post(self, path: str, body: Query | None = None, *, patient: bool = False) -> Json:
        return self.call("POST", path, body or {}, patient=patient)

    def call(
        self, method: str, path: str, body: Query | None = None, query: Query | None = None, *, patient: bool = False
    ) -> Json:
        """Fields that are None are left out. A `patient` call waits however long the server takes."""
        content = None if body is None else json.dumps(_given(body)).encode()
        with self.open(method, path, content, query, {"Content-Type": "application/json"}, patient=patient) as reply:
            return self.decode(reply)

    def pages(self, path: str, query: Query | None = None) -> list[Json]:
        found, token = [], None
        while True:
            with self.open("GET", path, query={**(query or {}), "nextToken": token}) as reply:
                found += self.decode(reply)
                if not (token := reply.getheader("X-Next-Token")):
                    return found

    @contextmanager
    def open(
        self,
        method: str,
        path: str,
        content: bytes | Iterable[bytes] | None = None,
        query: Query | None = None,
        headers: Mapping[str, str] | None = None,
        *,
        patient: bool = False,
    ) -> Iterator[http.client.HTTPResponse]:
        """Gives a reply that is a success. Read it with `chunks`, `decode` or `read`."""
        target = urlsplit(self.credentials.url).path + path
        if given := _given(query or {}):
            target += f"?{urlencode(given, errors='surrogateescape')}"
        headers = {**(self._headers or {"X-API-Key": self.credentials.key}), **(headers or {})}
        reply = None
        try:
            with self._reaching(NotSent):
                self._connect(None if patient else ANSWER_SECONDS_MAX)
            with self._reaching():
                with suppress(BrokenPipeError, ConnectionResetError):  # It may have refused a body part-way.
                    self._connection.request(method, target, content, headers)
                reply = self._connection.getresponse()
            if reply.status >= 300:
                raise self._refusal(reply)
            yield reply
        finally:
            if not (reply and reply.isclosed()):
                self._connection.close()

    def read(self, reply: http.client.HTTPResponse, size: int | None = None) -> bytes:
        with self._reaching():
            return reply.read(size)

    def chunks(self, reply: http.client.HTTPResponse) -> Iterator[bytes]:
        while chunk := self.read(reply, CHUNK_BYTES):
            yield chunk
        if reply.length:
            raise Unreachable(f"the reply from {self.credentials.url} was cut short")

    def decode(self, reply: http.client.HTTPResponse) -> Json:
        try:
            return json.loads(self.read(reply) or b"null")
        except ValueError:
            raise Failure(f"{self.credentials.url} does not answer as AgentENV does; check the address") from None

    def sandbox_id(self, prefix: str) -> str:
        """The one id that starts so."""
        prefix = prefix.lower()
        if not (prefix.isascii() and prefix.isalnum()):
            raise Failure(f"{prefix!r} is no sandbox id; `aenv ls` lists them")
        if len(prefix) >= SANDBOX_ID_LENGTH:
            return prefix
        return only_match(prefix, [each["sandboxID"] for each in self.pages("/v2/sandboxes")], "sandbox", "aenv ls")

    @cached_property
    def _connection(self) -> http.client.HTTPConnection:
        url = urlsplit(self.credentials.url)
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        return kind(url.netloc, timeout=CONNECT_SECONDS_MAX)

    def _connect(self, answer_seconds: float | None) -> None:
        connection = self._connection
        if connection.sock and select.select([connection.sock], [], [], 0)[0]:  # The server has hung up meanwhile.
            connection.close()
        if not connection.sock:
            connection.connect()
        connection.sock.settimeout(answer_seconds)

    @contextmanager
    def _reaching(self, kind: type[Unreachable] = Unreachable) -> Iterator[None]:
        url = self.credentials.url
        try:
            yield
        except ssl.SSLCertVerificationError as error:
            remedy = "for a private CA, set SSL_CERT_FILE to its ca.pem"
            raise Failure(f"cannot trust {url}: {error.verify_message}; {remedy}") from None
        except (OSError, http.client.HTTPException) as error:
            remedy = "check that the server runs, or choose another with `aenv auth`"
            raise kind(f"no answer from {url}: {getattr(error, 'strerror', '') or error}; {remedy}") from None

    def _refusal(self, reply: http.client.HTTPResponse) -> Refused:
        message = reply.reason
        with suppress(ValueError, KeyError, TypeError):
            message = json.loads(self.read(reply, ERROR_BYTES_MAX))["message"]
        if reply.status == 401 and not self._headers:
            message += f" (the key is from {self.credentials.source}; `aenv auth` saves another)"
        return Refused(reply.status, message)


def segment(text: str) -> str:
    """A user's word as one part of a path."""
    if text in ("", ".", ".."):
        raise Failure(f"{text!r} is no name or id")
    return quote(text, safe=":", errors="surrogateescape")


def only_match(prefix: str, ids: Iterable[str], noun: str, lister: str) -> str:
    matches = sorted({each for each in ids if prefix and each.startswith(prefix)})
    if not matches:
        raise Failure(f"no {noun} matches {prefix!r}; `{lister}` lists them")
    if len(matches) > 1 and prefix not in matches:
        some = ", ".join(matches[:MATCHES_SHOWN_MAX]) + ", ..." * (len(matches) > MATCHES_SHOWN_MAX)
        raise Failure(f"{prefix!r} matches more than one {noun} ({some}); give more of the id")
    return matches[0]


def _given(fields: Query) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}
