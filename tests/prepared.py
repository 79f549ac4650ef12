"""What tests and benchmarks build once and keep in `.cache`. Only the Debian trees need the network."""

import fcntl
import os
from contextlib import contextmanager
from pathlib import Path

from agentenv.files import creating, opened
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
