"""Uploaded archives: `<team>/<hash>.tar`, uncompressed. The files are the only state, and each appears whole."""

import gzip
import hashlib
import hmac
import os
import re
import secrets
import time
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from agentenv import files
from agentenv.errors import Busy, Forbidden, Invalid, TooLarge
from agentenv.images.build_archives import CHUNK_BYTES, Archive
from agentenv.images.build_settings import BuildConfig
from agentenv.tasks import in_thread

URL_SECONDS = 3600
RECEIVING_PER_TEAM_MAX = 64
FILES_PER_TEAM_MAX = 10_000


class Uploads:
    def __init__(self, home: Path, config: BuildConfig) -> None:
        self.bytes_max = config.upload_mib_max << 20
        self._directory, self._config = home / "builds" / "uploads-v1", config
        self._directory.mkdir(parents=True, exist_ok=True)
        self._secret = files.read_or_create(home / "secrets" / "upload-seed", secrets.token_hex(32)).encode()
        self._receiving: Counter[str] = Counter()

    def has(self, team: str, name: str) -> bool:
        """Asking counts as a use, so that what a client was told is there does not expire before its build."""
        try:
            os.utime(self._path(team, name))
        except FileNotFoundError:
            return False
        return True

    def permit(self, team: str, name: str) -> tuple[int, str]:
        """Until when this one archive may be uploaded without a key, and the signature that says so."""
        expires = int(time.time()) + URL_SECONDS
        return expires, self._signature(team, name, expires)

    def check_permit(self, team: str, name: str, expires: int, signature: str) -> None:
        if not hmac.compare_digest(signature.encode(), self._signature(team, name, expires).encode()):
            raise Forbidden("this is not an upload URL that the server gave")
        if expires < time.time():
            raise Forbidden("this upload URL has expired; ask for a new one")

    async def receive(self, team: str, name: str, body: AsyncIterator[bytes]) -> None:
        if self._receiving[team] >= RECEIVING_PER_TEAM_MAX:
            raise Busy(f"the team already has {RECEIVING_PER_TEAM_MAX} uploads under way")
        self._receiving[team] += 1
        try:
            with self.scratch() as received:
                async for chunk in body:
                    await in_thread(self.append, received, chunk)
                await in_thread(self._store, received, self._path(team, name))
        finally:
            self._receiving[team] -= 1

    @contextmanager
    def opened(self, team: str, name: str) -> Iterator[IO[bytes]]:
        if not self.has(team, name):
            raise Invalid(f"the files with the hash {name} were not uploaded, or have expired")
        with self._path(team, name).open("rb") as file:
            yield file

    def scratch(self) -> IO[bytes]:
        """A file with no name, so that not even a crash leaves it behind."""
        return open(os.open(self._directory, os.O_TMPFILE | os.O_RDWR, 0o600), "r+b")

    def append(self, file: IO[bytes], chunk: bytes) -> None:
        if file.tell() + len(chunk) > self.bytes_max:
            raise TooLarge(f"the files are over the limit of {self._config.upload_mib_max} MiB (build.upload_mib_max)")
        file.write(chunk)

    def expire(self) -> None:
        """Blocks."""
        for directory in self._directory.iterdir():
            self._trim(directory)

    def _store(self, received: IO[bytes], target: Path) -> None:
        with self.scratch() as unpacked:
            received.flush()
            if os.pread(received.fileno(), 2, 0) == b"\x1f\x8b":
                self._decompress(received, unpacked)
                received = unpacked
            received.seek(0)
            Archive(received, self.bytes_max)
            received.flush()
            os.fsync(received.fileno())
            target.parent.mkdir(exist_ok=True)
            target.unlink(missing_ok=True)
            with files.opened(target.parent) as directory, suppress(FileExistsError):  # The same, sent twice at once.
                os.link(f"/proc/self/fd/{received.fileno()}", target.name, dst_dir_fd=directory)
        self._trim(target.parent)

    def _decompress(self, source: IO[bytes], target: IO[bytes]) -> None:
        source.seek(0)
        try:
            with gzip.open(source) as reader:
                while chunk := reader.read(CHUNK_BYTES):
                    self.append(target, chunk)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise Invalid(f"the upload is damaged gzip data: {error}") from None

    def _trim(self, directory: Path) -> None:
        found = []
        for path in directory.iterdir():
            with suppress(FileNotFoundError):
                found.append((path.stat(), path))
        room_bytes = self._config.uploads_per_team_mib_max << 20
        for newer, (status, path) in enumerate(sorted(found, key=lambda each: -each[0].st_mtime)):
            room_bytes -= status.st_size
            crowded = newer and (room_bytes < 0 or newer >= FILES_PER_TEAM_MAX)
            if crowded or status.st_mtime < time.time() - self._config.upload_secs:
                path.unlink(missing_ok=True)

    def _path(self, team: str, name: str) -> Path:
        if not re.fullmatch(r"[0-9a-f]{64}", name):
            raise Invalid(f"{name[:100]!r} is not a hash of 64 lower-case hexadecimal digits")
        return self._directory / hashlib.sha256(team.encode()).hexdigest()[:32] / f"{name}.tar"

    def _signature(self, team: str, name: str, expires: int) -> str:
        return hmac.new(self._secret, repr((team, name, expires)).encode(), "sha256").hexdigest()
