"""Egress from real guests, through the stock SDK, to the test internet."""

import json
import shlex
import signal
import socket
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from e2b import Sandbox, SandboxException, Secret

from agentenv.actors.uninstall import uninstall
from agentenv.actors.vm import host_name
from agentenv.config import Config
from agentenv.errors import Conflict
from agentenv.net import nftables
from agentenv.net.host import network_name
from agentenv.net.slot import GATEWAY_ADDRESS, UPLINK_NAME, adopt_slot, inside
from tests.guest_commands import run
from tests.internet import ECHO_PORT, GOOD, HOST, OTHER, OTHER_RESOLVER, PRIVATE, http_server_on_host, ip, open_internet
from tests.running_server import eventually, running_server
from tests.vmm_processes import in_memory

ALL = "0.0.0.0/0"
ONLY_GOOD = {"allow_out": ["Good.test", "*.good.TEST"], "deny_out": [ALL]}
FEW_SPARES = "[pool]\nlow_watermark = 1\nhigh_watermark = 1\n[pool.vmm]\nenabled = false\n"


@pytest.fixture(scope="module")
def whole_internet(tmp_path_factory):
    with open_internet(tmp_path_factory.mktemp("internet")) as internet:
        yield internet


@pytest.fixture
def internet(whole_internet):
    whole_internet.forget()
    return whole_internet


@pytest.fixture(scope="module")
def host_ports(whole_internet):
    """Web servers on the host. The operator has opened those that say so."""
    with ExitStack() as stack:
        addresses = {"closed": "0.0.0.0", "opened": HOST, "opened loopback": "127.0.0.1"}
        yield {name: stack.enter_context(http_server_on_host(whole_internet, each)) for name, each in addresses.items()}


@pytest.fixture(scope="module")
def node(whole_internet, host_ports):
    openings = f"{PRIVATE}:8080", f"{HOST}:{host_ports['opened']}", f"127.0.0.1:{host_ports['opened loopback']}"
    with running_server(whole_internet.toml(*openings) + FEW_SPARES) as server:
        yield server


@pytest.fixture(scope="module")
def shared(node, whole_internet):
    sandbox = Sandbox.create(timeout=900)
    sandbox.files.write("/tmp/internet.pem", whole_internet.ca_file.read_text())
    return sandbox


@pytest.fixture
def box(shared):
    shared.update_network({})
    return shared


def fetch(sandbox, *requests):
    """For each set of curl's arguments: the address that answered, or an error status, or None if there was none."""
    each = "-s --max-time 60 -H 'Connection: close' -w '|%{http_code}\\n'"
    lines = run(sandbox, "curl " + " --next ".join(f"{each} {request}" for request in requests) + "; true")
    answers = [line.rpartition("|") for line in lines.splitlines() if line[-4:-3] == "|"]
    return [json.loads(body) if status == "200" else int(status) or None for body, _, status in answers]


def python(sandbox, code, **options):
    return run(sandbox, f"python3 -S -c {shlex.quote(code)}", **options)


def tls(request):
    return f"--cacert /tmp/internet.pem {request}"


def test_by_default_a_sandbox_has_the_internet_and_dns(shared, internet):
    assert fetch(shared, "good.test", tls("https://other.test"), GOOD) == [GOOD, OTHER, GOOD]
    assert {request.client for request in internet.requests} == {HOST}


@pytest.mark.parametrize("spelling", ["allowInternetAccess", "allow_internet_access"])
def test_a_pooled_clone_without_internet_has_no_dns_either(node, internet, spelling):
    node.wait_for_pools()
    pooled = node.processes()
    with Sandbox.connect(node.http.post("/sandboxes", json={spelling: False}).json()["sandboxID"]) as sandbox:
        assert node.vmm_of(sandbox) in pooled
        assert fetch(sandbox, "good.test", GOOD, f"{PRIVATE}:8080") == [None] * 3
    assert (internet.requests, internet.queries) == ([], [])


def test_addresses_and_ranges_are_denied_and_an_allow_beats_a_deny(box):
    for network, expected in (
        ({"deny_out": [GOOD]}, [None, None, OTHER]),
        ({"deny_out": ["203.0.113.0/24"]}, [GOOD, GOOD, None]),
        ({"deny_out": [GOOD, OTHER], "allow_out": ["198.51.100.0/24"]}, [GOOD, GOOD, None]),
        ({"allow_internet_access": False}, [None, None, None]),
    ):
        box.update_network(network)
        assert fetch(box, GOOD, "good.test", OTHER) == expected, network


def test_an_allowed_domain_opens_nothing_else(box, internet):
    box.update_network(ONLY_GOOD)
    assert fetch(box, "good.test", tls("https://API.good.test")) == [GOOD, GOOD]
    dodges = {
        "another name": "other.test",
        "a bare address": GOOD,
        "a bare address over TLS": f"-k https://{GOOD}",
        "a neighbour on the allowed address": f"-H 'Host: neighbour.test' {GOOD}",
        "a name that resolves into a private range": "private.good.test",
        "the same with the address given": f"-H 'Host: private.good.test' {PRIVATE}",
    }
    answers = dict(zip(dodges, fetch(box, *dodges.values()), strict=True))
    assert {dodge: answer for dodge, answer in answers.items() if answer not in (None, 403)} == {}
    assert len(internet.requests) == 2
    false_host, false_sni = f"-H 'Host: good.test' {OTHER}", tls(f"--resolve good.test:443:{OTHER} https://good.test")
    assert fetch(box, false_host, false_sni) == [GOOD, GOOD]
    assert {request.address for request in internet.requests} == {GOOD}
    assert "other.test" not in {name for _, name in internet.queries}


def test_a_denied_domain_is_not_reached_another_way(box, internet):
    box.update_network({"deny_out": ["other.test", "*.other.test"]})
    dodges = [
        "other.test",
        "www.other.test",
        "alias.test",
        OTHER,
        f"-k --resolve other.test:443:{OTHER} https://other.test",
    ]
    assert fetch(box, "good.test", f"-H 'Host: good.test' {OTHER}") == [GOOD, GOOD]
    assert set(fetch(box, *dodges)) <= {None, 403}
    assert {request.address for request in internet.requests} == {GOOD}


def test_another_resolver_answers_only_where_no_domain_rule_applies(box, internet):
    ask = f"""
import socket
with socket.socket(type=socket.SOCK_DGRAM) as sock:
    sock.sendto(b"id\\1\\0\\0\\1" + bytes(6) + b"\\5other\\4test\\0\\0\\1\\0\\1", ("{OTHER_RESOLVER}", 53))
    print("NXDOMAIN" if sock.recv(512)[3] & 15 == 3 else "found")
"""
    assert python(box, ask) == "found"
    box.update_network(ONLY_GOOD)
    assert python(box, ask) == "NXDOMAIN"
    assert internet.queries == [(OTHER_RESOLVER, "other.test")]


def test_an_update_cuts_the_connections_that_it_forbids_and_no_other(box):
    script = f"""
exec 3<>/dev/tcp/{GOOD}/{ECHO_PORT} 4<>/dev/tcp/{OTHER}/{ECHO_PORT}
touch /tmp/connected
read -u 4 2>&1
echo alive >&3; read -u 3 answer; echo $answer
"""
    command = box.commands.run(script, background=True, timeout=120)
    eventually(lambda: box.files.exists("/tmp/connected"))
    box.update_network({"deny_out": [OTHER]})
    cut, kept = command.wait().stdout.splitlines()
    assert "Connection reset" in cut
    assert kept == "alive"


def test_nothing_slips_through_between_two_policies_that_both_forbid_it(box, internet):
    send = f"""
import socket, time
sock = socket.socket(type=socket.SOCK_DGRAM)
for _ in range(100_000):
    for address in "{OTHER}", "{GOOD}":
        sock.sendto(address.encode(), (address, {ECHO_PORT}))
    time.sleep(0.001)
"""
    policies = {"deny_out": [OTHER]}, {"allow_out": [GOOD], "deny_out": [ALL]}
    box.update_network(policies[1])
    sender = box.commands.run(f"exec python3 -S -c {shlex.quote(send)}", background=True, timeout=120)
    for policy in policies * 10:
        seen = len(internet.datagrams)
        eventually(lambda seen=seen: len(internet.datagrams) > seen)
        box.update_network(policy)
    sender.kill()
    assert set(internet.datagrams) == {GOOD.encode()}


@pytest.mark.parametrize(
    ("network", "cause"),
    [
        ({"allow_out": [GOOD, "no such/rule"]}, "no such/rule"),
        ({"egress_proxy": {"address": "good.test:1080"}}, "egressProxy"),
        ({"allow_out": ["good.test"], "deny_out": [ALL], "dns_servers": [PRIVATE]}, PRIVATE),  # Fails on installing.
    ],
)
def test_a_policy_that_cannot_be_enforced_changes_nothing_and_leaves_no_sandbox(node, box, network, cause):
    box.update_network({"deny_out": [GOOD]})
    listed = node.http.get("/v2/sandboxes").json()
    for attempt in (box.update_network, lambda network: Sandbox.create(network=network)):
        with pytest.raises(SandboxException, match=f"400.*{cause}"):
            attempt(network)
    assert fetch(box, GOOD, OTHER) == [None, OTHER]
    assert node.http.get("/v2/sandboxes").json() == listed
    if "dns_servers" in network:  # It had taken a VM. Only the pool's may be left.
        node.wait_for_pools()
        eventually(lambda: sum("-name" in command for command in node.processes().values()) == len(listed) + 1)


def test_no_policy_opens_the_host_or_a_private_range_but_the_operator_can(node, box, internet, host_ports):
    closed = [f"{address}:{port}" for address in (HOST, GATEWAY_ADDRESS) for port in (host_ports["closed"], node.port)]
    closed += [PRIVATE, "private.good.test", f"host.good.test:{host_ports['closed']}"]
    opened = [f"{PRIVATE}:8080", f"{HOST}:{host_ports['opened']}", f"{GATEWAY_ADDRESS}:{host_ports['opened loopback']}"]
    for network in ({}, {"allow_out": [ALL, HOST, PRIVATE, "*.good.test"], "deny_out": [ALL]}):
        box.update_network(network)
        assert fetch(box, *opened, *closed) == [PRIVATE, HOST, "127.0.0.1", *[None] * len(closed)]
    assert len(internet.requests) == 2 * len(opened)


def test_a_sandbox_cannot_reach_another_or_pass_for_it(node, box, internet):
    with Sandbox.create() as neighbour, closing(adopt_slot(node.vmm_of(neighbour))) as slot:
        with inside(slot.net_fd):
            address = ip(f"address show {UPLINK_NAME}").split("inet ")[1].split("/")[0]
            listener = socket.create_server((address, 8000))
        box.update_network({"allow_out": [address]})
        with listener:
            assert "refused" in run(box, f"(: </dev/tcp/{address}/8000) 2>&1; true")
    send = f"""
import socket
for source in "{address}", "{OTHER}", "":
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
        sock.bind((source, 0))
        sock.sendto(source.encode() or b"honest", ("{GOOD}", {ECHO_PORT}))
"""
    python(box, send, user="root")
    eventually(lambda: bool(internet.datagrams))
    assert internet.datagrams == [b"honest"]


def rule(value):
    return {"rules": {"api.good.test": [{"transform": {"headers": {"Authorization": value}}}]}}


def test_a_secret_is_added_on_the_way_and_never_enters_the_guest(node, internet):
    def sent():
        return [request.headers.get("authorization") for request in internet.requests]

    value = "the-first-value-of-the-secret"
    Secret.create("Token", value)
    with Sandbox.create(network=rule(f"Bearer {Secret.fill('token')}")) as sandbox:
        requests = "api.good.test", "-H 'Authorization: mine' https://api.good.test", "good.test"
        assert fetch(sandbox, *requests) == [GOOD] * 3
        assert sent() == [f"Bearer {value}", f"Bearer {value}", None]
        Secret.update("token", "rotated")
        python(sandbox, "import urllib.request; urllib.request.urlopen('https://api.good.test')")
        assert sent()[3:] == ["Bearer rotated"]
        Secret.destroy("token")
        assert fetch(sandbox, "https://api.good.test") == [502]

        run(sandbox, "echo a-value-that-the-guest-has > /dev/shm/control")
        assert in_memory(node.vmm_of(sandbox), b"a-value-that-the-guest-has", value.encode()) == [True, False]
        assert value not in node.http.get(f"/sandboxes/{sandbox.sandbox_id}").text + node.log


def test_a_randomized_secret_goes_only_by_its_placeholder_also_after_an_update(box, internet):
    placeholder = Secret.fill(Secret.create("random", "s3cret", randomized_placeholder=True))
    box.update_network(rule(placeholder))
    assert fetch(box, f"-H 'Authorization: {placeholder}' https://api.good.test", "api.good.test") == [GOOD] * 2
    assert [request.headers.get("authorization") for request in internet.requests] == ["s3cret", None]
    box.update_network(rule(Secret.fill("random")))
    assert fetch(box, "api.good.test") == [502]


def test_another_teams_secret_is_not_filled_in(node, box, internet):
    key = node.http.post("/admin/keys", json={"team": "other"}).json()["key"]
    Secret.create("theirs", "s3cret", api_key=key)
    box.update_network(rule(Secret.fill("theirs")))
    assert (fetch(box, "api.good.test"), internet.requests) == ([502], [])


def test_a_policy_survives_pause_fork_and_restarts(node):
    def is_in_force(each):
        return fetch(each, "good.test", "other.test", OTHER) == [GOOD, None, None]

    with Sandbox.create(timeout=600) as sandbox:
        sandbox.update_network(ONLY_GOOD)
        (child,) = sandbox.fork()
        with child:
            assert is_in_force(child)
            child.pause()
            node.http.delete(f"/admin/actors/sandboxes/{child.sandbox_id}").raise_for_status()  # Drops its frozen VM.
            sandbox.pause()
            assert is_in_force(sandbox.connect())
            node.http.delete(f"/admin/actors/sandboxes/{sandbox.sandbox_id}").raise_for_status()
            assert is_in_force(sandbox)
            node.kill()
            node.start()
            assert is_in_force(sandbox)
            assert is_in_force(child.connect())


def traces(server):
    """What the server has on the host."""
    name = network_name(server.home)
    own_groups = {line.rpartition(":/")[2] for line in Path("/proc/self/cgroup").read_text().splitlines()} | {""}
    groups = [Path("/sys/fs/cgroup", kind, own) for kind in ("", "cpu", "memory", "pids") for own in own_groups]
    found = {
        "links": any(link.startswith(name) for _, link in socket.if_nameindex()),
        "rules": name in nftables.run("list ruleset"),
        "cgroups": any(any(group.glob(f"{host_name(server.home)}*")) for group in groups),
        "processes": bool(server.processes()),
    }
    return {kind for kind, present in found.items() if present}


def test_a_clean_stop_after_the_last_sandbox_leaves_nothing_and_nor_does_uninstalling(node, box):
    config = Config(home_path=str(node.home))
    with pytest.raises(Conflict, match="another server"):
        uninstall(config)
    node.kill()
    assert traces(node) == {"links", "rules", "cgroups", "processes"}
    uninstall(config)
    assert traces(node) == set()

    node.start()
    with Sandbox.create() as sandbox:
        assert fetch(sandbox, "good.test") == [GOOD]
    node.kill_sandboxes()
    assert node.kill(signal.SIGTERM) == 0
    assert traces(node) == set()
