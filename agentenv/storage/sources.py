"""The fetcher's reads of files, the object store and registries. Each is one attempt."""

import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import assert_never

import msgspec
import trio
from obstore.store import S3Store

from agentenv import errors
from agentenv.files import opened
from agentenv.storage import fetching
from agentenv.storage.fetching import Blob, InFile, InRegistry, InStore
from agentenv.storage.s3 import open_store, reporting_store_errors
from agentenv.storage.settings import Login, OssConfig, Sources

# Takes a place, a digest, an offset and a size. The registry client is built on this package, so it is handed in.
ReadRegistry = Callable[[Sources, Login | None, InRegistry, str, int, int], Awaitable[bytes]]


class Reader:
    def __init__(self, home: Path, read_registry: ReadRegistry) -> None:
        self._home, self._read_registry = home, read_registry
        self._store: tuple[OssConfig, S3Store] | None = None

    def settings(self) -> Sources:
        """Read each time, so that new credentials end a stall."""
        try:
            return msgspec.json.decode(fetching.sources_path(self._home).read_bytes(), type=Sources)
        except FileNotFoundError:
            return Sources()

    def read(self, blob: Blob, offset: int, size: int) -> bytes:
        """Blocks. Call it from one of trio's threads."""
        match place := blob.place:
            case InFile():
                data = _read_file(place, offset, size)
            case InStore():
                data = self._read_store(place, offset, size)
            case InRegistry():
                login = self._login(place.login) if place.login else None
                data = trio.from_thread.run(
                    self._read_registry, self.settings(), login, place, blob.digest, offset, size
                )
            case _:
                assert_never(place)
        if len(data) != size:
            raise errors.Damaged(f"blob {blob.digest} ends before byte {offset + size}")
        return data

    def _read_store(self, place: InStore, offset: int, size: int) -> bytes:
        if (config := self.settings().oss) is None:
            raise errors.AgentEnvError(f"{place.key} is in an object store, and [backend.oss] is not set")
        if not (store := self._store) or store[0] != config:
            store = self._store = config, open_store(config, retries=0)
        try:
            with reporting_store_errors(place.key):
                return store[1].get_range(place.key, start=offset, length=size).to_bytes()
        except errors.NotFound as error:
            raise errors.Damaged(str(error)) from None
        except errors.Forbidden:
            self._store = None  # The next attempt runs `credential_process` again.
            raise

    def _login(self, name: str) -> Login:
        try:
            return msgspec.json.decode(fetching.login_path(self._home, name).read_bytes(), type=Login)
        except FileNotFoundError:
            raise errors.Forbidden(f"the registry login {name} is not set") from None


def _read_file(place: InFile, offset: int, size: int) -> bytes:
    try:
        with opened(place.path) as fd:
            return os.pread(fd, size, place.offset + offset)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        folder = Path(place.path).parent
        if folder.name == "blobs" and not folder.exists():  # A collection leaves that, even if it is empty.
            raise errors.Unavailable(f"the repository that has {place.path} is not mounted") from None
        raise errors.Damaged(f"there is no file {place.path}") from None
    except OSError as error:
        raise errors.Unavailable(f"cannot read {place.path}: {error.strerror}") from None
