"""Real packets, from a stand-in guest through a slot and the host to the test internet."""

import json
import os
import socket
import ssl
import subprocess
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path

import msgspec
import pytest
import structlog
import trio
import trio.testing
from dnslib import DNSRecord
from trio.abc import Stream

from agentenv.errors import Busy, Invalid
from agentenv.net import dns, firewall, network, nftables, proxy
from agentenv.net.host import network_name
from agentenv.net.network import Egress, Network, open_network
from agentenv.net.policy import Policy, Rule, Transform
from agentenv.net.settings import DnsConfig, InternalConfig, NetworkConfig
from agentenv.net.slot import GATEWAY_ADDRESS, GUEST_ADDRESS, UPLINK_NAME, Slot, adopt_slot, inside
from tests.internet import (
    ECHO_PORT,
    GOOD,
    HOST,
    OTHER,
    OTHER_RESOLVER,
    PRIVATE,
    RESOLVER,
    Internet,
    StandIn,
    http_server_on_host,
    ip,
    open_internet,
    resolver_on_host,
    stand_in,
)

ALL = ("0.0.0.0/0",)
OPEN = Policy()
ONLY_GOOD = Policy(allow_out=("Good.test", "*.good.TEST"), deny_out=ALL)
BEARER = (Rule(Transform({"Authorization": "Bearer ${e2b.secrets.token}"})),)
TEST_SECONDS_MAX = 10
SILENCE_SECONDS = 0.15  # Packets here take microseconds.


@pytest.fixture(scope="module")
def whole_internet(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Internet]:
    with open_internet(tmp_path_factory.mktemp("internet")) as internet:
        yield internet


@pytest.fixture
def internet(whole_internet: Internet) -> Iterator[Internet]:
    whole_internet.forget()
    with structlog.testing.capture_logs() as logs:
        yield whole_internet
    assert logs == []  # A bug in serving a guest is contained, and shows only here.


@dataclass
class Sandbox:
    network: Network
    slot: Slot
    guest: StandIn
    egress: Egress
    serving: trio.CancelScope
    secrets: dict[str, str]

    async def open(self, address: str, port: int = 80, sni: str | None = None, ca: bytes = b"") -> Stream:
        stream = await self.guest.connect(address, port)
        if port != 443:
            return stream
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if ca:
            context.load_verify_locations(cadata=ca.decode())
            context.verify_flags |= ssl.VERIFY_X509_STRICT
        else:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return trio.SSLStream(stream, context, server_hostname=sni, https_compatible=True)

    async def get(self, address: str, host: str | None = None, port: int = 80, ca: bytes = b"") -> str | int | None:
        """The address of the server that answered, or an error status, or None if the connection was refused."""
        try:
            async with await self.open(address, port, host, ca) as stream:
                status, body = await exchange(stream, request(host or address))
        except (ConnectionRefusedError, ConnectionResetError, trio.BrokenResourceError):
            return None
        return json.loads(body) if status == 200 else status


def request(host: str, *headers: str, line: str = "GET /", body: bytes = b"") -> bytes:
    return "\r\n".join([f"{line} HTTP/1.1", f"Host: {host}", *headers, "", ""]).encode() + body


async def exchange(stream: Stream, message: bytes) -> tuple[int, bytes]:
    await stream.send_all(message)
    data = bytearray()

    async def receive() -> None:
        if not (more := await stream.receive_some()):
            raise trio.BrokenResourceError
        data.extend(more)

    while b"\r\n\r\n" not in data:
        await receive()
    head = bytes(data).partition(b"\r\n\r\n")[0]
    size = int(head.partition(b"Content-Length: ")[2].partition(b"\r")[0] or 0)
    while len(data) < len(head) + 4 + size:
        await receive()
    return int(head.split()[1]), bytes(data[len(head) + 4 :])


async def echoes(stream: Stream) -> bool:
    try:
        await stream.send_all(b"\0ping")
        return await stream.receive_some() == b"\0ping"
    except trio.BrokenResourceError:
        return False


@asynccontextmanager
async def server(home: Path, config: NetworkConfig) -> AsyncIterator[Network]:
    with trio.fail_after(TEST_SECONDS_MAX):
        async with open_network(home, config) as opened:
            try:
                yield opened
            finally:
                with trio.CancelScope(shield=True):
                    await opened.remove()


@asynccontextmanager
async def sandbox_on(opened: Network, policy: Policy = OPEN) -> AsyncIterator[Sandbox]:
    secrets = {"token": "s3cret"}
    with closing(await opened.create_slot()) as slot, stand_in(slot) as guest:
        async with trio.open_nursery() as nursery:
            serving = trio.CancelScope()

            async def serve(task_status: trio.TaskStatus[Egress]) -> None:
                with serving:
                    await opened.serve(slot, policy, secrets.get, task_status=task_status)

            yield Sandbox(opened, slot, guest, await nursery.start(serve), serving, secrets)
            serving.cancel()


@pytest.fixture
def sandbox(tmp_path: Path, internet: Internet):
    @asynccontextmanager
    async def start(policy: Policy = OPEN, **egress: object) -> AsyncIterator[Sandbox]:
        async with server(tmp_path, internet.config(**egress)) as opened, sandbox_on(opened, policy) as box:
            yield box

    return start


def our_links(home: Path) -> list[str]:
    return [name for _, name in socket.if_nameindex() if name.startswith(network_name(home))]


# Addresses


async def test_by_default_a_guest_has_the_internet_and_dns(sandbox, internet: Internet) -> None:
    async with sandbox() as box:
        assert await box.guest.resolve("GOOD.test") == [GOOD]
        assert await box.guest.resolve("good.test", OTHER_RESOLVER) == [GOOD]
        assert await box.get(GOOD) == GOOD
        assert await box.get(OTHER, "other.test", 443, internet.ca_file.read_bytes()) == OTHER
        assert await box.guest.ask(b"ping", GOOD, ECHO_PORT) == b"ping"
    assert {seen.client for seen in internet.requests} == {HOST}


async def test_without_internet_there_is_no_dns_either(sandbox, internet: Internet) -> None:
    async with sandbox(Policy(allow_internet=False)) as box:
        assert await box.get(GOOD) is None
        assert await box.guest.resolve("good.test") == []
        with pytest.raises(OSError, match="No route"):
            await box.guest.resolve("good.test", RESOLVER)
    assert internet.queries == []


async def test_an_allow_beats_a_deny_whichever_is_narrower(sandbox) -> None:
    async with sandbox(Policy(allow_out=(GOOD,), deny_out=(*ALL, "::/0"))) as box:
        assert (await box.get(GOOD), await box.get(OTHER)) == (GOOD, None)
        await box.egress.update(Policy(allow_out=("198.51.0.0/16",), deny_out=(GOOD, OTHER)))
        assert (await box.get(GOOD), await box.get(OTHER)) == (GOOD, None)


async def test_no_policy_opens_the_host_or_a_private_range(sandbox, internet: Internet) -> None:
    policy = Policy(allow_out=(*ALL, PRIVATE, HOST, GATEWAY_ADDRESS))
    with http_server_on_host(internet, "") as port:
        async with sandbox(policy) as box:
            assert await box.get(PRIVATE) is None
            assert await box.get(HOST, port=port) is None
            assert await box.get(GATEWAY_ADDRESS, port=port) is None
            assert await box.get(GATEWAY_ADDRESS, port=firewall.PROXY_PORT) is None
    assert internet.requests == []


async def test_link_local_and_ipv6_are_closed_in_both_tables(sandbox) -> None:
    async with sandbox(Policy(allow_out=("169.254.0.0/16", "::/0"))) as box:
        with inside(box.slot.net_fd):
            slot_rules = nftables.run("list ruleset")
            assert "inet6" not in ip("address show")
        for rules in (slot_rules, nftables.run("list ruleset")):
            assert "169.254.0.0/16" in next(line for line in rules.split("# handle") if "10.0.0.0/8" in line)
            assert "meta nfproto != ipv4 drop" in rules


async def test_the_operator_opens_ranges_and_ports(sandbox, internet: Internet) -> None:
    with ExitStack() as stack:
        opened, closed, local = (stack.enter_context(http_server_on_host(internet, at)) for at in ("", "", "127.0.0.1"))
        async with sandbox(openings=(f"{PRIVATE}:8080", f"{HOST}:{opened}", f"127.0.0.1:{local}")) as box:
            assert (await box.get(PRIVATE, port=8080), await box.get(PRIVATE)) == (PRIVATE, None)
            assert (await box.get(HOST, port=opened), await box.get(HOST, port=closed)) == (HOST, None)
            assert await box.get(GATEWAY_ADDRESS, port=local) == "127.0.0.1"
            await box.egress.update(Policy(allow_internet=False))
            assert await box.get(PRIVATE, port=8080) is None
            assert await box.get(GATEWAY_ADDRESS, port=local) is None
        async with sandbox(ONLY_GOOD, openings=("10.99.0.0/24",)) as box:
            assert await box.get(PRIVATE, "private.good.test") == PRIVATE


async def test_sandboxes_cannot_reach_each_other_even_through_an_opening(tmp_path: Path, internet: Internet) -> None:
    config = internet.config(openings=("10.0.0.0/8",))
    async with server(tmp_path, config) as opened, sandbox_on(opened) as one, sandbox_on(opened) as other:
        with inside(other.slot.net_fd):
            address = ip(f"address show {UPLINK_NAME}").partition("inet ")[2].partition("/")[0]
        with pytest.raises(OSError, match="No route"):  # Had it arrived, it would have been dropped in silence.
            await one.guest.ask(b"ping", address, 53)


async def test_a_forged_source_goes_nowhere(sandbox, internet: Internet) -> None:
    async with sandbox() as box:
        with inside(box.guest.net_fd):
            ip("address add 192.0.2.77/32 dev eth0")
        for source in ("192.0.2.77", GUEST_ADDRESS):
            with box.guest.socket(socket.SOCK_DGRAM) as sock:
                await sock.bind((source, 0))
                await sock.sendto(source.encode(), (GOOD, ECHO_PORT))
        await box.guest.ask(b"last", GOOD, ECHO_PORT)
    assert internet.datagrams == [GUEST_ADDRESS.encode(), b"last"]


async def test_the_vmms_own_sockets_reach_nothing(sandbox) -> None:
    async with sandbox() as box:
        for address in (GOOD, GUEST_ADDRESS, GATEWAY_ADDRESS):
            with pytest.raises(PermissionError):
                await StandIn(box.slot.net_fd).ask(b"ping", address, ECHO_PORT)


# Names


@pytest.mark.parametrize("port", [80, 8080, 443])
async def test_an_allowed_name_cannot_be_used_for_anything_else(sandbox, internet: Internet, port: int) -> None:
    refused = None if port == 443 else 403
    async with sandbox(ONLY_GOOD) as box:
        assert await box.get(GOOD, "good.test", port) == GOOD
        assert await box.get(GOOD, "API.good.test", port) == GOOD
        assert await box.get(GOOD, None, port) is None
        assert await box.get(GOOD, "neighbour.test", port) == refused
        assert await box.get(OTHER, "other.test", port) == refused
        assert await box.get(OTHER, "good.test", port) == GOOD
        assert await box.get(GOOD, "private.good.test", port) == refused
    assert {seen.address for seen in internet.requests} == {GOOD}
    assert not {"neighbour.test", "other.test"} & {name for _, name in internet.queries}


async def test_an_allowed_name_does_not_lead_to_the_host(sandbox, internet: Internet) -> None:
    with http_server_on_host(internet, "") as port:
        async with sandbox(ONLY_GOOD) as box:
            assert await box.get(HOST, "host.good.test", port) == 502
    assert internet.requests == []


async def test_a_denied_name_cannot_be_reached_another_way(sandbox, internet: Internet) -> None:
    async with sandbox(Policy(deny_out=("other.test", "*.other.test"))) as box:
        assert await box.get(GOOD, "good.test", 443) == GOOD
        assert await box.get(OTHER, "www.other.test") == 403
        assert await box.get(OTHER, "Other.Test.:80") == 403
        assert await box.get(OTHER) is None
        assert await box.get(OTHER, "good.test") == GOOD
        assert await box.get(OTHER, "alias.test") == 502
        assert not await echoes(await box.guest.connect(OTHER, ECHO_PORT))
        with pytest.raises(OSError, match="No route"):
            await box.guest.ask(b"ping", OTHER, ECHO_PORT)
    assert {seen.address for seen in internet.requests} == {GOOD}


async def test_a_name_does_not_lead_into_a_denied_range(sandbox) -> None:
    async with sandbox(Policy(deny_out=("unrelated.test", "203.0.113.0/24"))) as box:
        assert await box.get(GOOD, "other.test") == 403


@pytest.mark.parametrize(
    ("second", "status"),
    [
        (request("neighbour.test"), 421),
        (request("good.test", line="GET http://neighbour.test/"), 403),
        (request("good.test", line="CONNECT neighbour.test:80"), 403),
        (request("good.test", "Content-Length: 3", "Transfer-Encoding: chunked", line="POST /"), 400),
    ],
)
async def test_each_request_on_a_connection_is_judged(sandbox, internet: Internet, second: bytes, status: int) -> None:
    async with sandbox(ONLY_GOOD) as box, await box.open(GOOD) as stream:
        for _ in range(2):
            assert (await exchange(stream, request("good.test")))[0] == 200
        assert (await exchange(stream, second))[0] == status
    assert len(internet.requests) == 2


async def test_only_websockets_may_upgrade(sandbox) -> None:
    async with sandbox(ONLY_GOOD) as box, await box.open(GOOD) as stream:
        assert (await exchange(stream, request("good.test", "Upgrade: h2c")))[0] == 200
        assert (await exchange(stream, request("good.test", "Upgrade: websocket")))[0] == 101
        assert await echoes(stream)


async def test_dns_does_not_leak_through_any_resolver(sandbox, internet: Internet) -> None:
    async with sandbox(ONLY_GOOD) as box:
        for resolver in (GATEWAY_ADDRESS, OTHER_RESOLVER):
            assert await box.guest.resolve("stolen.other.test", resolver) == []
            assert await box.guest.resolve("stolen.other.test", resolver, "TXT") == []
            assert await box.guest.resolve("good.test", resolver) == [GOOD]
    assert set(internet.queries) == {(RESOLVER, "good.test")}


async def test_a_policy_may_choose_its_resolvers(sandbox, internet: Internet) -> None:
    async with sandbox(msgspec.structs.replace(ONLY_GOOD, dns_servers=(OTHER_RESOLVER,))) as box:
        assert await box.guest.resolve("good.test") == [GOOD]
        assert await box.guest.resolve("other.test", OTHER_RESOLVER) == []
        assert internet.queries == [(OTHER_RESOLVER, "good.test")]
        await box.egress.update(msgspec.structs.replace(ONLY_GOOD, dns_servers=()))
        assert await box.guest.resolve("good.test") == []
        assert await box.get(GOOD, "good.test") == GOOD
        with pytest.raises(Invalid, match=PRIVATE):
            await box.egress.update(msgspec.structs.replace(ONLY_GOOD, dns_servers=(PRIVATE,)))


async def test_the_hosts_loopback_stub_is_the_default_resolver(tmp_path: Path, internet: Internet, monkeypatch) -> None:
    monkeypatch.setattr(dns, "RESOLV_CONF", tmp_path / "resolv.conf")
    dns.RESOLV_CONF.write_text(f"# nameserver {RESOLVER}\nnameserver 127.0.0.54\nnameserver 127.0.0.53\n")
    with resolver_on_host(internet, "127.0.0.53"):
        async with server(tmp_path, NetworkConfig(dns=DnsConfig())) as opened, sandbox_on(opened) as box:
            assert await box.guest.resolve("good.test") == [GOOD]
    assert internet.queries == [("127.0.0.53", "good.test")]


async def test_a_long_answer_is_truncated_then_served_over_tcp(sandbox) -> None:
    query = DNSRecord.question("many.test").pack()
    async with sandbox() as box, await box.guest.connect(GATEWAY_ADDRESS, 53) as stream:
        assert DNSRecord.parse(await box.guest.ask(query, GATEWAY_ADDRESS, 53)).header.tc
        await stream.send_all(len(query).to_bytes(2) + query)
        assert len(DNSRecord.parse((await stream.receive_some())[2:]).rr) == 60


# Headers and secrets


@pytest.mark.parametrize("port", [80, 443])
@pytest.mark.parametrize("base", [OPEN, ONLY_GOOD])
async def test_a_secret_is_added_outside_the_guest(sandbox, internet: Internet, base: Policy, port: int) -> None:
    upload = request("api.good.test", "authorization: mine", "Content-Length: 300000", line="POST /bytes/300000")
    async with sandbox(msgspec.structs.replace(base, rules={"*.Good.test": BEARER})) as box:
        async with await box.open(OTHER, port, "api.good.test", box.network.ca_pem) as stream:
            assert await exchange(stream, upload + b"x" * 300000) == (200, bytes(300000))
            box.secrets["token"] = "rotated"
            await exchange(stream, request("api.good.test"))
            assert (await exchange(stream, request("neighbour.test")))[0] == 421
        assert await box.get(GOOD, "good.test", port, internet.ca_file.read_bytes()) == GOOD
    assert [(seen.address, seen.headers.get("authorization"), len(seen.body)) for seen in internet.requests] == [
        (GOOD, "Bearer s3cret", 300000),
        (GOOD, "Bearer rotated", 0),
        (GOOD, None, 0),
    ]


async def test_a_secret_is_sent_only_when_all_is_well(sandbox, internet: Internet) -> None:
    rules = dict.fromkeys(("good.test", "uncertified.test", "other.test"), BEARER)
    async with sandbox(Policy(deny_out=(OTHER,), rules=rules)) as box:
        assert await box.get(GOOD, "uncertified.test", 443) == 502
        assert await box.get(GOOD, "other.test") == 403  # A rule grants no access.
        async with await box.open(GOOD) as stream:
            assert (await exchange(stream, request("good.test", line="TRACE /")))[0] == 403
        box.secrets["token"] = "s3cret\r\nHost: other.test"
        async with await box.open(GOOD) as stream:
            status, body = await exchange(stream, request("good.test"))
        assert status == 502 and b"s3cret" not in body
        box.secrets.clear()
        assert await box.get(GOOD, "good.test", 443) == 502
    assert internet.requests == []


async def test_a_randomized_placeholder_needs_the_guest_to_send_it(sandbox, internet: Internet) -> None:
    value = "${e2b.secrets.v2.abc}"
    async with sandbox(Policy(rules={"good.test": (Rule(Transform({"Key": value})),)})) as box:
        box.secrets["v2.abc"] = "s3cret"
        async with await box.open(GOOD) as stream:
            for sent in (value, "guess"):
                await exchange(stream, request("good.test", f"Key: {sent}"))
    assert [seen.headers.get("key") for seen in internet.requests] == ["s3cret", None]


# Updates and restarts


async def test_an_update_resets_what_it_forbids_and_nothing_else(sandbox) -> None:
    async with sandbox() as box:
        kept, cut = await box.guest.connect(GOOD, ECHO_PORT), await box.guest.connect(OTHER, ECHO_PORT)
        assert await echoes(kept) and await echoes(cut)
        await box.egress.update(Policy(deny_out=(OTHER,)))
        with pytest.raises(trio.BrokenResourceError, match="reset"):
            await cut.receive_some()  # Without our sending anything.
        assert await echoes(kept)
        await box.egress.update(OPEN)
        assert await box.get(OTHER) == OTHER


async def test_an_update_resets_connections_that_were_allowed_by_name(sandbox) -> None:
    async with sandbox(ONLY_GOOD) as box:
        kept, cut = await box.open(GOOD, 443, "good.test"), await box.open(GOOD, 443, "api.good.test")
        for stream in (kept, cut):
            await exchange(stream, request("good.test"))
        await box.egress.update(Policy(allow_out=("good.test",), deny_out=ALL))
        with pytest.raises(trio.BrokenResourceError, match="reset"):
            await cut.receive_some()
        assert (await exchange(kept, request("good.test")))[0] == 200


async def test_an_update_that_outlasts_the_serving_still_takes_effect(sandbox) -> None:
    async with sandbox() as box:
        box.serving.cancel()
        await trio.testing.wait_all_tasks_blocked()
        await box.egress.update(Policy(deny_out=(GOOD,)))
        assert (await box.get(GOOD), await box.get(OTHER)) == (None, OTHER)


async def test_a_policy_that_cannot_be_installed_changes_nothing(sandbox, monkeypatch) -> None:
    async with sandbox(ONLY_GOOD) as box:
        flawed = "\nadd rule inet aenv missing accept"
        monkeypatch.setattr(network, "slot_table", lambda *args: firewall.slot_table(*args) + flawed)
        with pytest.raises(nftables.FirewallError):
            await box.egress.update(OPEN)
        assert (await box.get(GOOD, "good.test"), await box.get(OTHER, "other.test")) == (GOOD, 403)


async def test_across_a_restart_addresses_hold_and_names_fail_closed(sandbox, tmp_path: Path, internet) -> None:
    policy = Policy(allow_out=(OTHER, "good.test"), deny_out=ALL)
    async with sandbox(policy) as box:
        plain = await box.guest.connect(OTHER, ECHO_PORT)
        box.serving.cancel()
        await trio.testing.wait_all_tasks_blocked()
        assert await echoes(plain)
        assert (await box.get(OTHER), await box.get(GOOD, "good.test")) == (OTHER, None)

        with inside(box.slot.net_fd):
            vmm = subprocess.Popen(["cat"], stdin=subprocess.PIPE)  # noqa: ASYNC220
        async with open_network(tmp_path, internet.config()) as again, trio.open_nursery() as nursery:
            with vmm:
                adopted = await again.adopt_slot(vmm.pid)
            await nursery.start(again.serve, adopted, policy, box.secrets.get)
            assert await echoes(plain)
            assert await box.get(GOOD, "good.test") == GOOD
            assert again.ca_pem == box.network.ca_pem
            nursery.cancel_scope.cancel()
        adopted.close()


def test_the_hosts_namespace_is_never_adopted() -> None:
    with pytest.raises(ProcessLookupError):
        adopt_slot(os.getpid())


# Hostile guests


async def test_nonsense_ends_only_its_own_connection(sandbox) -> None:
    looping = bytes(4) + b"\0\1" + bytes(6) + b"\xc0\x0c\0\1\0\1"
    async with sandbox(ONLY_GOOD) as box:
        with box.guest.socket(socket.SOCK_DGRAM) as sock:
            for message in (b"", b"\xff" * 600, bytes(12), looping):
                await sock.sendto(message, (GATEWAY_ADDRESS, 53))
        chunked = request("good.test", "Transfer-Encoding: chunked", line="POST /", body=b"zz\r\n")
        for message in (b"\x16\3\1\0\4\1\0\0\0", b"GET / HTTP/1.1\r\nX: " + b"a" * 70000, chunked):
            with pytest.raises(trio.BrokenResourceError):
                await exchange(await box.open(GOOD), message)
        assert await box.guest.resolve("good.test") == [GOOD]
        assert await box.get(GOOD, "good.test") == GOOD


async def test_connections_to_the_proxy_are_bounded_in_number_and_time(sandbox, monkeypatch) -> None:
    monkeypatch.setattr(network, "PROXIED_CONNECTIONS_MAX", 3)
    monkeypatch.setattr(proxy, "GREETING_SECONDS_MAX", 0.3)
    async with sandbox(ONLY_GOOD) as box:
        silent = [await box.open(GOOD) for _ in range(3)]
        assert await box.get(GOOD, "good.test") is None
        for stream in silent:
            with pytest.raises(trio.BrokenResourceError):
                await stream.receive_some()
        assert await box.get(GOOD, "good.test") == GOOD


async def test_direct_connections_and_queries_are_bounded(sandbox, internet: Internet, monkeypatch) -> None:
    monkeypatch.setattr(firewall, "CONNECTIONS_MAX", 3)
    monkeypatch.setattr(firewall, "DNS_QUERIES_PER_SECOND_MAX", 2)
    async with sandbox() as box:
        held = [await box.guest.connect(GOOD, ECHO_PORT) for _ in range(3)]
        assert await box.get(GOOD) is None
        assert await echoes(held[0])
        with box.guest.socket(socket.SOCK_DGRAM) as sock:
            for _ in range(30):
                await sock.sendto(DNSRecord.question("good.test").pack(), (GATEWAY_ADDRESS, 53))
            await trio.sleep(SILENCE_SECONDS)
    assert 0 < len(internet.queries) < 10


async def test_bandwidth_can_be_limited(sandbox) -> None:
    async with sandbox(bandwidth_bytes_per_sec=1_000_000) as box, await box.open(GOOD) as stream:
        started = trio.current_time()
        await exchange(stream, request(GOOD, line="GET /bytes/2000000"))
        assert trio.current_time() - started > 0.9  # The first second's worth passes at once.


# The host


async def test_we_work_beside_a_forward_policy_of_drop_and_leave_no_trace(tmp_path: Path, internet: Internet) -> None:
    dropping = "table ip filter { chain FORWARD { type filter hook forward priority 0; policy drop; }; }"

    async def until_repaired() -> None:
        while nftables.run("list chain ip filter FORWARD").count(network_name(tmp_path)) != 2:  # noqa: ASYNC110
            await trio.sleep(0.05)

    nftables.run(dropping)
    try:
        async with server(tmp_path, internet.config()) as opened, sandbox_on(opened) as box:
            assert await box.get(GOOD) == GOOD
            nftables.run(f"flush ruleset\n{dropping}")
            await until_repaired()
            assert await box.get(GOOD) == GOOD
            await opened.remove()
            assert our_links(tmp_path) == []
            assert network_name(tmp_path) not in nftables.run("list ruleset")
            assert "policy drop" in nftables.run("list ruleset")
    finally:
        nftables.run("delete table ip filter")


async def test_two_servers_share_a_host_and_a_pool(tmp_path: Path, internet: Internet) -> None:
    config = msgspec.structs.replace(internet.config(), internal=InternalConfig("10.13.0.0/30"))
    async with server(tmp_path / "one", config) as one, server(tmp_path / "two", config) as two:
        with ExitStack() as slots:
            for _ in range(3):
                slots.enter_context(closing(await one.create_slot()))
            async with sandbox_on(two) as box:
                with pytest.raises(Busy, match="veth_cidr"):
                    await two.create_slot()
                await one.remove()
                assert await box.get(GOOD) == GOOD


async def test_a_closed_slot_leaves_nothing(tmp_path: Path, internet: Internet) -> None:
    async with server(tmp_path, internet.config()) as opened:
        async with sandbox_on(opened, ONLY_GOOD) as box:
            assert await box.get(GOOD, "good.test") == GOOD
            assert len(our_links(tmp_path)) == 1
        while our_links(tmp_path):  # noqa: ASYNC110
            await trio.sleep(0.02)
