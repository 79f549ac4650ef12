"""The kits in a repository. Every call blocks.

A directory has them unpacked, and they run from there. A bucket has archives, which each node unpacks.
`kits/for-RECIPE` names the kit of a release: in a directory it is a link, and in a bucket a record.
"""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from agentenv import files
from agentenv.errors import AgentEnvError, NotFound
from agentenv.storage.objects import Directory, Listed
from agentenv.storage.repository import Repository, decode, encode

NEW_SECONDS = 24 * 3600  # So long a kit stays unused: one that was copied in by hand waits for its import.

_ID = "[0-9a-f]{32}"


class _Current(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    kit: Annotated[str, msgspec.Meta(pattern=rf"\A{_ID}\Z")]


def put(repository: Repository, recipe: str, kit: str) -> None:
    """The first for a recipe is the one that every node of that release uses."""
    with tempfile.NamedTemporaryFile(dir=repository.kits) as archive:
        _tar("--create", "--file", archive.name, "--directory", repository.kits / kit, ".")
        repository.objects.upload(_archive_key(kit), Path(archive.name))
    repository.objects.swap(f"kits/for-{recipe}", encode(_Current(kit=kit)), None)


def for_recipe(repository: Repository, recipe: str) -> str | None:
    return _named_by(repository, f"kits/for-{recipe}")


def get(repository: Repository, kit: str) -> None:
    if (repository.kits / kit).is_dir():
        return
    if not repository.objects.exists(key := _archive_key(kit)):
        raise NotFound(f"the kit {kit} is missing from the repository")
    with files.creating(repository.kits / kit) as scratch:
        scratch.mkdir()
        repository.objects.download(key, archive := scratch / "archive")
        _tar("--extract", "--file", archive, "--directory", scratch)
        archive.unlink()
        subprocess.run(["sync", "--file-system", scratch], check=True)


def stored(repository: Repository) -> dict[str, Listed]:
    """One entry for each kit, with the key `kits/ID`."""
    if isinstance(repository.objects, Directory):
        return {f"kits/{kit}": _measured(repository.kits / kit) for kit in _unpacked(repository.kits)}
    listed = repository.objects.list("kits")
    return {key.removesuffix(".tar.zst"): each for key, each in listed.items() if key.endswith(".tar.zst")}


def is_new(listed: Listed) -> bool:
    return listed.modified > time.time() - NEW_SECONDS


def delete(repository: Repository, kit: str) -> None:
    objects = repository.objects
    if isinstance(objects, Directory):
        return _remove_unpacked(repository.kits, kit)
    for key in objects.list("kits"):
        if key.startswith("kits/for-") and _named_by(repository, key) == kit:
            objects.delete(key)
    return objects.delete(_archive_key(kit))


def drop_copies(repository: Repository, in_use: Collection[str]) -> None:
    """Remove what this node has unpacked of kits that are gone from its bucket."""
    if not isinstance(repository.objects, Directory):
        for kit in _unpacked(repository.kits):
            if kit not in in_use and not repository.objects.exists(_archive_key(kit)):
                _remove_unpacked(repository.kits, kit)


def _archive_key(kit: str) -> str:
    return f"kits/{kit}.tar.zst"


def _named_by(repository: Repository, key: str) -> str | None:
    if not (found := repository.objects.get(key)):
        return None
    if re.fullmatch(_ID.encode(), found.content):  # As it was before it had a version.
        return found.content.decode()
    return decode(key, found.content, _Current).kit


def _unpacked(directory: Path) -> list[str]:
    return [path.name for path in directory.glob("*") if re.fullmatch(_ID, path.name)]


def _measured(kit: Path) -> Listed:
    size, arrived = 0, time.time()
    with suppress(FileNotFoundError):  # Another node is deleting it.
        size = sum(os.lstat(Path(at, name)).st_blocks * 512 for at, _, names in os.walk(kit) for name in names)
        arrived = kit.stat().st_ctime  # Unlike the other times, a copy does not keep this one.
    return Listed(size, arrived, kit.name)


def _remove_unpacked(directory: Path, kit: str) -> None:
    """It loses its names first, so that no half of it is ever run."""
    with suppress(FileNotFoundError):
        for link in directory.glob("for-*"):
            if link.is_symlink() and link.readlink().name == kit:
                link.unlink()
        (directory / kit).rename(directory / f"{kit}.swept")
        files.sync(directory)
        for swept in directory.glob("*.swept"):
            files.remove(swept)


def _tar(*arguments: str | Path) -> None:
    done = subprocess.run(["tar", "--zstd", "--numeric-owner", *arguments], capture_output=True, text=True, check=False)
    # For `--create`, 1 means that a file changed meanwhile. In a kit only the count of its hard links can.
    if done.returncode not in ((0, 1) if "--create" in arguments else (0,)):
        raise AgentEnvError(f"cannot pack or unpack a kit: {done.stderr[-500:]}")
