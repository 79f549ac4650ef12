"""From the operator's settings to an open repository that has this release's kit. Every call blocks."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agentenv import files
from agentenv.config import Config
from agentenv.errors import Conflict
from agentenv.model import new_id
from agentenv.storage import garbage, kits
from agentenv.storage.objects import Bucket, Directory
from agentenv.storage.repository import IDENTITY_KEY, Identity, Repository
from agentenv.storage.settings import Sources
from agentenv.vmm import kit
from agentenv.vmm.firecracker_release import find_binary

REMEMBERED = "repository-id"  # In the home: the shared repository that it uses.


@contextmanager
def open_repository(config: Config) -> Iterator[Repository]:
    if oss := config.oss:
        repository = Repository(Bucket(oss), config.home / "kits", shared=True)
        _refuse_another(repository, config)
        repository.check_conditional_writes()
        _remember(repository, config)
        yield repository
        return
    root = config.path(config.backend.posix_fs.snapshot_store)
    _refuse_another(Repository(Directory(root), root / "kits", shared=True), config)
    for folder in ("layers", "addresses", "digests", "templates", "snapshots"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    root.chmod(0o700)
    # One that has ever been shared stays so: the sweeper would delete what only other nodes need.
    shared = not root.is_relative_to(config.home) or (root / "nodes").exists()
    with files.opened(root / "server.lock", os.O_CREAT | os.O_RDWR) as lock:
        try:
            fcntl.flock(lock, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Conflict(f"another server is using {root}; to share it, move it out of every home") from None
        repository = Repository(Directory(root), root / "kits", shared=shared)
        if shared:
            _remember(repository, config)
        else:
            _remove_leftovers(repository, root)
        files.sync(root)
        yield repository


def _refuse_another(repository: Repository, config: Config) -> None:
    """The home's sandboxes may have their only copy in the old one, and would seem to have gone to other nodes."""
    if not (memo := config.home / REMEMBERED).exists():
        return
    found = repository.read(IDENTITY_KEY, Identity)
    if not found or found.id != memo.read_text(encoding="utf-8-sig").strip():
        raise Conflict(
            f"the repository is {'another than' if found else 'empty, and not'} the one that this home has used. "
            "Mount that one, or correct [snapshot] and [backend]. To change repositories, and leave templates and "
            f"uploaded sandboxes behind in the old one, delete {memo}"
        )


def _remember(repository: Repository, config: Config) -> None:
    files.read_or_create(config.home / REMEMBERED, repository.identify())


def _remove_leftovers(repository: Repository, root: Path) -> None:
    named = repository.load({})[1]
    for path in (*root.glob("snapshots/*"), *root.glob("scratch/*")):
        if path.name not in named:
            files.remove(path)


def node_id(config: Config) -> str:
    return files.read_or_create(config.home / "repository-node-id", new_id())


def ensure_kit(repository: Repository, config: Config) -> str:
    """Looked for again once this node holds it, since another may have been collecting it."""
    held, kit_id = None, _find_or_build_kit(repository, config)
    while repository.shared and held != kit_id:
        garbage.hold_at_start(repository, node_id(config), kit_id)
        held, kit_id = kit_id, _find_or_build_kit(repository, config)
    return kit_id


def _find_or_build_kit(repository: Repository, config: Config) -> str:
    """No two builds of a kit are equal, so nodes that share a repository all take the first."""
    deps, own = config.path(config.deps_path), config.machine.firecracker_path
    firecracker = find_binary(config.path(own) if own else None, deps) if config.machine.vmm == "firecracker" else None
    recipe = kit.recipe(firecracker)
    if not config.oss:
        with files.opened(repository.kits.with_name("kits.lock"), os.O_CREAT | os.O_RDWR) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return kit.ensure_kit(repository.kits, deps, firecracker)
    while not (kit_id := kits.for_recipe(repository, recipe)):
        kits.put(repository, recipe, kit.ensure_kit(repository.kits, deps, firecracker))
    kits.get(repository, kit_id)
    return kit_id


def sources(config: Config) -> Sources:
    resolver, blocks = config.image.resolver, config.image.cache.remote_blocks
    free_bytes_min = config.snapshot.min_free_mb << 20
    return Sources(config.oss, blocks, resolver.insecure_registries, resolver.docker_config, free_bytes_min)
