"""Agent harnesses, as PyPI has them. Their pins conflict, so each has a directory of packages to itself.

To move a pin: echo 'harbor[e2b]==VERSION' | uv pip compile --python-version 3.13 --no-header --no-annotate -
"""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from agentenv.files import creating
from agentenv.vmm import base_image
from agentenv.vmm.debian import run
from tests.prepared import DEPS, ROOT, building

UV = "uv==0.14.0"
PYTHON_VERSION = "3.13"
PINS = {path.stem: path for path in sorted((ROOT / "tests/harness_pins").glob("*.txt"))}

NO_TELEMETRY = {
    "HARBOR_TELEMETRY": "0",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",  # Otherwise importing it fetches a price list.
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
}


def download():
    """Needs the network. It takes only wheels, so none of the harnesses' code runs."""
    with building("harnesses"):
        if missing := [name for name in PINS if not _packages(name).exists()]:
            # On the same file system, so that what several harnesses need is downloaded and stored once.
            with tempfile.TemporaryDirectory(dir=DEPS, prefix="uv-") as uv:
                run(sys.executable, "-m", "pip", "install", "--target", uv, UV)
                for name in missing:
                    _install(Path(uv), name)


def _install(uv, name):
    with creating(_packages(name)) as scratch:
        run(
            uv / "bin/uv", "pip", "install", "--system-certs", "--cache-dir", uv / "cache", "--link-mode=hardlink",
            "--python", sys.executable, "--python-version", PYTHON_VERSION, "--only-binary=:all:",
            "--target", scratch, "--requirements", PINS[name],
        )  # fmt: skip


def _packages(name):
    digest = hashlib.sha256(PYTHON_VERSION.encode() + PINS[name].read_bytes()).hexdigest()
    return DEPS / f"harness-{name}-{digest[:12]}"


def python(name, *arguments, home, variables):
    """Run Python with one harness's packages, in `home`, and return what it printed.

    The host's Python may be too old for them, so this is the `base` template's, started by that tree's own loader.
    """
    tree = base_image.base_tree(DEPS)
    libraries = tree / "usr/lib/x86_64-linux-gnu"
    loader = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries]
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "PYTHONUTF8": "1",
        "PYTHONHOME": str(tree / "usr"),
        "PYTHONPATH": str(_packages(name)),
        "PYTHONPYCACHEPREFIX": str(DEPS / "harness-bytecode"),  # The tree must stay as it is.
    }
    command = [*loader, tree / f"usr/bin/python{PYTHON_VERSION}", *arguments]
    done = subprocess.run(command, cwd=home, env=env | NO_TELEMETRY | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
    return done.stdout


def script(name):
    """The command that a harness installs under its own name."""
    return _packages(name) / "bin" / name
