"""The Compose file, and the manifests against a real API server, which also tells the schedulers of the nodes."""

import json
import os
import secrets
import ssl
import tomllib

import httpx
import msgspec
import pytest
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from e2b import Sandbox

from agentenv.config import Config
from tests.cluster.fleet import HUB, run
from tests.cluster.programs import BIN, free_port, running
from tests.prepared import ROOT
from tests.running_server import eventually

SLICES = "/apis/discovery.k8s.io/v1/namespaces/agentenv/endpointslices"
MANIFESTS = [
    each for file in sorted(ROOT.glob("deploy/kubernetes/*.yaml")) for each in yaml.safe_load_all(file.read_text())
]


@pytest.fixture
def kubernetes(fleet, tmp_path):
    """An admin's client. The server's certificate is in `tmp_path`."""
    port, token = free_port(), secrets.token_hex(16)
    (tmp_path / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    plain = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    (tmp_path / "accounts.pem").write_bytes(rsa.generate_private_key(65537, 2048).private_bytes(*plain))
    options = {
        "etcd-servers": fleet.etcd,
        "bind-address": "127.0.0.1",
        "advertise-address": HUB,
        "secure-port": port,
        "cert-dir": ".",
        "token-auth-file": "tokens.csv",
        "authorization-mode": "RBAC",
        "allow-privileged": "true",
        "service-cluster-ip-range": "10.78.0.0/24",
        "service-account-issuer": "https://kubernetes.invalid",
        "service-account-key-file": "accounts.pem",
        "service-account-signing-key-file": "accounts.pem",
    }
    command = [BIN / "kube-apiserver", *(f"--{key}={value}" for key, value in options.items())]
    with running(command, tmp_path / "log", cwd=tmp_path) as process:

        def is_ready():
            assert process.poll() is None, (tmp_path / "log").read_text()[-2000:]
            try:
                return http.get("/readyz").is_success
            except httpx.TransportError:
                return False

        eventually((tmp_path / "apiserver.key").exists, 60)
        tls = ssl.create_default_context(cafile=tmp_path / "apiserver.crt")
        headers = {"Authorization": f"Bearer {token}"}
        with httpx.Client(base_url=f"https://127.0.0.1:{port}", headers=headers, verify=tls, timeout=60) as http:
            eventually(is_ready, 200)
            yield http


def create(kubernetes, manifest):
    group = "/api/v1" if manifest["apiVersion"] == "v1" else f"/apis/{manifest['apiVersion']}"
    kinds = {each["kind"]: each for each in kubernetes.get(group).json()["resources"] if "/" not in each["name"]}
    kind = kinds[manifest["kind"]]
    path = f"{group}{'/namespaces/agentenv' if kind['namespaced'] else ''}/{kind['name']}"
    reply = kubernetes.post(path, json=manifest, params={"fieldValidation": "Strict"})
    assert (reply.status_code, reply.headers.get("Warning")) == (201, None), reply.text


def slice_of(nodes, terminating=()):
    return {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": "nodes", "labels": {"kubernetes.io/service-name": "aenv-nodes"}},
        "addressType": "IPv4",
        "endpoints": [
            {
                "addresses": [each.host.address],
                "nodeName": each.name,
                "conditions": {"terminating": each in terminating},
            }
            for each in nodes
        ],
    }


def test_the_manifests_are_accepted_and_an_endpoint_slice_adds_and_removes_a_node(fleet, api, kubernetes, tmp_path):
    for manifest in MANIFESTS:
        create(kubernetes, manifest)
    first, second, third = fleet.nodes
    kept = fleet.create_on(third)
    create(kubernetes, slice_of([first, second]))
    account = "/api/v1/namespaces/agentenv/serviceaccounts/aenv-scheduler"  # So that its Role is put to the test.
    (tmp_path / "token").write_text(kubernetes.post(f"{account}/token", json={"spec": {}}).json()["status"]["token"])
    discovery = f"""[scheduler.discovery]
mode = "kubernetes"
kubernetes.api_url = "{kubernetes.base_url}"
kubernetes.token_file = "{tmp_path}/token"
kubernetes.ca_file = "{tmp_path}/apiserver.crt"
"""

    def restart_schedulers(change):
        for scheduler in fleet.schedulers:
            scheduler.kill()
            scheduler.config = change(scheduler.config)
            scheduler.start()

    def assert_only_used(*nodes):
        eventually(
            lambda: fleet.statuses() == {each.name: "ready" if each in nodes else "closed" for each in fleet.nodes}
        )
        assert {fleet.node_of(Sandbox.create()) for _ in range(3)} == set(nodes)

    try:
        restart_schedulers(lambda config: config + discovery)
        assert_only_used(first, second)
        assert kept.commands.run("echo on").stdout == "on\n"
        kubernetes.put(f"{SLICES}/nodes", json=slice_of(fleet.nodes, terminating=[second])).raise_for_status()
        assert_only_used(first, third)
    finally:
        restart_schedulers(lambda config: config.removesuffix(discovery))
        fleet.wait_until_whole()


def test_the_config_in_the_manifests_is_valid():
    (config,) = [each["data"]["aenv.toml"] for each in MANIFESTS if each["kind"] == "ConfigMap"]
    assert msgspec.convert(tomllib.loads(config), Config).scheduler.discovery.mode == "kubernetes"


def test_compose_accepts_its_file_whose_config_names_its_nodes():
    variables = os.environ | {"AENV_API_KEY": "k" * 40, "AENV_CLUSTER_SECRET": "s" * 40}
    command = [BIN / "docker-compose", "-f", ROOT / "deploy/compose.yaml", "config", "--format", "json"]
    compose = json.loads(run(*command, env=variables, capture_output=True).stdout)
    config = msgspec.convert(tomllib.loads(compose["configs"]["aenv"]["content"]), Config)
    nodes = {each["hostname"]: each["environment"] for each in compose["services"].values() if each.get("privileged")}
    assert {each.id for each in config.scheduler.nodes} == nodes.keys()
    assert all(each["AENV_API_KEY"] and each["AENV_CLUSTER_SECRET"] for each in nodes.values())
