"""The stock clients that cannot share our environment: an old Python SDK, and the JavaScript ones with their Node."""

import hashlib
import sys

from agentenv.files import creating
from agentenv.vmm.debian import run
from tests.prepared import CACHE, ROOT, building, from_conda_forge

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
    """Needs the network, `micromamba`, and `npm` of any version."""
    with building("clients"):
        if not CLIENTS.exists():
            with creating(CLIENTS) as scratch:
                scratch.mkdir()
                run(sys.executable, "-m", "venv", scratch / "python")
                run(scratch / "python/bin/python", "-m", "pip", "install", "--quiet", OLD_PYTHON_SDK)
                sdks = (f"{name}@npm:e2b@{pin}" for name, pin in JAVASCRIPT_SDKS.items())
                run("npm", "install", "--prefix", scratch, "--no-audit", "--no-fund", "--ignore-scripts", *sdks)
                from_conda_forge(scratch / "node", f"nodejs={NODE_VERSION}")  # Debian's is too old for the SDK.
