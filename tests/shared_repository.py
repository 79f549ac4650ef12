"""Servers with empty homes on one repository, which starts as a copy of the prepared one."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from agentenv.files import link_or_copy
from agentenv.storage.objects import Bucket, Directory
from agentenv.storage.repository import Repository, pack, snapshot_key
from agentenv.vmm import kit
from tests.prepared import CACHE, prepared_store
from tests.running_server import running_server

NO_POOLS = "[pool]\nnetwork.enabled = false\nvmm.enabled = false\nwarm.enabled = false\n"


def seeded_bucket(s3):
    """Spares each run the building of the base template."""
    store = prepared_store()
    source, target = (Repository(each, store / "kits", shared=True) for each in (Directory(store), Bucket(s3.config())))
    templates, snapshots = source.load({})
    for snapshot in snapshots.values():
        for layer in snapshot.layers:
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                packed = Path(scratch, layer)
                target.put_packed(layer, pack(store / "layers" / layer, packed), packed)
        target.write(snapshot_key(snapshot.id), snapshot)
        target.put_kit(kit.recipe(), snapshot.kit)
    for template in templates.values():
        target.put_template(template)
    return target


@contextmanager
def seeded_directory():
    with tempfile.TemporaryDirectory(dir=CACHE, prefix="shared-") as name:
        root = Path(name).resolve() / "store"
        ignore = shutil.ignore_patterns("*.lock")
        shutil.copytree(prepared_store(), root, symlinks=True, copy_function=link_or_copy, ignore=ignore)
        yield root


@contextmanager
def node(config):
    with tempfile.TemporaryDirectory(dir=CACHE) as empty, running_server(NO_POOLS + config, Path(empty)) as server:
        yield server


def on_s3(s3, settings=""):
    return f'[snapshot]\nrepository_backend = "oss"\n{settings}\n{s3.toml()}'


def at(server):
    """The options that make an SDK call go to this server."""
    return {"api_url": server.url, "sandbox_url": server.url, "api_key": server.api_key}
