"""The parts of the network that need no packets."""

import random
import re
import socket
import ssl
import stat
import tomllib
from contextlib import closing, suppress
from pathlib import Path

import msgspec
import pytest

from agentenv.errors import Damaged, Invalid, Unavailable
from agentenv.net.access import Access, Walls
from agentenv.net.certificates import Authority
from agentenv.net.greeting import Greeting, read_greeting
from agentenv.net.host import network_name
from agentenv.net.interception import Interceptor
from agentenv.net.matching import Addresses, Names, address_text
from agentenv.net.policy import ENTRIES_MAX, Policy, Rule, Transform
from agentenv.net.settings import EgressConfig, NetworkConfig
from agentenv.net.slot import create_slot
from agentenv.net.sockets import open_gateway_socket


def setting(**headers: str) -> tuple[Rule, ...]:
    return (Rule(Transform(headers)),)


@pytest.mark.parametrize(
    "entry",
    ["", "*", "a.*.test", "*test", "192.0.2.256", "192.0.2.1/33", "192.0.2.1/", "a.test:80", "http://a.test", "é.test"],
)
def test_a_bad_entry_is_quoted(entry: str) -> None:
    for policy in (Policy(allow_out=(entry,)), Policy(deny_out=(entry,)), Policy(rules={entry: ()})):
        with pytest.raises(Invalid, match=re.escape(repr(entry))):
            policy.checked()


@pytest.mark.parametrize(
    "policy",
    [
        Policy(allow_out=("a.test",) * (ENTRIES_MAX + 1)),
        Policy(dns_servers=("192.0.2.0/24",)),
        Policy(dns_servers=("a.test",)),
        Policy(rules={"a.test": (), "A.test": ()}),
        Policy(rules={"192.0.2.1": ()}),
        Policy(rules={"a.test": setting(Host="s3cret")}),
        Policy(rules={"a.test": setting(Key="s3cret\r\nHost: b.test")}),
        Policy(rules={"a.test": setting(Key="s3cret ${e2b.identity.tokens.aws}")}),
    ],
)
def test_a_bad_policy_is_refused_without_quoting_a_header_value(policy: Policy) -> None:
    with pytest.raises(Invalid) as refusal:
        policy.checked()
    assert "s3cret" not in str(refusal.value)


def test_a_policy_survives_its_record() -> None:
    policy = Policy(False, ("192.0.2.9/24", "::1", "*.A.test"), rules={"A.test.": setting(Key="v")}).checked()
    assert list(policy.rules) == ["a.test"]
    assert msgspec.json.decode(msgspec.json.encode(policy), type=Policy) == policy
    assert msgspec.json.decode("{}", type=Policy) == Policy()


def test_a_wildcard_matches_any_depth_but_not_the_apex() -> None:
    names = Names(["*.A.test", "b.test", "192.0.2.1"])
    candidates = ["a.test", "x.a.test", "y.x.a.test", "xa.test", "b.test", "x.b.test", "a.test.c.test"]
    assert [name for name in candidates if name in names] == ["x.a.test", "y.x.a.test", "b.test"]


def test_only_the_most_specific_rule_applies() -> None:
    rules = {"*.test": setting(A="1"), "*.a.test": setting(B="2"), "x.a.test": setting(C="3") + setting(c="4")}
    access = Access(Policy(rules=rules), Walls(NetworkConfig()))
    found = [access.headers_for(name) for name in ("a.test", "y.a.test", "x.a.test", "example")]
    assert found == [{"a": "1"}, {"b": "2"}, {"c": "4"}, None]


@pytest.mark.parametrize("seed", range(20))
def test_address_sets_agree_with_pythons(seed: int) -> None:
    draw = random.Random(seed)
    one, other = ([tuple(sorted(draw.choices(range(64), k=2))) for _ in range(3)] for _ in range(2))
    plain_one, plain_other = ({number for span in spans for number in range(*span)} for spans in (one, other))
    for ours, plain in [
        (Addresses(one) | Addresses(other), plain_one | plain_other),
        (Addresses(one) - Addresses(other), plain_one - plain_other),
    ]:
        assert {number for number in range(70) if address_text(number) in ours} == plain


def test_metadata_addresses_stay_closed_whatever_a_policy_allows() -> None:
    access = Access(Policy(allow_out=("0.0.0.0/0", "a.test")), Walls(NetworkConfig()))
    assert access.permits("198.51.100.1", 80)
    for address in ("169.254.169.254", "168.63.129.16", "100.100.100.200", "127.0.0.1", "0.0.0.0"):
        assert not access.permits(address, 80, "a.test")


def test_no_opening_reaches_other_sandboxes_or_loopback() -> None:
    walls = Walls(NetworkConfig(EgressConfig(always_denied_cidrs=(), openings=("0.0.0.0/0", "10.12.0.1:80"))))
    assert [walls.permits(address, 80) for address in ("10.11.0.1", "10.12.0.1", "127.0.0.1")] == [True, False, False]


@pytest.mark.parametrize(
    "text",
    [
        'egress.openings = ["mirror.test:80"]',
        'egress.openings = ["10.0.0.1:0"]',
        'egress.openings = ["127.0.0.1"]',
        'egress.always_denied_cidrs = ["10.0.0.0/40"]',
        'dns.resolvers = ["a.test"]',
        'internal.veth_cidr = "10.0.0.0/8"',
        "egress.typo = 1",
    ],
)
def test_a_bad_setting_is_refused(text: str) -> None:
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(tomllib.loads(text), NetworkConfig)


def client_hello(name: str | None) -> bytes:
    context, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname = False
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


def in_records_of(size: int, hello: bytes) -> bytes:
    fragments = [hello[start : start + size] for start in range(5, len(hello), size)]
    return b"".join(hello[:3] + len(fragment).to_bytes(2) + fragment for fragment in fragments)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (client_hello("A.test"), Greeting("a.test", tls=True)),
        (in_records_of(50, client_hello("a.test")), Greeting("a.test", tls=True)),
        (client_hello(None), Greeting(None, tls=True)),
        (b"GET / HTTP/1.1\r\nHost: A.test:8080\r\n\r\n", Greeting("a.test")),
        (b"GET / HTTP/1.1\r\nHost: a.test:80@b.test\r\n\r\n", Greeting(None)),
        (b"GET / HTTP/1.1\r\nHost: a.test\r\nHost: b.test\r\n\r\n", Greeting(None)),
    ],
    ids=["tls", "fragments", "no sni", "http", "user info", "two hosts"],
)
def test_a_greeting_is_read_only_once_it_is_whole(data: bytes, expected: Greeting) -> None:
    assert [read_greeting(data[:size]) for size in range(1, len(data) + 1)] == [None] * (len(data) - 1) + [expected]


def test_a_damaged_hello_never_gives_another_name() -> None:
    hello = client_hello("a.test")
    for place in range(len(hello)):
        greeting = read_greeting(hello[:place] + b"\xff" + hello[place + 1 :])
        assert greeting is None or greeting.name in (None, "a.test")


def test_an_authority_keeps_its_key_private_and_lasting(tmp_path: Path) -> None:
    first = Authority(tmp_path)
    (path,) = tmp_path.iterdir()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert Authority(tmp_path).pem == first.pem
    assert b"PRIVATE" not in first.pem
    path.write_bytes(first.pem)
    with pytest.raises(Damaged):
        Authority(tmp_path)


@pytest.mark.parametrize(("name", "cause"), [("absent.pem", "No such file"), ("notes.txt", "no certificate")])
def test_a_bad_file_of_upstream_authorities_is_named(tmp_path, name, cause):
    (tmp_path / "notes.txt").write_text("notes")
    with pytest.raises(Invalid, match=f"upstream_ca_file .*{name}: .*{cause}"):
        Interceptor(Authority(tmp_path), str(tmp_path / name))


def test_a_homes_name_on_the_host_never_changes():
    assert network_name(Path("/var/lib/aenv")) == "aenv1e776c"


def test_a_slot_whose_vmm_has_died_is_refused_and_crashes_no_actor():
    with closing(create_slot()) as slot:
        slot.close_tap()
        with pytest.raises(Unavailable, match="cannot serve"):
            open_gateway_socket(slot.net_fd, socket.SOCK_DGRAM, 53)
