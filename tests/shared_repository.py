"""Servers with empty homes on one repository, which starts as a copy of the prepared one."""

import shutil
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from agentenv.files import link_or_copy
from agentenv.storage import cache, kits
from agentenv.storage.objects import Bucket, Directory
from agentenv.storage.packing import pack
from agentenv.storage.repository import Repository
from agentenv.vmm import kit
from tests.prepared import CACHE, prepared_store
from tests.remote_layers import free_addresses
from tests.running_server import eventually, running_server

NO_POOLS = "[pool]\nnetwork.enabled = false\nvmm.enabled = false\nwarm.enabled = false\n"


def seeded_bucket(s3):
    """Spares each run the building of the base template."""
    store = prepared_store()
    source, target = (Repository(each, store / "kits", shared=True) for each in (Directory(store), Bucket(s3.config())))
    templates, snapshots = source.load({})
    for snapshot in snapshots.values():
        for layer in snapshot.layers:
            with tempfile.NamedTemporaryFile(dir=CACHE) as copy:
                target.put_packed(layer, pack(store / "layers" / layer, Path(copy.name)))
        target.put_snapshot(snapshot)
        kits.put(target, kit.recipe(), snapshot.kit)
    for template in templates.values():
        target.put_template(template)
    return target


@contextmanager
def seeded_directory(store=None):
    with tempfile.TemporaryDirectory(dir=CACHE, prefix="shared-") as name:
        root = Path(name).resolve() / "store"
        ignore = shutil.ignore_patterns("*.lock")
        shutil.copytree(store or prepared_store(), root, symlinks=True, copy_function=link_or_copy, ignore=ignore)
        yield root


@contextmanager
def node(config):
    with tempfile.TemporaryDirectory(dir=CACHE) as empty, running_server(NO_POOLS + config, Path(empty)) as server:
        yield server


def on_s3(s3, settings="", front=None):
    endpoint = f"http://{front.host}" if front else s3.endpoint
    return f'[snapshot]\nrepository_backend = "oss"\n{settings}\n{s3.toml(endpoint=endpoint)}'


@contextmanager
def peers(config, count):
    """Nodes that fetch through each other."""
    addresses = free_addresses(count)
    p2p = f"[p2p]\nenabled = true\npeers = {addresses}\nfetch_timeout_ms = 50_000\n"
    with ExitStack() as stack:
        yield [stack.enter_context(node(f'{config}{p2p}listen_addr = "{each}"\n')) for each in addresses]


def empty_caches(*servers):
    """Once no device is left, whose pages the kernel would still have."""
    for server in servers:
        eventually(lambda server=server: not list(server.home.glob("devices/*.device")), 60)
    for server in servers:
        shutil.rmtree(cache.directory_of(server.home), ignore_errors=True)


def at(server):
    """The options that make an SDK call go to this server."""
    return {"api_url": server.url, "sandbox_url": server.url, "api_key": server.api_key}
