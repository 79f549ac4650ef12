"""A fleet whose nodes and gateways each have a network namespace, on a bridge inside the closed one."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import httpx
from e2b import Sandbox

from tests.cluster.programs import BIN, answers, free_port, running_etcd
from tests.prepared import CACHE, DEPS, ROOT, only_base
from tests.running_server import Server, _client_variables, eventually
from tests.s3 import running_s3
from tests.shared_repository import NO_POOLS, on_s3, seeded_bucket

LEASE_SECONDS = 10
HUB = "10.77.0.1"  # The closed namespace's own address.
NOT_ROOT = ["unshare", "--map-user=65534"]  # With no privilege, but still able to read this checkout.
SERVER = [sys.executable, "-m", "agentenv.server"]


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, text=True, **options)


def accepts(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def on(node):
    return {"X-Agentenv-Node-Id": node.name}


def through(gateway, sandbox):
    return Sandbox.connect(sandbox.sandbox_id, api_url=gateway.url, sandbox_url=gateway.url)


class Host:
    """A network namespace. It lasts as long as a process is in it."""

    def __init__(self, number):
        self.address, self._link = f"10.77.0.{number}", f"fleet{number}"
        holder = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        self._holder = subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        self._holder.stdout.readline()
        self.enter = ["nsenter", f"--net=/proc/{self._holder.pid}/ns/net"]
        run(
            "ip",
            "link",
            "add",
            self._link,
            "up",
            "master",
            "fleet",
            "type",
            "veth",
            "peer",
            "eth0",
            "netns",
            self._holder.pid,
        )
        script = f"link set lo up\nlink set eth0 up\naddress add {self.address}/24 dev eth0\n"
        run(*self.enter, "ip", "-batch", "-", input=script)

    @contextmanager
    def partitioned(self):
        """Its packets vanish, and nobody is told."""
        run("ip", "link", "set", self._link, "nomaster")
        try:
            yield
        finally:
            run("ip", "link", "set", self._link, "master", "fleet")

    def close(self):
        run("ip", "link", "delete", self._link)
        self._holder.communicate()


class Part:
    """A gateway or a scheduler."""

    def __init__(self, role, directory, address, config, variables, enter=()):
        self.role, self.address, self.config = role, address, config
        self._file = directory / f"{role}-{address}.toml"
        self._command, self._variables = [*enter, *NOT_ROOT, *SERVER, "--config", self._file, role], variables
        self.url, self.process = f"http://{address}", None

    @property
    def log(self):
        return self._file.with_suffix(".log").read_text()

    def launch(self):
        self._file.write_text(self.config)
        with self._file.with_suffix(".log").open("a") as log:
            self.process = subprocess.Popen(
                self._command, cwd=ROOT, env=os.environ | self._variables, stdout=log, stderr=log
            )

    def wait(self):
        def is_up():
            if self.process.poll() is not None:
                raise RuntimeError(f"the {self.role} ended:\n{self.log[-5000:]}")
            host, port = self.address.split(":")
            return answers(f"{self.url}/health") if self.role == "gateway" else accepts(host, int(port))

        eventually(is_up, 120)

    def start(self):
        self.launch()
        self.wait()

    def kill(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        return self.process.wait(60)


class Node(Server):
    def __init__(self, name, host, home, config, variables):
        super().__init__(home, config)
        self.name, self.host, self.port, self.url = name, host, 8000, f"http://{host.address}:8000"
        self.api_key = self.http.headers["X-API-Key"] = variables["AENV_API_KEY"]
        self.http.base_url = self.url
        places = {"API_ADDR": "0.0.0.0:8000", "AENV_HOME_PATH": str(home), "AENV_DEPS_PATH": str(DEPS)}
        self._variables = variables | places | {"AENV_NODE_ID": name}

    def launch(self):
        (self.home / "aenv.toml").write_text(only_base(self.config))
        command = [*self.host.enter, *SERVER, "--config", self.home / "aenv.toml"]
        with (self.home / "server.log").open("a") as log:
            self.process = subprocess.Popen(
                command, cwd=ROOT, env=os.environ | self._variables, stdout=log, stderr=log, start_new_session=True
            )

    def wait(self):
        eventually(self._is_healthy, 300)

    def start(self):
        self.launch()
        self.wait()

    def lose_power(self):
        self.kill()
        for pid in self.processes():
            os.kill(pid, signal.SIGKILL)


class Fleet:
    """It stands in for the `server` fixture: `url`, `port` and `http` lead to the first gateway."""

    def __init__(self, port, api_key):
        self.nodes, self.gateways, self.schedulers = [], [], []
        self.port, self.url, self.api_key = port, f"http://127.0.0.1:{port}", api_key
        self.http = httpx.Client(base_url=self.url, headers={"X-API-Key": api_key}, timeout=120)
        self.client_variables = _client_variables(self.url, api_key)

    kill_sandboxes = Server.kill_sandboxes

    @property
    def log(self):
        return "".join(each.log for each in (*self.nodes, *self.gateways, *self.schedulers))

    def statuses(self):
        listed = self.http.get("/nodes")
        return {each["id"]: each["status"] for each in listed.json()} if listed.is_success else {}

    def wait_until_whole(self):
        eventually(lambda: self.statuses() == {node.name: "ready" for node in self.nodes}, 90)

    def etcdctl(self, *arguments):
        return run(BIN / "etcdctl", "--endpoints", self.etcd, *arguments, capture_output=True, errors="replace").stdout

    @contextmanager
    def reconfigured(self, node, more):
        def restart(config):
            node.kill()
            node.config = config
            node.start()
            self.wait_until_whole()

        usual = node.config
        try:
            restart(usual + more)
            yield
        finally:
            restart(usual)

    def create_on(self, node, template="base", **more):
        made = self.http.post(
            "/sandboxes", json={"templateID": template, "timeout": 600} | more, headers=on(node) | self._as_team()
        )
        return Sandbox.connect(made.raise_for_status().json()["sandboxID"])

    def node_of(self, sandbox):
        """The one node that runs it."""
        (node,) = [
            node
            for node in self.nodes
            if node.process.poll() is None
            if sandbox.sandbox_id
            in {each["sandboxID"] for each in node.http.get("/sandboxes", headers=self._as_team()).json()}
        ]
        return node

    def _as_team(self):
        return {"X-API-Key": os.environ["E2B_API_KEY"]}


@contextmanager
def _bridge(s3_port, gateway_port):
    """S3 listens on loopback, and the single-node tests expect their server there."""
    run("ip", "-batch", "-", input=f"link add fleet up type bridge\naddress add {HUB}/24 dev fleet\n")
    Path("/proc/sys/net/ipv4/conf/fleet/route_localnet").write_text("1")
    rules = f"""table ip fleet {{
        chain inward {{ type nat hook prerouting priority -100; ip daddr {HUB} tcp dport {s3_port} dnat to 127.0.0.1; }}
        chain outward {{ type nat hook output priority -100;
            ip daddr 127.0.0.1 tcp dport {gateway_port} dnat to 10.77.0.20:8080; }}
        chain source {{ type nat hook postrouting priority 100; ip saddr 127.0.0.1 oifname fleet masquerade; }}
    }}"""
    run("nft", "-f", "-", input=rules)
    try:
        yield
    finally:
        run("nft", "delete", "table", "ip", "fleet")
        run("ip", "link", "delete", "fleet")


def _stop(node):
    try:
        if node.process.poll() is None:
            node.process.send_signal(signal.SIGCONT)
            node.kill(signal.SIGTERM)
        left = node.processes()
    finally:
        node.process.kill()
        if node.processes():
            (node.home / "lease").unlink(missing_ok=True)
            run(*node.host.enter, *SERVER, "uninstall", cwd=ROOT, env=os.environ | node._variables)
        node.http.close()
        shutil.copy(node.home / "server.log", CACHE / f"last-{node.name}.log")
    assert (node.process.returncode, left) == (0, {}), node.log[-5000:]


@contextmanager
def running_fleet(nodes=3, gateways=2, schedulers=2, node_config=NO_POOLS, lease_seconds=LEASE_SECONDS, store=None):
    """The E2B variables point at it for the length of the block. With `store` it shares that directory, not S3."""
    fleet = Fleet(free_port(), f"e2b_{secrets.token_hex(20)}")
    fleet.variables = {"AENV_CLUSTER_SECRET": secrets.token_hex(32)}
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=CACHE, prefix="fleet-"))).resolve()
        fleet.etcd = stack.enter_context(running_etcd())
        if store:
            s3_port, repository = free_port(), f'[backend.posix_fs]\nsnapshot_store = "{store}"\n'
        else:
            seeded_bucket(s3 := stack.enter_context(running_s3()))
            s3_port, repository = httpx.URL(s3.endpoint).port, on_s3(s3).replace("127.0.0.1", HUB)
        stack.enter_context(_bridge(s3_port, fleet.port))

        def host(number):
            stack.callback((made := Host(number)).close)
            return made

        def launch(part, among, stop):
            part.launch()
            among.append(part)
            stack.callback(stop)

        def stop_part(part):
            part.kill()
            (CACHE / f"last-{part.role}-{part.address}.log").write_text(part.log)

        addresses = [f"{HUB}:{9090 + index}" for index in range(schedulers)]
        common = (
            f'[cluster]\nschedulers = {json.dumps(addresses)}\n[sandbox_proxy]\ndomains = ["localhost:{fleet.port}"]\n'
        )
        hosts = {f"node-{index}": host(10 + index) for index in range(nodes)}
        listed = ", ".join(f'{{id = "{name}", endpoint = "{each.address}:8000"}}' for name, each in hosts.items())
        for address in addresses:
            config = f'[scheduler]\ngrpc_listen_addr = "{address}"\nlease_secs = {lease_seconds}\nnodes = [{listed}]\n'
            part = Part(
                "scheduler", directory, address, f'{config}etcd.endpoints = ["{fleet.etcd}"]\n', fleet.variables
            )
            launch(part, fleet.schedulers, partial(stop_part, part))
        for index in range(gateways):
            its, config = host(20 + index), f'{common}[gateway]\nhttp_listen_addr = "0.0.0.0:8080"\n'
            part = Part("gateway", directory, f"{its.address}:8080", config, fleet.variables, its.enter)
            launch(part, fleet.gateways, partial(stop_part, part))
        config = node_config + common + repository
        for name, its in hosts.items():
            (directory / name).mkdir()
            node = Node(name, its, directory / name, config, fleet.variables | {"AENV_API_KEY": fleet.api_key})
            launch(node, fleet.nodes, partial(_stop, node))
        for part in (*fleet.schedulers, *fleet.nodes, *fleet.gateways):
            part.wait()
        fleet.wait_until_whole()
        stack.callback(fleet.http.close)
        stack.callback(fleet.kill_sandboxes)
        stack.enter_context(mock.patch.dict(os.environ, fleet.client_variables))
        yield fleet
