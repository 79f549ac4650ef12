"""A slot's resolver. A query leaves the host only for a name that the policy permits, and only as a name and a type."""

import re
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import trio
from dnslib import CLASS, OPCODE, QTYPE, RCODE, DNSError, DNSHeader, DNSLabel, DNSQuestion, DNSRecord

from agentenv.net.access import Access
from agentenv.net.matching import parse_name
from agentenv.net.settings import DNS_PORT, split_port
from agentenv.net.sockets import Quota, connect, contained, receive_exactly

UDP_MESSAGE_BYTES_MAX = 512  # Also bounds a query over TCP: a name is at most half of it.
TCP_RESPONSE_BYTES_MAX = 16384
RECORDS_MAX = 64
QUERIES_PER_CONNECTION_MAX = 8
UPSTREAM_SECONDS_MAX = 2  # For each resolver in turn.
CONNECTION_SECONDS_MAX = 15

RESOLV_CONF = Path("/etc/resolv.conf")


class Resolver:
    def __init__(self, net_fd: int, configured: tuple[str, ...], access: Callable[[], Access]) -> None:
        self._net_fd = net_fd
        self._configured = configured
        self._access = access

    async def addresses(self, name: str) -> list[str]:
        response = await self._look_up(name, QTYPE.A)
        records = response.rr if response else []
        return [str(record.rdata) for record in records if record.rtype == QTYPE.A and record.rdata]

    async def serve_datagrams(self, sock: trio.socket.SocketType, quota: Quota) -> None:
        async def serve(query: bytes, guest: tuple[str, int]) -> None:
            with contained(quota):
                if reply := await self._reply(query, UDP_MESSAGE_BYTES_MAX):
                    await sock.sendto(reply, guest)

        async with trio.open_nursery() as nursery:
            while True:
                query, guest = await sock.recvfrom(UDP_MESSAGE_BYTES_MAX)
                if quota.take():
                    nursery.start_soon(serve, query, guest)

    async def serve_stream(self, stream: trio.SocketStream) -> None:
        with trio.fail_after(CONNECTION_SECONDS_MAX):
            for _ in range(QUERIES_PER_CONNECTION_MAX):
                query = await _receive_message(stream, UDP_MESSAGE_BYTES_MAX)
                if not (reply := await self._reply(query, TCP_RESPONSE_BYTES_MAX)):
                    return
                await _send_message(stream, reply)

    async def _reply(self, message: bytes, bytes_max: int) -> bytes | None:
        query = _parse(message)
        if not query or query.header.qr or query.header.opcode != OPCODE.QUERY or len(query.questions) != 1:
            return None
        reply = DNSRecord(DNSHeader(id=query.header.id, qr=1, rd=query.header.rd, ra=1), q=query.q)
        name, access = _host_name(query.q.qname), self._access()
        if not name or query.q.qclass != CLASS.IN or not access.resolves(name) or access.dns_servers == ():
            reply.header.rcode = RCODE.NXDOMAIN  # On REFUSED, musl would wait out its whole timeout.
        elif query.q.qtype != QTYPE.AAAA:  # No IPv6 leaves a sandbox, so such an answer would only slow clients.
            response = await self._look_up(name, query.q.qtype)
            reply.header.rcode = response.header.rcode if response else RCODE.SERVFAIL
            reply.add_answer(*(response.rr if response else ()))
        try:
            while len(packed := reply.pack()) > bytes_max:
                del reply.rr[len(reply.rr) // 2 :]
                reply.header.tc = 1
        except DNSError:  # dnslib reads some oversized names that it cannot write.
            return None
        return bytes(packed)

    async def _look_up(self, name: str, kind: int) -> DNSRecord | None:
        """Ask each resolver in turn. An alias of a denied name does not exist."""
        query = DNSRecord(DNSHeader(id=secrets.randbits(16), rd=1), q=DNSQuestion(name, kind))
        own_servers = self._access().dns_servers
        for server in own_servers or self._configured or _system_resolvers():
            response = await _ask(server, query, self._net_fd if own_servers else None)
            if response and response.header.rcode in (RCODE.NOERROR, RCODE.NXDOMAIN):
                del response.rr[RECORDS_MAX:]
                owners = filter(None, (_host_name(record.rname) for record in response.rr))
                if any(self._access().denies_alias(name, owner) for owner in owners):
                    response.rr, response.header.rcode = [], RCODE.NXDOMAIN
                return response
        return None


def _system_resolvers() -> list[str]:
    """Read on each look-up, so that we follow the host from one network to the next."""
    text = RESOLV_CONF.read_text() if RESOLV_CONF.exists() else ""
    return re.findall(r"^nameserver\s+([^\s#;]+)", text, re.MULTILINE) or ["127.0.0.1"]


async def _ask(server: str, query: DNSRecord, net_fd: int | None) -> DNSRecord | None:
    address, port = split_port(server)
    try:
        with trio.fail_after(UPSTREAM_SECONDS_MAX):
            with await connect(address, port or DNS_PORT, socket.SOCK_DGRAM, net_fd) as sock:
                await sock.send(query.pack())
                message = await sock.recv(TCP_RESPONSE_BYTES_MAX)
            if _is_truncated(message):
                with await connect(address, port or DNS_PORT, socket.SOCK_STREAM, net_fd) as sock:
                    stream = trio.SocketStream(sock)
                    await _send_message(stream, query.pack())
                    message = await _receive_message(stream, TCP_RESPONSE_BYTES_MAX)
    except (OSError, trio.BrokenResourceError, trio.TooSlowError):
        return None
    response = _parse(message)
    return response if response and response.header.id == query.header.id and response.q == query.q else None


def _is_truncated(message: bytes) -> bool:
    return len(message) > 2 and bool(message[2] & 0x02)  # Such a message may end mid-record, and so not parse.


def _parse(message: bytes) -> DNSRecord | None:
    try:
        return DNSRecord.parse(message)
    except Exception:  # Bad input gets more than DNSError out of dnslib, RecursionError included.
        return None


def _host_name(label: DNSLabel) -> str | None:
    if any(b"." in part for part in label.label):
        return None
    return parse_name(b".".join(label.label).decode("latin-1"))


async def _send_message(stream: trio.SocketStream, message: bytes) -> None:
    await stream.send_all(len(message).to_bytes(2) + message)


async def _receive_message(stream: trio.SocketStream, bytes_max: int) -> bytes:
    """Return nothing if the stream ends first or the message is too long."""
    with suppress(EOFError):
        if (size := int.from_bytes(await receive_exactly(stream, 2))) <= bytes_max:
            return await receive_exactly(stream, size)
    return b""
