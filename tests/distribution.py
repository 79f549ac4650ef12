"""What `make dist` builds, made with no network from packages that were fetched beforehand."""

import hashlib
import os
import subprocess
import sys
import tomllib

from agentenv.files import creating
from tests.prepared import DEPS, ROOT, building

CONSTRAINTS = ROOT / "constraints.txt"


def _requirements():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = settings["project"]
    return settings["build-system"]["requires"] + project["dependencies"] + project["optional-dependencies"]["server"]


def _wheels():
    wanted = repr((sys.version_info[:2], _requirements(), CONSTRAINTS.read_text()))
    return DEPS / f"wheels-{hashlib.sha256(wanted.encode()).hexdigest()[:12]}"


def download():
    with building("wheels"):
        if not _wheels().exists():
            with creating(_wheels()) as scratch:
                command = ["wheel", "--quiet", "--constraint", CONSTRAINTS, "--wheel-dir", scratch, *_requirements()]
                subprocess.run([sys.executable, "-m", "pip", *command], check=True)


def offline(*command):
    """Run something that uses pip."""
    subprocess.run(command, env=os.environ | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(_wheels())}, check=True)


def build(directory):
    offline(sys.executable, ROOT / "deploy/bundle.py", directory)
    return directory
