"""A small internet for tests, with no way out, and a stand-in for a guest.

`open_internet` makes this process's network namespace the "host": it gains an address and a default route into a
second namespace that holds the servers. Every address there serves HTTP, HTTPS and echo, and records what reached it.
"""

import json
import os
import select
import socket
import socketserver
import ssl
import subprocess
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import trio
from dnslib import CNAME, QTYPE, RCODE, RR, A, DNSRecord

from agentenv.net.certificates import Authority
from agentenv.net.settings import DnsConfig, EgressConfig, NetworkConfig
from agentenv.net.slot import (
    GATEWAY_ADDRESS,
    GUEST_ADDRESS,
    GUEST_MAC,
    PREFIX_LENGTH,
    Slot,
    inside,
    new_namespace,
    open_tap,
)

HOST = "192.0.2.1"  # The host's own public address.
RESOLVER = "192.0.2.53"
OTHER_RESOLVER = "203.0.113.53"
GOOD = "198.51.100.10"
OTHER = "203.0.113.20"
PRIVATE = "10.99.0.5"

HTTP_PORTS = (80, 8080)
HTTPS_PORT = 443
ECHO_PORT = 7  # TCP and UDP.

ZONE = {
    "good.test": [GOOD],
    "api.good.test": [GOOD],
    "neighbour.test": [GOOD],  # Shares a server, as on a CDN.
    "uncertified.test": [GOOD],
    "other.test": [OTHER],
    "www.other.test": [OTHER],
    "private.good.test": [PRIVATE],
    "host.good.test": [HOST],
    "many.test": [f"198.51.100.{number}" for number in range(100, 160)],  # Too long for a datagram.
}
ALIASES = {"alias.test": "other.test"}

_LINK = "internet0"
_POLL_SECONDS = 0.01


@dataclass
class Request:
    address: str  # Of the server that got it.
    client: str
    path: str
    headers: dict[str, str]  # With lower-case names.
    body: bytes


@dataclass
class Internet:
    net_fd: int
    ca_file: Path  # Signs the HTTPS servers' certificate.
    requests: list[Request] = field(default_factory=list)
    queries: list[tuple[str, str]] = field(default_factory=list)  # The resolver's address, and the name.
    datagrams: list[bytes] = field(default_factory=list)

    def config(self, **egress: object) -> NetworkConfig:
        return NetworkConfig(EgressConfig(upstream_ca_file=str(self.ca_file), **egress), DnsConfig((RESOLVER,)))

    def toml(self, *openings: str) -> str:
        """The same for a server's config file."""
        egress = f'upstream_ca_file = "{self.ca_file}"\nopenings = {json.dumps(openings)}'
        return f'[network.egress]\n{egress}\n[network.dns]\nresolvers = ["{RESOLVER}"]\n'

    def forget(self) -> None:
        for seen in (self.requests, self.queries, self.datagrams):
            seen.clear()


@contextmanager
def open_internet(directory: Path) -> Iterator[Internet]:
    if "scope global" in ip("address show") or ip("route show default"):
        raise RuntimeError("the test internet needs a network namespace of its own: run under `unshare --net`")
    authority = Authority(directory)
    internet = Internet(new_namespace(), directory / "internet-ca.pem")
    internet.ca_file.write_bytes(authority.pem)
    tls = authority.server_context([name for name in ZONE if name != "uncertified.test"])
    with ExitStack() as stack:
        stack.callback(os.close, internet.net_fd)
        ip(f"link add {_LINK} type veth peer name wan netns /proc/{os.getpid()}/fd/{internet.net_fd}")
        stack.callback(ip, f"link del {_LINK}")
        ip("link set lo up", f"link set {_LINK} up", f"addr add {HOST}/24 dev {_LINK}")
        ip(f"route add default via {RESOLVER}")
        with inside(internet.net_fd):
            ip("link set lo up", "link set wan up", f"addr add {RESOLVER}/24 dev wan")
            ip(*(f"addr add {address} dev lo" for address in (OTHER_RESOLVER, GOOD, OTHER, PRIVATE)))
            servers = [_Tcp(("", port), _Http) for port in HTTP_PORTS]
            servers += [_Tcp(("", HTTPS_PORT), _Http, tls), _Tcp(("", ECHO_PORT), _Echo)]
            servers += [socketserver.UDPServer((address, ECHO_PORT), _EchoDatagram) for address in (GOOD, OTHER)]
            for address in (RESOLVER, OTHER_RESOLVER):
                servers += [socketserver.UDPServer((address, 53), _DnsDatagram), _Tcp((address, 53), _DnsStream)]
        for server in servers:
            stack.enter_context(_serving(server, internet))
        yield internet


@contextmanager
def http_server_on_host(internet: Internet, address: str) -> Iterator[int]:
    """Serve on a free port of the host, and yield the port."""
    with _serving(_Tcp((address, 0), _Http), internet) as server:
        yield server.server_address[1]


@contextmanager
def resolver_on_host(internet: Internet, address: str) -> Iterator[None]:
    with _serving(socketserver.UDPServer((address, 53), _DnsDatagram), internet):
        yield


def ip(*commands: str) -> str:
    """Run `ip` commands in this thread's namespace."""
    script = "\n".join(commands)
    return subprocess.run(["ip", "-batch", "-"], input=script, text=True, check=True, stdout=subprocess.PIPE).stdout


@contextmanager
def _serving(server: socketserver.BaseServer, internet: Internet) -> Iterator[socketserver.BaseServer]:
    server.internet = internet
    with server:
        threading.Thread(target=server.serve_forever, args=(_POLL_SECONDS,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Tcp(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    request_queue_size = 512

    def __init__(self, address: tuple[str, int], handler: type, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(address, handler)
        self._tls = tls

    def finish_request(self, request: socket.socket, client: tuple[str, int]) -> None:
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError), self._tls.wrap_socket(request, server_side=True) if self._tls else request as sock:
            super().finish_request(sock, client)


class _Http(BaseHTTPRequestHandler):
    """Answers with its own address, and never with the request's headers. `/bytes/N` gives N bytes."""

    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        headers = {name.lower(): ", ".join(self.headers.get_all(name)) for name in self.headers}
        address = self.connection.getsockname()[0]
        body = self.rfile.read(int(headers.get("content-length", 0)))
        self.server.internet.requests.append(Request(address, self.client_address[0], self.path, headers, body))
        if "upgrade" in headers:
            self.wfile.write(b"HTTP/1.1 101 Switching\r\nUpgrade: %s\r\n\r\n" % headers["upgrade"].encode())
            _echo(self.connection)
            return
        is_bulk = self.path.startswith("/bytes/")
        answer = bytes(int(self.path.removeprefix("/bytes/"))) if is_bulk else json.dumps(address).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_POST = do_TRACE = do_GET

    def log_message(self, *_: object) -> None:
        pass


def _echo(sock: socket.socket) -> None:
    while data := sock.recv(65536):
        sock.sendall(data)


class _Echo(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        _echo(self.request)


class _EchoDatagram(socketserver.DatagramRequestHandler):
    def handle(self) -> None:
        self.server.internet.datagrams.append(self.packet)
        self.wfile.write(self.packet)


class _DnsDatagram(socketserver.DatagramRequestHandler):
    def handle(self) -> None:
        reply = _answer(self.server, self.packet)
        self.wfile.write(reply.pack() if len(reply.pack()) <= 512 else reply.truncate().pack())


class _DnsStream(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        reply = _answer(self.server, self.rfile.read(int.from_bytes(self.rfile.read(2)))).pack()
        self.wfile.write(len(reply).to_bytes(2) + reply)


def _answer(server: socketserver.BaseServer, message: bytes) -> DNSRecord:
    query = DNSRecord.parse(message)
    name, reply = str(query.q.qname).removesuffix("."), query.reply()
    server.internet.queries.append((server.server_address[0], name))
    if target := ALIASES.get(name):
        reply.add_answer(RR(name, QTYPE.CNAME, rdata=CNAME(target)))
        name = target
    if name not in ZONE:
        reply.header.rcode = RCODE.NXDOMAIN
    elif query.q.qtype == QTYPE.A:
        reply.add_answer(*(RR(name, rdata=A(address), ttl=60) for address in ZONE[name]))
    return reply


@dataclass
class StandIn:
    """A namespace that plays the guest: a kernel with the guest's address, wired to a slot's tap."""

    net_fd: int

    def socket(self, kind: int = socket.SOCK_STREAM) -> trio.socket.SocketType:
        with inside(self.net_fd):
            return trio.socket.socket(socket.AF_INET, kind)

    async def connect(self, address: str, port: int) -> trio.SocketStream:
        sock = self.socket()
        try:
            await sock.connect((address, port))
        except BaseException:
            sock.close()
            raise
        return trio.SocketStream(sock)

    async def ask(self, message: bytes, address: str, port: int) -> bytes:
        """Send a datagram and wait for one."""
        with self.socket(socket.SOCK_DGRAM) as sock:
            await sock.connect((address, port))
            await sock.send(message)
            return await sock.recv(65536)

    async def resolve(self, name: str, resolver: str = GATEWAY_ADDRESS, kind: str = "A") -> list[str]:
        reply = DNSRecord.parse(await self.ask(DNSRecord.question(name, kind).pack(), resolver, 53))
        return [str(record.rdata) for record in reply.rr if record.rtype == QTYPE.A]


@contextmanager
def stand_in(slot: Slot) -> Iterator[StandIn]:
    """Carry frames between a slot's tap and a tap of the stand-in's, as a VMM would."""
    with ExitStack() as stack:

        def owned(fd: int) -> int:
            stack.callback(os.close, fd)
            return fd

        guest, slot_tap, stop = StandIn(owned(new_namespace())), owned(os.dup(slot.tap_fd)), owned(os.eventfd(0))
        with inside(guest.net_fd):
            guest_tap = owned(open_tap("eth0"))
            configure_guest_link("eth0")
        carrier = threading.Thread(target=_carry, args=({slot_tap: guest_tap, guest_tap: slot_tap}, stop))
        carrier.start()
        stack.callback(carrier.join)
        stack.callback(os.eventfd_write, stop, 1)
        yield guest


def configure_guest_link(name: str) -> None:
    address = f"addr add {GUEST_ADDRESS}/{PREFIX_LENGTH} dev {name}"
    ip(f"link set {name} address {GUEST_MAC} up", address, f"route add default via {GATEWAY_ADDRESS}")


def _carry(peers: dict[int, int], stop: int) -> None:
    poll = select.poll()
    for fd in (*peers, stop):
        poll.register(fd, select.POLLIN)
    while stop not in (ready := dict(poll.poll())):
        for fd in ready:
            os.write(peers[fd], os.read(fd, 1 << 17))
