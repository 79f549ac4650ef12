"""A client for one repository of an OCI registry. `snapshot_artifact` adds pushing.

Its errors never quote what a host answered, since the caller may have named one that is no registry.
"""

import re
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from typing import TypeVar

import httpx
import msgspec
import trio

from agentenv.errors import AgentEnvError, Damaged, Forbidden, Invalid, Unavailable
from agentenv.images import challenges, oci
from agentenv.images.credentials import IDENTITY_TOKEN, Credentials, stored_for
from agentenv.images.hosts import Hosts
from agentenv.images.reference import DOCKER_HUB, Reference
from agentenv.images.settings import ResolverConfig

RETRY_SECONDS = (0.2, 1, 3)
RETRY_AFTER_SECONDS_MAX = 30
HEADWAY_BYTES = 1 << 20  # A download that gets this much further has all its retries again.
REDIRECTS_MAX = 10
DOCUMENT_SECONDS_MAX = 120
DOCUMENTS_MAX = 30_000
DOCUMENTS_BYTES_MAX = 64 << 20

_ACCEPT = {"Accept": ", ".join(oci.MANIFEST_TYPES)}

T = TypeVar("T")


class Refused(Invalid):
    """The registry has said no, so this is no outage."""


class WrongMethod(Refused):
    pass


class Missing(Refused):
    pass


class _Passing(Exception):
    """A failure that may be over in a moment."""

    def __init__(self, cause: str, wait_seconds: float = 0) -> None:
        super().__init__(cause)
        self.wait_seconds = wait_seconds


class _Token(msgspec.Struct, frozen=True):
    token: str = ""
    access_token: str = ""


class Documents:
    """The latest manifests and configs, by repository and digest."""

    def __init__(self) -> None:
        self._kept: dict[str, bytes] = {}
        self._bytes = 0

    def get(self, key: str) -> bytes | None:
        return self._kept.get(key)

    def put(self, key: str, content: bytes) -> None:
        self._bytes += len(content) - len(self._kept.pop(key, b""))
        self._kept[key] = content
        while self._bytes > DOCUMENTS_BYTES_MAX or len(self._kept) > DOCUMENTS_MAX:
            self._bytes -= len(self._kept.pop(next(iter(self._kept))))


@asynccontextmanager
async def open_image(
    reference: Reference, config: ResolverConfig, credentials: Credentials | None, documents: Documents
) -> AsyncIterator[tuple["Repository", oci.Image]]:
    async with open_manifest(reference, config, credentials, documents) as (repository, manifest):
        yield repository, await oci.load(repository, manifest)


@asynccontextmanager
async def open_manifest(
    reference: Reference, config: ResolverConfig, credentials: Credentials | None, documents: Documents
) -> AsyncIterator[tuple["Repository", bytes]]:
    """A caller's credentials go only to the first registry that a short name leads to."""
    failures: list[AgentEnvError] = []
    for candidate in reference.candidates(config):
        async with aclosing(Repository(candidate, config, None if failures else credentials, documents)) as repository:
            try:
                manifest = await repository.manifest()
            except Refused as error:  # Not an outage: then another registry's image of that name must not stand in.
                failures.append(error)
                continue
            yield repository, manifest
            return
    raise Invalid("; ".join(map(str, failures)))


class Repository:
    """An `oci.Source`."""

    verb, scope = "pull", "pull"  # What errors say that it does, and what its tokens are for.
    odd_refusal = "the image, or a part of it, was not found"  # For any other status, which must not be given away.

    def __init__(
        self, reference: Reference, config: ResolverConfig, credentials: Credentials | None, documents: Documents
    ) -> None:
        self.reference = reference
        self._hosts, self._config, self._credentials = Hosts(config.insecure_registries), config, credentials
        self._documents = documents
        host = "registry-1.docker.io" if reference.registry == DOCKER_HUB else reference.registry
        try:
            self._base = httpx.URL(f"https://{host}/v2/{reference.repository}/")
        except httpx.InvalidURL:
            raise Invalid(f"{host} is no host name or address") from None
        self._has_answered = False
        self._authorizations: dict[tuple[str, bytes], dict[str, str]] = {}  # Each host gets only its own.
        self._challenges: dict[tuple[str, bytes], dict[str, str]] = {}

    async def aclose(self) -> None:
        await self._hosts.aclose()

    async def manifest(self) -> bytes:
        """The registry is always asked, since it decides who may pull. But a HEAD is free of its rate limit."""
        reference = self.reference
        path, digest = f"manifests/{reference.digest or reference.tag}", ""
        with suppress(WrongMethod):
            digest = (await self._headers("HEAD", path, _ACCEPT)).get("Docker-Content-Digest", "")
        content = await self._document(path, digest)
        if reference.digest and oci.digest_of(content) != reference.digest:
            raise Invalid(f"the manifest of {reference} does not match that digest")
        return content

    async def document(self, descriptor: oci.Descriptor) -> bytes:
        kind = "manifests" if descriptor.media_type in oci.MANIFEST_TYPES else "blobs"
        return await self._document(f"{kind}/{descriptor.digest}", descriptor.digest)

    async def read(self, layer: oci.Layer) -> AsyncGenerator[bytes, None]:
        """A download that is cut goes on where it was."""
        received, pauses = 0, iter(RETRY_SECONDS)
        while received < layer.size:
            before = received
            wanted = {"Range": f"bytes={received}-"} if received else {}
            response = await self._retrying(partial(self._request, "GET", f"blobs/{layer.blob}", wanted))
            position = received if response.status_code == 206 else 0
            try:
                async with aclosing(response):
                    async for chunk in response.aiter_raw():
                        position += len(chunk)
                        if position > layer.size:
                            raise Invalid(f"layer {layer.blob} is larger than its manifest says")
                        if position > received:
                            yield chunk[received - position :]
                            received = position
                return
            except httpx.TransportError:
                if received - before >= HEADWAY_BYTES:
                    pauses = iter(RETRY_SECONDS)
                if (pause := next(pauses, None)) is None:
                    raise Unavailable(f"{self.reference.registry} keeps cutting off layer {layer.blob}") from None
                await trio.sleep(pause)

    async def read_range(self, digest: str, offset: int, size: int) -> bytes:
        """Of a blob that a layer depends on, so it is damage if the registry lacks it."""

        async def attempt() -> bytes:
            wanted, data = {"Range": f"bytes={offset}-{offset + size - 1}"}, bytearray()
            async with aclosing(await self._request("GET", f"blobs/{digest}", wanted)) as response:
                if offset and not response.headers.get("Content-Range", "").startswith(f"bytes {offset}-"):
                    raise Damaged(f"{self.reference.registry} does not answer range requests")
                async for piece in response.aiter_raw():
                    data += piece
                    if len(data) > size:
                        break
            return bytes(data[:size])

        try:
            return await self._retrying(attempt)
        except Missing:
            raise Damaged(f"{self.reference} lacks the blob, or a part of it") from None

    def origin(self, layer: oci.Layer) -> str:
        return f"{self.reference.registry}/{self.reference.repository}@{layer.blob}"

    async def grants(self, layer: oci.Layer, origins: tuple[str, ...]) -> bool:
        """A registry that has once delivered the blob is believed when it says who else may have it."""
        if self.origin(layer) in origins:
            return True
        if not any(each.startswith(f"{self.reference.registry}/") and each.endswith(layer.blob) for each in origins):
            return False
        try:  # Not a HEAD, which ECR Public refuses for blobs, as do stores whose signed URLs are for a GET.
            await self._headers("GET", f"blobs/{layer.blob}", {"Range": "bytes=0-0"})
        except Invalid:
            return False
        return True

    async def _retrying(self, attempt: Callable[[], Awaitable[T]], seconds: float = 0) -> T:
        for pause in (*RETRY_SECONDS, None):
            try:
                with trio.fail_after(seconds or DOCUMENT_SECONDS_MAX):
                    return await attempt()
            except (httpx.TransportError, trio.TooSlowError) as error:
                failure = _Passing(_cause(error))
            except httpx.InvalidURL:
                raise Invalid(f"cannot {self.verb} {self.reference}: the registry names a malformed URL") from None
            except _Passing as error:
                failure = error
            if pause:
                await trio.sleep(max(pause, failure.wait_seconds))
        raise Unavailable(f"cannot {self.verb} {self.reference}: {failure}")

    async def _headers(self, method: str, path: str, headers: dict[str, str]) -> httpx.Headers:
        async with aclosing(await self._retrying(partial(self._request, method, path, headers))) as response:
            return response.headers

    async def _document(self, path: str, digest: str) -> bytes:
        async def download() -> bytes:
            return await _body(await self._request("GET", path, _ACCEPT))

        prefix = f"{self.reference.registry}/{self.reference.repository}@"
        content = self._documents.get(prefix + digest) or await self._retrying(download)
        self._documents.put(prefix + oci.digest_of(content), content)
        return content

    async def _request(
        self, method: str, path: str, headers: dict[str, str], body: bytes | None = None
    ) -> httpx.Response:
        return (await self._located_request(method, path, headers, body))[0]

    async def _located_request(
        self, method: str, path: str, headers: dict[str, str], body: bytes | None = None
    ) -> tuple[httpx.Response, httpx.URL]:
        """With the URL that answered in the end."""
        response, url = await self._follow(method, path, headers, body)
        if response.status_code == 401:  # Also when a token has expired.
            await response.aclose()
            await self._authorize(url, response.headers.get("WWW-Authenticate", ""))
            response, url = await self._follow(method, path, headers, body)
        return await self._successful(response), url

    async def _follow(
        self, method: str, path: str, headers: dict[str, str], body: bytes | None
    ) -> tuple[httpx.Response, httpx.URL]:
        url = self._base.join(path)
        for _ in range(REDIRECTS_MAX):
            try:
                response = await self._hosts.send(method, url, headers | self._authorization(url), content=body)
            except httpx.ConnectError:
                if self._has_answered or url.scheme == "http" or not await self._hosts.allows_plain_http(url):
                    raise
                self._base = self._base.copy_with(scheme="http")
                url = self._base.join(path)
                continue
            self._has_answered = True
            if not response.has_redirect_location:
                return response, url
            await response.aclose()
            url = url.join(response.headers["Location"])
            if method not in ("GET", "HEAD"):
                await self._check_writes_to(url)
        raise Invalid(f"cannot {self.verb} {self.reference}: over {REDIRECTS_MAX} redirects")

    async def _check_writes_to(self, url: httpx.URL) -> None:
        """A registry may pass an upload on, but must not make this server write to its neighbours."""
        if url.netloc != self._base.netloc and not await self._hosts.is_public(url):
            raise Forbidden(
                f"cannot {self.verb} {self.reference}: the upload is sent to another host, and no public one"
            )

    def _authorization(self, url: httpx.URL) -> dict[str, str]:
        return self._authorizations.get(_site(url), {})

    async def _login(self) -> Credentials | None:
        return self._credentials or await stored_for(self.reference.registry, self._config.docker_config)

    async def _authorize(self, url: httpx.URL, header: str) -> None:
        """A registry that another has redirected to, as vanity names do, is used anonymously."""
        site = _site(url)
        is_own = site == _site(self._base)
        credentials = await self._login() if is_own else None
        # Harbor names its token service only to a request that has no token, and so not once one has expired.
        if challenge := challenges.bearer(header) or self._challenges.get(site):
            self._challenges[site] = challenge
            scope = {"scope": f"repository:{self.reference.repository}:{self.scope}"} if is_own else {}
            self._authorizations[site] = {
                "Authorization": f"Bearer {await self._token(challenge | scope, credentials)}"
            }
        elif credentials:
            self._authorizations[site] = {"Authorization": credentials.basic()}

    async def _token(self, challenge: dict[str, str], credentials: Credentials | None) -> str:
        realm = httpx.URL(challenge["realm"])
        wanted = {name: value for name, value in challenge.items() if name in {"service", "scope"}}
        if credentials and credentials.username == IDENTITY_TOKEN:
            grant = {"grant_type": "refresh_token", "refresh_token": credentials.password, "client_id": "agentenv"}
            response = await self._hosts.send("POST", realm, {}, wanted | grant)
        else:
            headers = {"Authorization": credentials.basic()} if credentials else {}
            response = await self._hosts.send("GET", realm.copy_merge_params(wanted), headers)
        reply = oci.decode(await _body(await self._successful(response)), _Token, "the registry's token")
        if not re.fullmatch("[!-~]+", token := reply.token or reply.access_token):
            raise Refused(f"cannot {self.verb} {self.reference}: the registry gave no token")
        return token

    async def _successful(self, response: httpx.Response) -> httpx.Response:
        if response.is_success:
            return response
        await response.aclose()
        status, after = response.status_code, response.headers.get("Retry-After", "")
        if status in (408, 429) or status >= 500:
            seconds = min(int(after), RETRY_AFTER_SECONDS_MAX) if re.fullmatch("[0-9]{1,9}", after) else 0
            raise _Passing("the registry's rate limit is reached" if status == 429 else "the registry fails", seconds)
        if status in (401, 403):
            raise Refused(f"cannot {self.verb} {self.reference}: access is denied; check the name and the credentials")
        if status == 405:
            raise WrongMethod(f"cannot {self.verb} {self.reference}: the registry does not allow that request")
        if status in (404, 416):
            raise Missing(f"cannot {self.verb} {self.reference}: the image, or a part of it, was not found")
        raise Refused(f"cannot {self.verb} {self.reference}: {self.odd_refusal}")


def _site(url: httpx.URL) -> tuple[str, bytes]:
    return url.scheme, url.netloc


def _cause(error: BaseException | None) -> str:
    """A closed port and another protocol read the same."""
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return "its certificate is not trusted" if error else "no registry answers there"


async def _body(response: httpx.Response) -> bytes:
    content = bytearray()
    async with aclosing(response):
        async for chunk in response.aiter_raw():
            content += chunk
            if len(content) > oci.DOCUMENT_BYTES_MAX:
                raise Invalid(f"the registry sent a document over the limit of {oci.DOCUMENT_BYTES_MAX} bytes")
    return bytes(content)
