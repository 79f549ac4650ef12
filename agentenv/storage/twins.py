"""Deduplication of the layers that were published by hard link, and so with no digest. Every call blocks.

Each gets its digest later, in `digests/`. Equal layers then become names of one file, so the file system counts the
references, and deleting one layer never harms another.
"""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from agentenv import files
from agentenv.errors import Damaged
from agentenv.model import LayerId, new_id
from agentenv.storage.objects import Directory
from agentenv.storage.packing import content_digest
from agentenv.storage.repository import Repository


class Digest(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    content: str


class Twins:
    def __init__(self, repository: Repository, objects: Directory, local: Path) -> None:
        self._repository, self._root, self._local = repository, objects.root, local
        self._by_digest = defaultdict[str, list[LayerId]](list)
        known = repository.read_all("digests", Digest, {})
        self._digests = {Path(key).stem: each.record.content for key, each in known.items()}
        for layer, digest in sorted(self._digests.items()):
            self._by_digest[digest].append(layer)

    def candidates(self) -> list[LayerId]:
        """Of a shared repository only those that this node has, so that the nodes share the work."""
        published = sorted(path.name for path in self._root.glob("layers/*") if not path.suffix)
        return [layer for layer in published if not self._repository.shared or (self._local / layer).exists()]

    def join(self, layer: LayerId) -> None:
        """Give it a digest, and the file of the first layer that has the same. The caller holds a lease on it."""
        with suppress(FileNotFoundError, Damaged):  # It or its twin is gone, or is for those who read it to report.
            if layer not in self._digests:
                self._digests[layer] = digest = content_digest(self._path(layer))
                self._repository.write(f"digests/{layer}.json", Digest(content=digest))
                self._by_digest[digest].append(layer)
            digest = self._digests[layer]
            first = self._path(next((each for each in self._by_digest[digest] if self._path(each).exists()), layer))
            names = (self._path(layer), self._local / layer)
            copies = [path for path in names if path.exists() and _could_be_one(path, first)]
            if copies and content_digest(first) == digest:  # It may have rotted since.
                for path in copies:
                    self._replace(path, first)

    def _path(self, layer: LayerId) -> Path:
        return self._root / "layers" / layer

    def _replace(self, path: Path, by: Path) -> None:
        """Whoever has the old file open keeps it. Both are synced and map the same, so a crash may leave either."""
        scratch = self._root / "scratch" / new_id()
        try:
            files.link_or_copy(by, scratch)
            if scratch.samefile(by):  # Otherwise that file has all the links that it can.
                scratch.rename(path)
        finally:
            scratch.unlink(missing_ok=True)


def _could_be_one(path: Path, other: Path) -> bool:
    return path.stat().st_dev == other.stat().st_dev and not path.samefile(other)
