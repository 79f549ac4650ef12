"""The two places that a repository can be in, a directory or an S3 bucket, behind one interface. Every call blocks.

An object appears whole or not at all, and is durable when the call that wrote it returns.
"""

import fcntl
import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from agentenv import files, metrics
from agentenv.errors import Conflict, NotFound, Unavailable
from agentenv.model import new_id
from agentenv.storage.fetching import InFile, InStore
from agentenv.storage.s3 import open_store, reporting_store_errors
from agentenv.storage.settings import OssConfig

if TYPE_CHECKING:
    from obstore import PutMode

PART_BYTES_MIN = 8 << 20
PARTS_MAX = 10_000  # S3's own limit.
PARTS_AT_ONCE = 4
RECORD_RETRIES = 3  # Somebody waits for these, so an outage must soon be an error.


class Listed(NamedTuple):
    size: int
    modified: float
    stamp: str  # Changes when the content does.


class Stored(NamedTuple):
    content: bytes
    version: str  # For `swap`.


class Objects(ABC):
    _anchor: tuple[str, bytes] | None = None

    def anchor(self, key: str, content: bytes) -> None:
        """From now on, an object is believed to be missing only while this one is there.

        An unmounted directory looks like an empty one, and a bucket that is gone answers 404.
        """
        self._anchor = key, content

    def get(self, key: str) -> Stored | None:
        if not (found := self._get(key)):
            self._check_anchor()
        return found

    def _check_anchor(self) -> None:
        if self._anchor and not ((found := self._get(self._anchor[0])) and found.content == self._anchor[1]):
            raise Unavailable(f"the repository is unmounted or replaced: its {self._anchor[0]} is gone or differs")

    @abstractmethod
    def _get(self, key: str) -> Stored | None: ...

    @abstractmethod
    def exists(self, key: str) -> bool: ...

    @abstractmethod
    def list(self, folder: str) -> dict[str, Listed]:
        """By key, at any depth."""

    @abstractmethod
    def put(self, key: str, content: bytes) -> None: ...

    def put_in_order(self, key: str, content: bytes) -> None:
        """For a key with one writer, whose content never repeats: no earlier call can take effect after this one."""
        self.put(key, content)

    @abstractmethod
    def swap(self, key: str, content: bytes, version: str | None) -> bool:
        """Write only if the object still has this version, or with None if there is none."""

    @abstractmethod
    def upload(self, key: str, source: Path) -> None: ...

    @abstractmethod
    def upload_pieces(self, key: str, pieces: Iterator[bytes], size: int) -> None:
        """If the iterator raises, nothing is stored."""

    @abstractmethod
    def download(self, key: str, target: Path) -> None: ...

    @abstractmethod
    def delete(self, key: str) -> None: ...

    @abstractmethod
    def place(self, key: str) -> InFile | InStore:
        """Where the fetcher finds it."""


class Directory(Objects):
    """Several hosts may share it if `flock` works across them."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def _get(self, key: str) -> Stored | None:
        try:
            content = (self.root / key).read_bytes()
        except FileNotFoundError:
            return None
        return Stored(content, hashlib.sha256(content).hexdigest())

    def exists(self, key: str) -> bool:
        found = (self.root / key).exists()
        self._check_anchor()
        return found

    def list(self, folder: str) -> dict[str, Listed]:
        found = {}
        for directory, _, names in os.walk(self.root / folder, onerror=_raise_unless_missing):
            for path in (Path(directory, name) for name in names):
                with suppress(FileNotFoundError):
                    stat = path.stat()
                    stamp = f"{stat.st_ino}/{stat.st_mtime_ns}/{stat.st_size}"
                    found[str(path.relative_to(self.root))] = Listed(stat.st_blocks * 512, stat.st_mtime, stamp)
        self._check_anchor()
        return found

    def put(self, key: str, content: bytes) -> None:
        with self._creating(key) as scratch:
            scratch.touch(0o600)
            scratch.write_bytes(content)

    def swap(self, key: str, content: bytes, version: str | None) -> bool:
        self._check_anchor()
        with files.opened(self.root / "swap.lock", os.O_CREAT | os.O_RDWR) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            found = self.get(key)
            if unchanged := (found.version if found else None) == version:
                self.put(key, content)
        return unchanged

    def upload(self, key: str, source: Path) -> None:
        with self._creating(key) as scratch:
            files.link_or_copy(source, scratch)

    def upload_pieces(self, key: str, pieces: Iterator[bytes], size: int) -> None:
        with self._creating(key) as scratch, scratch.open("wb") as file:
            file.writelines(pieces)

    def download(self, key: str, target: Path) -> None:
        files.link_or_copy(self.root / key, target)

    def delete(self, key: str) -> None:
        path = self.root / key
        self._check_anchor()
        with suppress(FileNotFoundError):
            path.unlink()
            files.sync(path.parent)
        if key.count("/") > 1:
            with suppress(OSError):
                path.parent.rmdir()
                files.sync(path.parent.parent)

    def place(self, key: str) -> InFile:
        return InFile(str(self.root / key))

    @contextmanager
    def _creating(self, key: str) -> Iterator[Path]:
        """The scratch name is unique, since two nodes may write the same key at once."""
        target, scratch = self.root / key, self.root / "scratch" / new_id()
        self._check_anchor()  # What is written under a mount point is hidden by the next mount.
        scratch.parent.mkdir(exist_ok=True)
        try:
            yield scratch
            files.sync(scratch)
            is_new = not target.parent.exists()
            target.parent.mkdir(parents=True, exist_ok=True)
            scratch.rename(target)
        finally:
            scratch.unlink(missing_ok=True)
        for directory in Path(key).parents if is_new else [Path(key).parent]:
            files.sync(self.root / directory)


def _raise_unless_missing(error: OSError) -> None:
    """A folder that cannot be read must not pass for an empty one: all that it names would look like garbage."""
    if not isinstance(error, FileNotFoundError):
        raise error


class Bucket(Objects):
    def __init__(self, config: OssConfig) -> None:
        with reporting_store_errors("the repository"):
            self._records, self._bulk = open_store(config, retries=RECORD_RETRIES), open_store(config)

    @metrics.bucket_operation("get_bytes")
    def _get(self, key: str) -> Stored | None:
        with suppress(NotFound), reporting_store_errors(key):
            result = self._records.get(key)
            version = result.meta["e_tag"] or ""
            return Stored(result.bytes().to_bytes(), version)
        return None

    def exists(self, key: str) -> bool:
        return self._version(key) is not None

    @metrics.bucket_operation("exists")
    def _version(self, key: str) -> str | None:
        with suppress(NotFound), reporting_store_errors(key):
            return self._records.head(key)["e_tag"] or ""
        return None

    @metrics.bucket_operation("list")
    def list(self, folder: str) -> dict[str, Listed]:
        with reporting_store_errors(folder):
            return {
                each["path"]: Listed(each["size"], each["last_modified"].timestamp(), each["e_tag"] or new_id())
                for each in self._records.list(folder).collect()
                if each["size"]  # None of ours is empty. Consoles and copying tools make such objects for folders.
            }

    @metrics.bucket_operation("put_bytes")
    def put(self, key: str, content: bytes) -> None:
        with reporting_store_errors(key):
            self._records.put(key, content, use_multipart=False)
        metrics.UPLOADED_BYTES.labels("put_bytes").inc(len(content))

    def put_in_order(self, key: str, content: bytes) -> None:
        """A request that has timed out may still arrive, so each is made on a condition."""
        for _ in range(1 + RECORD_RETRIES):
            if self.swap(key, content, self._version(key)):
                return
        raise Unavailable(f"{key} in the object store keeps changing; retry")

    @metrics.bucket_operation("swap")
    def swap(self, key: str, content: bytes, version: str | None) -> bool:
        """False may also be the answer to a repeat of a write that did happen, so look before giving up."""
        mode: PutMode = "create" if version is None else {"e_tag": version}
        with suppress(Conflict, NotFound), reporting_store_errors(key):
            self._records.put(key, content, mode=mode, use_multipart=False)
            return True
        return False

    def upload(self, key: str, source: Path) -> None:
        self._upload(key, source, source.stat().st_size)

    def upload_pieces(self, key: str, pieces: Iterator[bytes], size: int) -> None:
        self._upload(key, pieces, size)

    @metrics.bucket_operation("put_file")
    def _upload(self, key: str, source: Path | Iterator[bytes], size: int) -> None:
        part_bytes = max(PART_BYTES_MIN, -(-size // PARTS_MAX))
        with reporting_store_errors(key):
            self._bulk.put(key, source, chunk_size=part_bytes, max_concurrency=PARTS_AT_ONCE)
        metrics.UPLOADED_BYTES.labels("put_file").inc(size)

    @metrics.bucket_operation("get_to_file")
    def download(self, key: str, target: Path) -> None:
        with target.open("wb") as file, reporting_store_errors(key):
            for piece in self._bulk.get(key).stream():
                file.write(piece)

    @metrics.bucket_operation("delete")
    def delete(self, key: str) -> None:
        with suppress(NotFound), reporting_store_errors(key):
            self._records.delete(key)

    def place(self, key: str) -> InStore:
        return InStore(key)
