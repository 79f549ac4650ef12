"""Where a pull may connect.

The caller names the registry, and the registry names further hosts, for tokens and redirects. Those must be no nearer
to this machine than the registry is. Each name is resolved once, and the checked address is the one that is dialled.
"""

import enum
import functools
import ipaddress
import socket
import ssl
import urllib.request
from collections.abc import AsyncIterable, Collection

import httpx
import msgspec
import trio

from agentenv.errors import Forbidden
from agentenv.images.reference import registry_named

TIMEOUT = httpx.Timeout(60, connect=10)

# The metadata services that are not link-local: Alibaba's, Azure's, and those of AWS and Google over IPv6.
_METADATA = frozenset(map(ipaddress.ip_address, ("100.100.100.200", "168.63.129.16", "fd00:ec2::254", "fd20:ce::254")))


class Distance(enum.IntEnum):
    NEVER = 0  # Link-local addresses, clouds' metadata services, and what is no host at all.
    LOOPBACK = 1
    PRIVATE = 2
    PUBLIC = 3


def distance_of(text: str) -> Distance:
    address = ipaddress.ip_address(text)
    address = getattr(address, "ipv4_mapped", None) or address
    if address.is_link_local or address.is_multicast or address.is_unspecified or address in _METADATA:
        return Distance.NEVER
    return Distance.LOOPBACK if address.is_loopback else Distance.PUBLIC if address.is_global else Distance.PRIVATE


class _Host(msgspec.Struct, frozen=True):
    client: httpx.AsyncClient
    addresses: list[str]  # Empty if a proxy resolves the name.
    is_insecure: bool
    is_public: bool


class Hosts:
    """The connections of one pull. The first host that it is asked about is the registry."""

    def __init__(self, insecure: Collection[str]) -> None:
        self._insecure = set(map(registry_named, insecure))
        self._hosts: dict[bytes, _Host] = {}
        self._nearest: Distance | None = None

    async def aclose(self) -> None:
        for host in self._hosts.values():
            await host.client.aclose()

    async def is_public(self, url: httpx.URL) -> bool:
        return (await self._host(url)).is_public

    async def allows_plain_http(self, url: httpx.URL) -> bool:
        return (await self._host(url)).is_insecure

    async def send(
        self,
        method: str,
        url: httpx.URL,
        headers: dict[str, str],
        form: dict[str, str] | None = None,
        content: bytes | AsyncIterable[bytes] | None = None,
    ) -> httpx.Response:
        """The caller closes the response. Redirects are not followed."""
        host = await self._host(url)
        if url.scheme != "https" and not (url.scheme == "http" and host.is_insecure):
            raise Forbidden(f"{url.netloc.decode()} is not in insecure_registries, so only HTTPS may reach it")

        async def send_to(address: str) -> httpx.Response:
            request = host.client.build_request(
                method,
                url.copy_with(host=address, userinfo=b""),
                headers={"Host": url.netloc.decode(), "Accept-Encoding": "identity", **headers},
                data=form,
                content=content,
                extensions={"sni_hostname": url.host} if host.addresses else {},
            )
            request.headers.pop("Cookie", None)  # Harbor takes one for a browser's, and then wants a CSRF token.
            return await host.client.send(request, stream=True)

        for _ in host.addresses[1:]:
            try:
                return await send_to(host.addresses[0])
            except (httpx.ConnectError, httpx.ConnectTimeout):
                host.addresses.append(host.addresses.pop(0))
        return await send_to(host.addresses[0] if host.addresses else url.host)

    async def _host(self, url: httpx.URL) -> _Host:
        if url.netloc not in self._hosts:
            proxy = None if urllib.request.proxy_bypass(url.host) else urllib.request.getproxies().get("https")
            addresses = await _resolve(url.host, may_fail=bool(proxy))
            distances = set(map(distance_of, addresses)) or {Distance.PUBLIC}
            if min(distances) < (self._nearest or Distance.LOOPBACK):
                raise Forbidden(f"the pull leads to {url.host}, an address that it may not reach")
            self._nearest = self._nearest or max(distances)
            is_loopback = distances == {Distance.LOOPBACK}
            is_insecure = is_loopback or url.netloc.decode() in self._insecure
            proxy = None if is_loopback else proxy
            # A client for each host, or two names with one address would share a TLS connection.
            client = httpx.AsyncClient(verify=_tls(not is_insecure), proxy=proxy, trust_env=False, timeout=TIMEOUT)
            is_public = bool(addresses) and distances == {Distance.PUBLIC}
            # Another request may have got here first. A client that has sent nothing needs no closing.
            self._hosts.setdefault(url.netloc, _Host(client, [] if proxy else addresses, is_insecure, is_public))
        return self._hosts[url.netloc]


async def _resolve(name: str, *, may_fail: bool) -> list[str]:
    try:
        found = await trio.socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        if may_fail:
            return []
        raise httpx.ConnectError(f"the name {name} does not resolve") from None
    return list(dict.fromkeys(str(each[4][0]) for each in found))  # The resolver puts first what this host can reach.


@functools.cache
def _tls(verify: bool) -> ssl.SSLContext:
    return ssl.create_default_context() if verify else httpx.create_ssl_context(verify=False)
