"""The two TLS sessions of a connection whose headers we change."""

import functools
import ssl
import time

import trio
from trio.abc import Stream

from agentenv.errors import Invalid
from agentenv.net.certificates import Authority

CERTIFICATES_CACHED_MAX = 256
CERTIFICATE_CACHE_SECONDS = 24 * 3600


class Interceptor:
    def __init__(self, authority: Authority, upstream_ca_file: str | None) -> None:
        """Blocks, to read the host's trust store."""
        self._authority = authority
        self._upstream_context = ssl.create_default_context()
        if upstream_ca_file:
            try:
                self._upstream_context.load_verify_locations(upstream_ca_file)
            except OSError as error:
                cause = "it holds no certificate in PEM" if isinstance(error, ssl.SSLError) else error.strerror
                raise Invalid(f"cannot use network.egress.upstream_ca_file {upstream_ca_file}: {cause}") from None
        self._guest_context = functools.lru_cache(CERTIFICATES_CACHED_MAX)(self._new_guest_context)

    async def accept(self, guest: Stream, name: str) -> Stream:
        context = self._guest_context(name, int(time.time() // CERTIFICATE_CACHE_SECONDS))
        stream = trio.SSLStream(guest, context, server_side=True, https_compatible=True)
        await stream.do_handshake()
        return stream

    async def connect(self, upstream: Stream, name: str) -> Stream:
        stream = trio.SSLStream(upstream, self._upstream_context, server_hostname=name, https_compatible=True)
        await stream.do_handshake()
        return stream

    def _new_guest_context(self, name: str, _period: int) -> ssl.SSLContext:
        context = self._authority.server_context([name])
        context.set_alpn_protocols(["http/1.1"])
        return context
