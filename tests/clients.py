"""The stock clients that cannot share our environment: an old Python SDK, and the JavaScript ones with their Node."""

import hashlib
import shutil
import subprocess
import sys

from agentenv.files import creating
from tests.prepared import CACHE, ROOT, building

NODE_VERSION = "22.22.3"
OLD_PYTHON_SDK = "e2b==2.31.0"
JAVASCRIPT_SDKS = {"e2b": "2.62.1", "e2b-old": "2.31.0"}

_PINS = hashlib.sha256(repr((NODE_VERSION, OLD_PYTHON_SDK, JAVASCRIPT_SDKS, sys.version)).encode()).hexdigest()
CLIENTS = CACHE / f"clients-{_PINS[:12]}"
NODE = CLIENTS / "node/bin/node"
OLD_PYTHON = CLIENTS / "python/bin/python"

TOURS = ROOT / "tests/tours"


def python_tour(python=sys.executable):
    return [python, TOURS / "tour.py"]


def javascript_tour(sdk="e2b"):
    return [NODE, TOURS / "tour.mjs", CLIENTS / "node_modules" / sdk / "dist/index.mjs"]


def download():
    """Needs the network, and `npm` of any version."""
    with building("clients"):
        if not CLIENTS.exists():
            with creating(CLIENTS) as scratch:
                scratch.mkdir()
                _run(sys.executable, "-m", "venv", scratch / "python")
                _run(scratch / "python/bin/python", "-m", "pip", "install", "--quiet", OLD_PYTHON_SDK)
                _npm(scratch, "--ignore-scripts", *(f"{name}@npm:e2b@{pin}" for name, pin in JAVASCRIPT_SDKS.items()))
                _install_node(scratch / "node")


def _install_node(target):
    """The SDK needs a newer Node than Debian has. conda-forge's build comes first; the one on npm needs only `npm`."""
    if shutil.which("micromamba"):
        _run("micromamba", "create", "-qy", "-p", target, "-c", "conda-forge", f"nodejs={NODE_VERSION}")
    else:
        _npm(target, f"node@{NODE_VERSION}")
        (target / "bin").symlink_to("node_modules/node/bin")


def _npm(prefix, *arguments):
    _run("npm", "install", "--prefix", prefix, "--no-audit", "--no-fund", "--loglevel=error", *arguments)


def _run(*command):
    subprocess.run(command, check=True)
