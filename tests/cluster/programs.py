"""The programs that a fleet is tested against, from conda-forge."""

import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx

from agentenv.files import creating
from tests.prepared import CACHE, DEPS, building, from_conda_forge
from tests.running_server import eventually, free_ports

PINS = {"etcd": "3.4.16", "kubernetes-server": "1.34.3", "docker-compose": "5.5.1"}
BIN = DEPS / "-".join(("cluster", *PINS.values())) / "bin"


def download():
    """Needs the network, and `micromamba`."""
    with building("cluster"):
        if not BIN.exists():
            with creating(BIN.parent) as scratch:
                from_conda_forge(scratch, *(f"{name}={version}" for name, version in PINS.items()))


def free_port():
    return free_ports(1)[0]


def answers(url, **options):
    try:
        return httpx.get(url, trust_env=False, **options).is_success
    except (httpx.TransportError, FileNotFoundError):
        return False


@contextmanager
def running(command, log, **options):
    with log.open("a") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def running_etcd(*flags):
    """Gives its URL."""
    url, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    options = {
        "listen-client-urls": url,
        "advertise-client-urls": url,
        "listen-peer-urls": peer,
        "initial-advertise-peer-urls": peer,
        "initial-cluster": f"default={peer}",
    }
    command = [BIN / "etcd", *flags, *(f"--{key}={value}" for key, value in options.items())]
    with tempfile.TemporaryDirectory(dir=CACHE, prefix="etcd-") as name, running(command, Path(name, "log"), cwd=name):
        eventually(lambda: answers(f"{url}/health"), 60)
        yield url
