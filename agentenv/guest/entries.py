"""Describing files, and walking trees of them."""

import os
import stat
from collections.abc import Iterator
from typing import Literal

from agentenv.guest import wire
from agentenv.guest.failures import Refused, printable
from agentenv.guest.users import Accounts

METADATA_PREFIX = "user.e2b."
BATCH_ITEMS_MAX = 512
_ENTRY_OVERHEAD_BYTES = 128


def describe(path: str, accounts: Accounts) -> wire.Entry:
    own = target = os.lstat(path)
    link_target = None
    if stat.S_ISLNK(own.st_mode):
        try:
            target = os.stat(path)
            link_target = printable(os.path.realpath(path))
        except OSError:
            link_target = printable(os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path))))
    kind: Literal["file", "directory", "symlink"] = "file"
    if stat.S_ISDIR(target.st_mode):
        kind = "directory"
    elif stat.S_ISLNK(target.st_mode):
        kind = "symlink"
    return wire.Entry(
        path=printable(path),
        kind=kind,
        size=own.st_size,
        mode=stat.S_IFMT(own.st_mode) | stat.S_IMODE(target.st_mode),
        owner=accounts.user_name(own.st_uid),
        group=accounts.group_name(own.st_gid),
        modified_ns=max(-(2**63), min(own.st_mtime_ns, 2**63 - 1)),
        link_target=link_target,
        metadata=_metadata(path),
    )


def size_bound(entry: wire.Entry) -> int:
    """At least the bytes that it takes in a frame."""
    texts = [entry.path, entry.owner, entry.group, entry.link_target or "", *entry.metadata, *entry.metadata.values()]
    return _ENTRY_OVERHEAD_BYTES + 3 * len(texts) + len("".join(texts).encode())


def metadata_names(file: str | int) -> list[str]:
    try:
        return [name for name in os.listxattr(file) if name.startswith(METADATA_PREFIX)]
    except OSError:  # A dangling link, or a file system without attributes.
        return []


def require_directory(path: str) -> None:
    if not stat.S_ISDIR(os.stat(path).st_mode):
        raise Refused("invalid_argument", f"path is not a directory: {path}")


def walk(root: str, depth: float = float("inf")) -> Iterator[tuple[str, bool] | None]:
    """Yield each path below `root` and whether it is a directory, depth first in name order, following no link.

    None marks a place to pause. A directory is read only after it has been yielded, and may have gone by then.
    """
    stack = [(root, True, 0)]
    while stack:
        path, is_directory, level = stack.pop()
        if level:
            yield path, is_directory
        if not is_directory or level >= depth:
            continue
        children = []
        try:
            with os.scandir(path) as scan:
                for child in scan:
                    children.append((child.path, child.is_dir(follow_symlinks=False), level + 1))
                    yield None
        except (FileNotFoundError, NotADirectoryError, PermissionError, ProcessLookupError):
            continue
        stack += sorted(children, reverse=True)


def _metadata(path: str) -> dict[str, str]:
    return {
        printable(name.removeprefix(METADATA_PREFIX)): os.getxattr(path, name).decode(errors="replace")
        for name in metadata_names(path)
    }
