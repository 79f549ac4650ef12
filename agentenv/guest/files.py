"""File requests. They run as root: the user decides only who owns what is made."""

import os
import stat
from collections import deque
from contextlib import suppress

import msgspec

from agentenv.guest import wire
from agentenv.guest.entries import (
    BATCH_ITEMS_MAX,
    METADATA_PREFIX,
    describe,
    metadata_names,
    require_directory,
    size_bound,
    walk,
)
from agentenv.guest.failures import CLOSED, DONE, Refused, Reply, failure
from agentenv.guest.handles import Handle
from agentenv.guest.loop import Job, Loop
from agentenv.guest.users import Accounts, User


class File(Handle):
    """A regular file. Anything else could block the agent."""

    def __init__(self, path: str, flags: int) -> None:
        self.fd = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o644)
        self._failed_write: wire.Failed | None = None
        mode = os.fstat(self.fd).st_mode
        if not stat.S_ISREG(mode):
            self.close()
            raise Refused(
                "invalid_argument", f"{path} is {'a directory' if stat.S_ISDIR(mode) else 'not a plain file'}"
            )

    def read(self, size: int, reply: Reply) -> None:
        reply(wire.Data(os.read(self.fd, size)))

    def write(self, data: bytes, reply: Reply) -> None:
        rest = memoryview(data)
        try:
            while rest and not self._failed_write:  # Writes sent behind a failed one must not leave a hole.
                rest = rest[os.write(self.fd, rest) :]
        except OSError as error:
            self._failed_write = failure(error)
        reply(self._failed_write or DONE)

    def with_size(self, entry: wire.Entry) -> wire.Entry:
        """A reader needs the size of what it reads, not of a link to it."""
        return msgspec.structs.replace(entry, size=os.fstat(self.fd).st_size)

    def seek(self, offset: int) -> None:
        os.lseek(self.fd, offset, os.SEEK_SET)

    def close(self) -> None:
        os.close(self.fd)


class Listing(Handle):
    def __init__(self, loop: Loop, path: str, depth: int, accounts: Accounts) -> None:
        require_directory(path)
        self._loop = loop
        self._accounts = accounts
        self._walk = walk(path, max(depth, 1))
        self._waiting: deque[Reply] = deque()

    def read(self, size: int, reply: Reply) -> None:
        self._waiting.append(reply)
        if len(self._waiting) == 1:
            self._loop.start(self._answer_reads())

    def close(self) -> None:
        while self._waiting:
            self._waiting.popleft()(CLOSED)

    def _answer_reads(self) -> Job:
        while self._waiting:
            entries: list[wire.Entry] = []
            answer: wire.Answer = wire.Entries(entries)
            size = 0
            try:
                for found in self._walk:
                    if found:
                        with suppress(FileNotFoundError, ProcessLookupError):  # It went away meanwhile.
                            entries.append(describe(found[0], self._accounts))
                            size += size_bound(entries[-1])
                    yield
                    if not self._waiting:
                        return
                    if len(entries) >= BATCH_ITEMS_MAX or size >= wire.CHUNK_BYTES_MAX:
                        break
            except Exception as error:
                answer = failure(error)
            self._waiting.popleft()(answer)


def create(path: str, user: User, metadata: dict[str, str]) -> File:
    _make_parents(path, user)
    file = File(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    try:
        with suppress(PermissionError):  # Files in /proc have no owner to change.
            os.fchown(file.fd, user.uid, user.gid)
        for name in metadata_names(file.fd):
            os.removexattr(file.fd, name)
        for key, value in metadata.items():
            os.setxattr(file.fd, METADATA_PREFIX + key, value.encode())
    except Exception:
        file.close()
        raise
    return file


def make_directory(path: str, user: User) -> None:
    if os.path.isdir(path):
        raise Refused("already_exists", f"directory already exists: {path}")
    _make_parents(path, user)
    _make_one_directory(path, user)


def move(source: str, destination: str, user: User) -> None:
    os.lstat(source)  # A missing source must not leave new parents behind.
    _make_parents(destination, user)
    os.rename(source, destination)


def remove(path: str, reply: Reply) -> Job:
    try:
        try:
            with suppress(FileNotFoundError, NotADirectoryError):
                os.unlink(path)
        except IsADirectoryError:
            yield from _remove_tree(path)
    except Exception as error:
        reply(failure(error))
    else:
        reply(DONE)


def _remove_tree(root: str) -> Job:
    directories = [root]
    for found in walk(root):
        if found and found[1]:
            directories.append(found[0])
        elif found:
            with suppress(FileNotFoundError):
                os.unlink(found[0])
        yield
    for directory in reversed(directories):
        with suppress(FileNotFoundError):
            os.rmdir(directory)
        yield


def _make_parents(path: str, user: User) -> None:
    missing = []
    while not os.path.isdir(path := os.path.dirname(path)):
        missing.append(path)
    for directory in reversed(missing):
        _make_one_directory(directory, user)


def _make_one_directory(path: str, user: User) -> None:
    try:
        os.mkdir(path, 0o755)
    except FileExistsError:
        if not os.path.isdir(path):
            raise Refused("invalid_argument", f"path already exists but is not a directory: {path}") from None
    else:
        os.chown(path, user.uid, user.gid)
