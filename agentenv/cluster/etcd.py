"""As much of etcd's v3 API as the scheduler needs, through its JSON gateway. Keys are relative to the prefix."""

import base64
import ssl
from collections.abc import Sequence
from typing import Any, NamedTuple

import httpx
import msgspec
import trio

from agentenv.cluster_settings import EtcdConfig
from agentenv.errors import Invalid, Unavailable

REQUEST_SECONDS = 4
REQUESTS_AT_ONCE = 32

Operation = dict[str, Any]


class Entry(msgspec.Struct, frozen=True):
    key: bytes
    mod_revision: int
    value: bytes = b""
    lease: int = 0


class Range(msgspec.Struct, frozen=True):
    kvs: list[Entry] = []
    count: int = 0


class _Response(msgspec.Struct, frozen=True):
    response_range: Range | None = None


class _Header(msgspec.Struct, frozen=True):
    revision: int = 0


class _Reply(Range, frozen=True):
    header: _Header = _Header()
    succeeded: bool = False
    responses: list[_Response] = []
    lease: int = msgspec.field(name="ID", default=0)
    seconds: int = msgspec.field(name="TTL", default=0)
    result: "_Reply | None" = None


class Outcome(NamedTuple):
    succeeded: bool
    revision: int
    ranges: list[Range]  # Those that were asked for. After a failure, the key that was compared.


class Etcd:
    def __init__(self, config: EtcdConfig) -> None:
        try:
            tls = ssl.create_default_context(cafile=config.ca_file or None)
            if config.certificate_file:
                tls.load_cert_chain(config.certificate_file, config.key_file or None, password="")
        except OSError as error:
            raise Invalid(f"cannot use the certificates that [scheduler.etcd] names: {error}") from None
        # A client for each request at once: in one pool, every request costs the square of the idle connections.
        self._clients = [
            httpx.AsyncClient(verify=tls, timeout=REQUEST_SECONDS, trust_env=False) for _ in range(REQUESTS_AT_ONCE)
        ]
        self._idle, self._turns = list(self._clients), trio.Semaphore(REQUESTS_AT_ONCE)
        self._endpoints, self._prefix = list(config.endpoints), config.prefix

    def name_of(self, entry: Entry) -> str:
        return entry.key.decode().removeprefix(self._prefix)

    def put(self, key: str, value: bytes, lease: int = 0) -> Operation:
        return {"request_put": {"key": self._key(key), "value": value, "lease": str(lease)}}

    def delete(self, key: str) -> Operation:
        return {"request_delete_range": {"key": self._key(key)}}

    def count(self, folder: str) -> Operation:
        return {"request_range": self._folder(folder) | {"count_only": True}}

    async def get(self, key: str) -> Entry | None:
        return next(iter((await self._post("kv/range", {"key": self._key(key)})).kvs), None)

    async def list(self, folder: str, **options: object) -> Sequence[Entry]:
        return (await self._post("kv/range", self._folder(folder) | options)).kvs

    async def commit(self, *operations: Operation) -> None:
        await self._post("kv/txn", {"success": operations})

    async def commit_if(self, key: str, seen: Entry | None, *operations: Operation, absent: str = "") -> Outcome:
        """All of the operations if the key is still as it was seen and there is no key `absent`. Otherwise none."""
        revisions = {key: seen.mod_revision if seen else 0} | ({absent: 0} if absent else {})
        same = [{"key": self._key(name), "target": "MOD", "mod_revision": str(at)} for name, at in revisions.items()]
        otherwise = {"request_range": {"key": self._key(key)}}
        reply = await self._post("kv/txn", {"compare": same, "success": operations, "failure": [otherwise]})
        ranges = [each.response_range for each in reply.responses if each.response_range is not None]
        return Outcome(reply.succeeded, reply.header.revision, ranges)

    async def grant(self, seconds: int) -> int:
        return (await self._post("lease/grant", {"TTL": seconds})).lease

    async def renew(self, lease: int) -> int:
        """How many seconds it has now, which is 0 if it had run out."""
        result = (await self._post("lease/keepalive", {"ID": str(lease)})).result
        return result.seconds if result else 0

    async def aclose(self) -> None:
        for client in self._clients:
            await client.aclose()

    def _key(self, key: str) -> str:
        return base64.b64encode((self._prefix + key).encode()).decode()

    def _folder(self, folder: str) -> dict[str, object]:
        return {"key": self._key(f"{folder}/"), "range_end": self._key(f"{folder}0")}  # `0` follows `/`.

    async def _post(self, path: str, body: object) -> _Reply:
        causes = []
        for endpoint in list(self._endpoints):
            try:
                response = await self._send(f"{endpoint.rstrip('/')}/v3/{path}", msgspec.json.encode(body))
                if response.is_success:
                    return msgspec.json.decode(response.content, type=_Reply, strict=False)
                hint = "; start it with --enable-grpc-gateway" * response.text.startswith("404 page not found")
                causes.append(f"{endpoint}: {response.status_code} {response.text[:200].strip()}{hint}")
            except (httpx.HTTPError, ssl.SSLError, trio.TooSlowError, msgspec.DecodeError) as error:
                causes.append(f"{endpoint}: {str(error) or type(error).__name__}")
            self._endpoints.sort(key=endpoint.__eq__)
        raise Unavailable(f"etcd does not answer ({'; '.join(causes)})")

    async def _send(self, url: str, content: bytes) -> httpx.Response:
        with trio.fail_after(REQUEST_SECONDS):
            await self._turns.acquire()
        client = self._idle.pop()
        try:
            return await client.post(url, content=content)
        finally:
            self._idle.append(client)
            self._turns.release()
