"""What holds across nodes while all is well."""

import os
import re
import socket
import ssl
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
from e2b import Sandbox, Template, Volume

from agentenv.cluster.hop import HOP_HEADER, MISDIRECTED, Hop, marked
from agentenv.cluster.trust import Trust
from tests.cluster.fleet import HUB, SERVER, Part, on, run, through
from tests.cluster.programs import free_port
from tests.envd_client import Envd
from tests.guest_web_server import PORT
from tests.running_server import eventually
from tests.system.test_proxy import serving

PARK_AT_ONCE = "park_after_idle_secs = 0.1\n"  # A spilled parent would queue for memory, and its fork behind it.


def test_creates_take_turns_and_either_gateway_reaches_and_pages_them_all(fleet, api):
    made = [Sandbox.create(timeout=600) for _ in range(6)]
    assert Counter(map(fleet.node_of, made)) == dict.fromkeys(fleet.nodes, 2)
    for each in made[:3]:
        assert through(fleet.gateways[1], each).commands.run("echo $E2B_SANDBOX_ID").stdout.strip() == each.sandbox_id
    made[1].pause()  # Every node knows of this one.
    for order, limit in ("asc", 1), ("desc", 2), ("desc", 4), ("asc", 6):
        listed, token = [], ""
        while token is not None:
            page = api.get("/v2/sandboxes", params={"order": order, "limit": limit, "nextToken": token})
            listed += [each["sandboxID"] for each in page.json()]
            token = page.headers.get("X-Next-Token")
            assert len(page.json()) == limit or (page.json() and not token)
        assert listed == [each.sandbox_id for each in made][:: 1 if order == "asc" else -1]


def test_keys_and_secrets_hold_everywhere_at_once_and_etcd_cannot_read_them(fleet, api):
    made = fleet.http.post("/admin/keys", json={"team": "everywhere"}).json()
    key, value = {"X-API-Key": made["key"]}, os.urandom(16).hex()
    fleet.http.post("/secrets", json={"name": "token", "value": value}, headers=key).raise_for_status()
    assert fleet.http.post("/secrets", json={"name": "token", "value": "x"}, headers=key).status_code == 409
    for node in fleet.nodes:
        assert node.http.get("/secrets/token", headers=key).json()["currentVersion"] == 1
    stored = fleet.etcdctl("get", "--prefix", "/")
    assert "secrets/everywhere/token" in stored
    assert value not in stored + fleet.log
    assert fleet.variables["AENV_CLUSTER_SECRET"] not in stored + fleet.log
    fleet.http.delete(f"/admin/keys/{made['keyID']}").raise_for_status()
    assert [node.http.get("/secrets", headers=key).status_code for node in fleet.nodes] == [401] * 3


def test_a_quota_counts_every_node(fleet, api):
    team = fleet.http.get("/admin/keys", params={"limit": 1}).json()[0]["team"]
    fleet.http.put(f"/admin/teams/{team}/quota", json={"runningSandboxes": 2}).raise_for_status()

    def create(_=None):
        return api.post("/sandboxes", json={"templateID": "base"})

    with ThreadPoolExecutor(4) as pool:
        replies = sorted(pool.map(create, range(4)), key=lambda each: each.status_code)
    assert [each.status_code for each in replies] == [201, 201, 429, 429]
    assert "maximum number of concurrent sandboxes (2)" in replies[-1].text
    api.delete(f"/sandboxes/{replies[0].json()['sandboxID']}")
    assert create().status_code == 201


def test_a_template_is_built_with_uploads_and_every_node_starts_its_latest_at_once(fleet, api, tmp_path):
    (tmp_path / "version").write_text("one")
    Template.build(Template(file_context_path=tmp_path).from_template("base").copy("version", "/tmp/version"), "app")
    made = [fleet.create_on(node, "app") for node in fleet.nodes]
    assert [each.files.read("/tmp/version") for each in made] == ["one"] * 3
    made[0].files.write("/tmp/version", "two")
    api.post(f"/sandboxes/{made[0].sandbox_id}/snapshots", json={"name": "app"}).raise_for_status()
    assert [fleet.create_on(node, "app").files.read("/tmp/version") for node in fleet.nodes] == ["two"] * 3


def test_a_volume_is_shared_by_sandboxes_on_every_node(fleet, api):
    volume = Volume.create("data")
    volume.write_file("/big", big := os.urandom(1 << 20))
    made = [Sandbox.create(volume_mounts={"/data": "data"}) for _ in range(3)]
    assert set(map(fleet.node_of, made)) == set(fleet.nodes)
    for each in made:
        each.commands.run("cp /data/big /data/$E2B_SANDBOX_ID", user="root")
    assert made[0].files.read(f"/data/{made[1].sandbox_id}", format="bytes") == big
    other = Volume.connect(volume.volume_id, api_url=fleet.gateways[1].url)
    assert all(other.read_file(f"/{each.sandbox_id}", format="bytes") == big for each in made)
    (keeper,) = [node for node in fleet.nodes if (node.home / f"volumes/{volume.volume_id}.ext4").exists()]
    for each in sorted(made, key=lambda each: fleet.node_of(each) is not keeper):
        assert api.delete(f"/volumes/{volume.volume_id}").status_code == 409
        each.kill()
    assert api.delete(f"/volumes/{volume.volume_id}").status_code == 204
    assert (api.get("/volumes").json(), list(keeper.home.glob(f"volumes/{volume.volume_id}*"))) == ([], [])


def test_a_volume_is_deleted_only_where_its_disk_is_and_one_on_a_dead_node_can_be_forgotten(fleet, api):
    volume_id = Volume.create("data").volume_id
    others = [node for node in fleet.nodes if not (node.home / f"volumes/{volume_id}.ext4").exists()]
    assert [api.delete(f"/volumes/{volume_id}", headers=on(node)).status_code for node in others] == [409, 409]
    for key in f"accounts/volumes/{volume_id}", "accounts-revision":  # As docs/cluster.md says.
        fleet.etcdctl("put", f"/agentenv/{key}", "")
    eventually(lambda: not any(api.get("/volumes", headers=on(node)).json() for node in fleet.nodes))


def test_an_idempotency_key_that_etcd_has_forgotten_makes_a_whole_sandbox_or_none(fleet, api):
    def create(key, node):
        return api.post("/sandboxes", json={"templateID": "base"}, headers=on(node) | {"Idempotency-Key": key})

    def create_again(key, *, offered):
        sandbox_id = create(key, fleet.nodes[0]).json()["sandboxID"]
        if offered:
            api.post(f"/sandboxes/{sandbox_id}/pause").raise_for_status()
        api.delete(f"/sandboxes/{sandbox_id}").raise_for_status()
        fleet.etcdctl("del", f"/agentenv/bindings/{sandbox_id}")
        return create(key, fleet.nodes[1])

    path = f"/sandboxes/{create_again('ran', offered=False).json()['sandboxID']}"
    assert {api.get(f"{gateway.url}{path}").status_code for gateway in fleet.gateways} == {200}
    as_gateway = {HOP_HEADER: marked(Trust(fleet.variables["AENV_CLUSTER_SECRET"]), Hop(HUB))}
    assert api.get(f"{fleet.nodes[0].url}{path}", headers=as_gateway).status_code == MISDIRECTED
    assert create_again("paused", offered=True).status_code == 409


def test_a_drain_moves_running_and_paused_sandboxes_away(fleet, api):
    node = fleet.nodes[0]
    volume, paused = Volume.create("data"), fleet.create_on(node)
    running = fleet.create_on(node, volumeMounts=[{"name": "data", "path": "/data"}])
    writer = running.commands.run("cat > /data/open", background=True, stdin=True, user="root")
    running.commands.send_stdin(writer.pid, "before ")
    paused.files.write("/tmp/kept", "yes")
    paused.pause()
    assert "X-Agentenv-Node-Id" in fleet.http.post("/admin/drain").json()["message"]
    try:
        drained = fleet.http.post("/admin/drain", headers=on(node)).json()
        assert (running.sandbox_id in drained["paused"], drained["failed"]) == (True, {})
        assert fleet.node_of(running) is not node
        gateway = fleet.gateways[0]
        running.commands.send_stdin(writer.pid, "after")
        running.commands.close_stdin(writer.pid)
        eventually(lambda: volume.read_file("/open") == "before after")
        assert through(gateway, paused).files.read("/tmp/kept") == "yes"
        assert fleet.node_of(paused) is not node
        assert node not in {fleet.node_of(Sandbox.create()) for _ in range(3)}
        assert [each["state"] for each in api.get("/v2/sandboxes").json()] == ["running"] * 5
    finally:
        node.http.delete("/admin/drain")
        fleet.wait_until_whole()


def test_what_a_full_node_cannot_start_goes_to_the_others(fleet, api):
    node = fleet.nodes[2]
    parent, paused = fleet.create_on(node), fleet.create_on(node)
    for each in parent, paused:
        each.files.write("/tmp/kept", "yes")
    paused.pause()
    full = "[orchestrator]\nmin_available_memory_mib = 1000000000\nadmission_wait_secs = 0.1\n"
    with fleet.reconfigured(node, full + PARK_AT_ONCE):
        forks = api.post(f"/sandboxes/{parent.sandbox_id}/fork", json={"count": 2}).json()
        children = [Sandbox.connect(each["sandbox"]["sandboxID"]) for each in forks]
        assert {fleet.node_of(each) for each in children} == set(fleet.nodes[:2])
        assert [each.files.read("/tmp/kept") for each in (*children, paused.connect())] == ["yes"] * 3
        assert node not in {fleet.node_of(Sandbox.create()) for _ in range(3)}


def test_a_guest_sees_its_client_and_nothing_of_the_fleet(fleet):
    with serving() as sandbox:
        forged = {"Host": sandbox.get_host(PORT), "X-Agentenv-Hop": "forged", "X-Forwarded-For": "forged"}
        seen = fleet.http.get("/", headers=forged).json()["headers"]
    assert (seen["x-forwarded-for"], {"x-agentenv-hop", "x-api-key"} & seen.keys()) == (HUB, set())


def test_only_holders_of_the_secret_are_heard(fleet, tmp_path):
    wake = {"type": "Wake", "sandbox_id": "a" * 20, "team": "default"}
    assert fleet.nodes[0].http.post("/cluster", json=wake).status_code == 404
    assert fleet.nodes[0].http.post("/cluster", json=wake, headers={"X-Agentenv-Hop": "0 {}"}).status_code == 401
    assert fleet.http.post("/cluster", json=wake, headers={"X-Agentenv-Hop": "0 {}"}).status_code == 404
    address = f"127.0.0.1:{free_port()}"
    config = f'cluster.schedulers = ["{fleet.schedulers[0].address}"]\ngateway.http_listen_addr = "{address}"\n'
    stranger = Part("gateway", tmp_path, address, config, {"AENV_CLUSTER_SECRET": "x" * 32})
    stranger.launch()
    try:
        eventually(lambda: "certificate verify failed" in stranger.log, 60)
        assert httpx.get(f"{stranger.url}/health").status_code == 503
    finally:
        stranger.kill()


def test_a_gateway_serves_tls_and_nodes_know_it(fleet, api, sandbox, tmp_path):
    port, address, variables = (
        free_port(),
        f"127.0.0.1:{free_port()}",
        fleet.variables | {"AENV_HOME_PATH": str(tmp_path)},
    )
    run(*SERVER, "make-ca", "localhost", env=os.environ | variables, capture_output=True)
    config = fleet.gateways[0].config.replace("0.0.0.0:8080", address) + f'[tls]\nlisten_addr = "127.0.0.1:{port}"\n'
    gateway = Part("gateway", tmp_path, address, config, variables)
    try:
        gateway.start()
        tls = ssl.create_default_context(cafile=tmp_path / "secrets/tls/ca.pem")
        with httpx.Client(base_url=f"https://localhost:{port}", headers=api.headers, verify=tls, timeout=120) as http:
            template = http.post("/v3/templates", json={"name": "secure"}).json()["templateID"]
            assert (
                http.get(f"/templates/{template}/files/{'0' * 64}")
                .json()["url"]
                .startswith(f"https://localhost:{port}/")
            )
            envd, data = (
                Envd(fleet, sandbox).headers | {"Content-Type": "application/octet-stream"},
                os.urandom(1 << 20),
            )
            http.post("/files?path=/tmp/data", content=data, headers=envd).raise_for_status()
            assert http.get("/files?path=/tmp/data", headers=envd).content == data
    finally:
        gateway.kill()


def test_a_gateway_refuses_connections_past_its_limit_and_serves_the_others(fleet, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    config = fleet.gateways[0].config.replace("0.0.0.0:8080", address)
    gateway = Part("gateway", tmp_path, address, config, fleet.variables, ("prlimit", "--nofile=90"))
    try:
        gateway.start()
        with ExitStack() as stack:
            clients = [stack.enter_context(httpx.Client(base_url=gateway.url, verify=False)) for _ in range(31)]
            answers = [each.get("/health") for each in clients]
            assert "limit of 30 connections" in answers[-1].json()["message"]
            assert (answers[-1].status_code, clients[0].get("/health").status_code) == (503, 204)
        gateway.wait()
    finally:
        gateway.kill()


def test_a_node_on_its_own_imports_none_of_this():
    loaded = run(sys.executable, "-c", "import sys, agentenv.server; print(*sys.modules)", capture_output=True).stdout
    assert {"agentenv.server", "agentenv.cluster", "grpclib", "trio_asyncio"} & set(loaded.split()) == {
        "agentenv.server"
    }


@pytest.mark.parametrize("path", ["/v2/sandboxes?limit=0", "/sandboxes?metadata=x"])
def test_a_nodes_refusal_of_a_listing_is_passed_on(fleet, path):
    assert fleet.http.get(path).status_code == 400
    assert fleet.http.get(path, headers={"X-API-Key": "wrong"}).status_code == 401


@pytest.mark.parametrize(
    ("sent", "statuses"),
    [
        (b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n" + b"GET /secrets HTTP/1.0\r\n\r\n", [204, 401]),
        (b"POST /secrets HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n", [100, 401]),
        (b"POST /sandboxes HTTP/1.1\r\nHost: x\r\nContent-Length: 900000\r\n\r\n" + bytes(900_000), [401]),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", [400]),
        (b"GET /\xff HTTP/1.1\r\n\r\n", [400]),
    ],
    ids=["pipelined", "expecting", "unread", "http2", "malformed"],
)
def test_odd_requests_get_their_answers(fleet, sent, statuses):
    with socket.create_connection(("127.0.0.1", fleet.port), timeout=60) as connection:
        connection.sendall(sent)
        received = b""
        while len(found := re.findall(rb"HTTP/1.1 (\d+)", received)) < len(statuses):
            more = connection.recv(65536)
            assert more, received
            received += more
    assert list(map(int, found)) == statuses
