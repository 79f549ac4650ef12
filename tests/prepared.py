"""What tests and benchmarks build once and keep in `.cache`. Only the Debian trees need the network."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from agentenv.files import creating, link_or_copy, opened
from agentenv.vmm import base_image, kit

ROOT = Path(__file__).parent.parent
CACHE = ROOT / ".cache"
DEPS = CACHE / "deps"


@contextmanager
def building(name):
    """Runs that start together build each thing once."""
    CACHE.mkdir(exist_ok=True)
    with opened(CACHE / f"{name}.lock", os.O_CREAT | os.O_RDWR) as fd:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield


def from_conda_forge(prefix, *pins):
    assert shutil.which("micromamba"), f"the tests take {', '.join(pins)} from conda-forge; install micromamba"
    subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *pins], check=True)


def kit_path():
    with building("kit"):
        return CACHE / "kits" / kit.ensure_kit(CACHE / "kits", DEPS)


def base_disk(size_mib):
    with building("disk"):
        tree = base_image.base_tree(DEPS)
        disk = CACHE / f"{tree.name}-{size_mib}.ext4"
        if not disk.exists():
            with creating(disk) as scratch:
                base_image.make_disk(tree, scratch, size_mib)
        return disk


def only_base(config):
    """The other stock templates take minutes to build, so a test that wants them says so."""
    return config if "[templates]" in config else f"{config}\n[templates]\ncode_interpreter = false\n"


def prepared_store(name="base", config="", sources=()):
    """A snapshot repository as `aenv-server --setup-only` makes it, which is made again when its sources change."""
    sources = [*(ROOT / "agentenv/vmm" / file for file in ("qemu.py", "driver.py", "base_image.py")), *sources]
    digest = hashlib.sha256((kit.recipe() + config).encode() + b"".join(path.read_bytes() for path in sources))
    home = CACHE / f"store-{name}-{digest.hexdigest()[:12]}"
    with building(f"store-{name}"):
        if not home.exists():
            for stale in sorted(CACHE.glob(f"store-{name}-*"), key=os.path.getmtime)[:-2]:
                shutil.rmtree(stale)
            with creating(home) as scratch:
                built, kits = kit_path(), scratch / "snapshot-store/kits"
                shutil.copytree(built, kits / built.name, symlinks=True, copy_function=link_or_copy)
                (kits / f"for-{kit.recipe()}").symlink_to(built.name)
                (scratch / "aenv.toml").write_text(only_base(config))
                variables = {"AENV_HOME_PATH": str(scratch), "AENV_DEPS_PATH": str(DEPS)}
                server = [sys.executable, "-m", "agentenv.server", "--config", scratch / "aenv.toml", "--setup-only"]
                subprocess.run(["unshare", "--net", *server], cwd=ROOT, env=os.environ | variables, check=True)
    return home / "snapshot-store"


def download():
    """The one step that needs the network."""
    with building("download"):
        kit.download(DEPS)
        base_image.base_tree(DEPS)
