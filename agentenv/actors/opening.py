"""From the operator's settings to an open repository that has this release's kit. Every call blocks."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from agentenv import files
from agentenv.config import Config
from agentenv.errors import Conflict
from agentenv.storage.objects import Bucket, Directory
from agentenv.storage.repository import Repository
from agentenv.storage.settings import Sources
from agentenv.vmm import kit


@contextmanager
def open_repository(config: Config) -> Iterator[Repository]:
    if oss := config.oss:
        repository = Repository(Bucket(oss), config.home / "kits", shared=True)
        repository.check_conditional_writes()
        yield repository
        return
    root = config.path(config.backend.posix_fs.snapshot_store)
    for folder in ("layers", "addresses", "templates", "snapshots"):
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
        if not shared:
            _remove_leftovers(repository)
        files.sync(root)
        yield repository


def _remove_leftovers(repository: Repository) -> None:
    named = repository.load({})[1]
    for key in repository.objects.list("snapshots") | repository.objects.list("scratch"):
        if key.split("/")[1] not in named:
            repository.objects.delete(key)


def ensure_kit(repository: Repository, config: Config) -> str:
    """No two builds of a kit are equal, so nodes that share a repository all take the first."""
    deps, recipe = config.path(config.deps_path), kit.recipe()
    if not config.oss:
        with files.opened(repository.kits.with_name("kits.lock"), os.O_CREAT | os.O_RDWR) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return kit.ensure_kit(repository.kits, deps)
    if not repository.kit_for(recipe):
        repository.put_kit(recipe, kit.ensure_kit(repository.kits, deps))
    kit_id = repository.kit_for(recipe)
    assert kit_id
    repository.get_kit(kit_id)
    return kit_id


def sources(config: Config) -> Sources:
    resolver = config.image.resolver
    return Sources(config.oss, config.image.cache.remote_blocks, resolver.insecure_registries, resolver.docker_config)
