"""Garbage collection of a repository that several nodes share. Every call blocks.

Each node lists what it uses in `nodes/`, and each collection what it means to delete in `condemned/`. Both write
their own list first and read the others' afterwards, so at least one sees the other: the collector then spares the
object, or the node waits until the collection is over and looks again.
"""

import time
from collections import Counter
from collections.abc import Callable
from typing import Literal

import msgspec

from agentenv.model import Template, new_id
from agentenv.storage import kits
from agentenv.storage.objects import Listed
from agentenv.storage.repository import Address, Custody, Repository, encode

DELETING_SECONDS_MAX = 120  # What is left waits for the next collection.
CONDEMNED_SECONDS = 1200  # Then its collector has died. The difference allows for slow requests and wrong clocks.
COLLECTION_POLL_SECONDS = 0.5
SCRATCH_SECONDS = 24 * 3600

# Names go before what they name.
_COLLECTED = ("sandboxes", "snapshots", "traces", "digests", "addresses", "layers", "blobs", "chunks")


class Holding(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    at: float
    names: frozenset[str]  # Ids of layers, snapshots, sandboxes and kits, and digests.


class Amount(msgspec.Struct, frozen=True):
    objects: int
    bytes: int


class Report(msgspec.Struct, frozen=True):
    usage: dict[str, Amount]  # By folder, before the collection.
    garbage: dict[str, Amount]
    nodes: dict[str, float]  # When each last changed what it holds.


def holding_key(node_id: str) -> str:
    return f"nodes/{node_id}.json"


def hold(repository: Repository, node_id: str, names: frozenset[str]) -> None:
    """From now on the node holds exactly these."""
    repository.objects.put_in_order(holding_key(node_id), encode(Holding(at=time.time(), names=names)))


def hold_at_start(repository: Repository, node_id: str, name: str) -> None:
    """Add to what a node holds before its actors run. If the thing exists after this, it stays."""
    names = held.names if (held := repository.read(holding_key(node_id), Holding)) else frozenset()
    if name not in names:
        hold(repository, node_id, names | {name})
    while name in condemned(repository):
        time.sleep(COLLECTION_POLL_SECONDS)


def condemned(repository: Repository) -> set[str]:
    lists = (each.record for each in repository.read_all("condemned", Holding, {}).values())
    return {name for each in lists if each.at > time.time() - CONDEMNED_SECONDS for name in each.names}


def collect(repository: Repository, *, dry_run: bool) -> Report:
    objects = repository.objects
    listed = {key: each for folder in _COLLECTED for key, each in objects.list(folder).items()}
    stored_kits = kits.stored(repository)
    usage = _amounts(listed | stored_kits | objects.list("templates"))
    listed |= {key: each for key, each in stored_kits.items() if not kits.is_new(each)}
    marked = _mark(repository)
    garbage = {key: each for key, each in listed.items() if _name(key) not in marked}
    if not dry_run:
        garbage = {key: garbage[key] for key in _delete(repository, list(garbage))}
        for key, each in (objects.list("scratch") | objects.list("condemned")).items():
            if each.modified < time.time() - SCRATCH_SECONDS:
                objects.delete(key)
    return Report(usage, _amounts(garbage), {_name(key): each.modified for key, each in objects.list("nodes").items()})


def collect_own(repository: Repository, in_use: Callable[[], set[str]], *, dry_run: bool) -> Report:
    """A repository that is not shared has no garbage but kits: the sweeper takes the rest as it is freed."""
    listed = {
        key: each for folder in (*_COLLECTED, "templates") for key, each in repository.objects.list(folder).items()
    }
    stored_kits, needed = kits.stored(repository), in_use()
    garbage = {key: each for key, each in stored_kits.items() if not kits.is_new(each) and _name(key) not in needed}
    for key in () if dry_run else garbage:
        kits.delete(repository, _name(key))
    return Report(_amounts(listed | stored_kits), _amounts(garbage), {})


def _delete(repository: Repository, keys: list[str]) -> list[str]:
    if not keys:
        return []
    notice, deleted = f"condemned/{new_id()}.json", []
    deadline = time.time() + DELETING_SECONDS_MAX
    repository.write(notice, Holding(at=time.time(), names=frozenset(map(_name, keys))))
    try:
        marked = _mark(repository)
        for key in keys:
            if time.time() < deadline and _name(key) not in marked:
                if key.startswith("kits/"):
                    kits.delete(repository, _name(key))
                else:
                    repository.objects.delete(key)
                deleted.append(key)
    finally:
        repository.objects.delete(notice)
    return deleted


def _mark(repository: Repository) -> set[str]:
    """Holdings are read first: a node lets go of something only after it has written what names it."""
    marked = {name for each in repository.read_all("nodes", Holding, {}).values() for name in each.record.names}
    snapshots = []
    for custody in repository.read_all("sandboxes", Custody, {}).values():
        if offer := custody.record.offer:
            marked.add(offer.id)
            snapshots.append(offer.snapshot)
    templates = repository.read_all("templates", Template, {}).values()
    for name in {name for each in templates for name in each.record.tags.values()}:
        if snapshot := repository.get_snapshot(name):
            snapshots.append(snapshot)
    marked.update(name for snapshot in snapshots for name in (snapshot.id, snapshot.kit, *snapshot.layers))
    addresses = repository.read_all("addresses", Address, {})
    return marked | {each.record.name for key, each in addresses.items() if _name(key) in marked}


def _name(key: str) -> str:
    return key.split("/")[1].removesuffix(".json")


def _amounts(listed: dict[str, Listed]) -> dict[str, Amount]:
    counts, sizes, files = Counter[str](), Counter[str](), set()
    for key, each in listed.items():
        counts[folder := key.partition("/")[0]] += 1
        if (file := each.stamp if folder == "layers" else key) not in files:  # Equal layers are one file.
            sizes[folder] += each.size
            files.add(file)
    return {folder: Amount(count, sizes[folder]) for folder, count in counts.items()}
