"""A volume's files by path, for the content API. Links resolve as if the volume were `/`. All of it blocks."""

import errno
import os
import posixpath
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NamedTuple

from agentenv.errors import AgentEnvError, Conflict, Invalid, NoSpace, NotFound, TooLarge
from agentenv.files import closing_fd
from agentenv.volumes.disk import Disk, open_regular
from agentenv.volumes.syscalls import open_in_root, path_of

ENTRIES_MAX = 100_000
LISTING_CHARACTERS_MAX = 20_000_000  # Of paths and links' targets. A guest can make each path 30,000 long.
REMOVAL_DEPTH_MAX = 256  # Each level holds descriptors of the server's.
OWNER = 1000  # The stock templates' `user`.
FILE_MODE, DIRECTORY_MODE = 0o644, 0o755

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY
_FAILURES: dict[int | None, tuple[type[AgentEnvError], str]] = {
    errno.ENOENT: (NotFound, "it, or a directory above it, does not exist"),
    errno.ENOTDIR: (NotFound, "it, or what is above it, is not a directory"),
    errno.EEXIST: (Conflict, "it already exists"),
    errno.ENOTEMPTY: (Conflict, "it is being written to"),
    errno.EISDIR: (Invalid, "it is a directory"),
    errno.EINVAL: (Invalid, "it is not a regular file"),
    errno.ELOOP: (Invalid, "its links go round in a circle"),
    errno.ENAMETOOLONG: (Invalid, "the name is too long"),
    errno.ENOSPC: (NoSpace, "the volume is full"),
    errno.EDQUOT: (NoSpace, "the server's disk is nearly full"),
}


class Entry(NamedTuple):
    path: str
    about: os.stat_result
    target: str | None


class Ownership(NamedTuple):
    uid: int | None = None
    gid: int | None = None
    mode: int | None = None

    def otherwise(self, uid: int, gid: int, mode: int) -> "Ownership":
        return Ownership(*(old if new is None else new for new, old in zip(self, (uid, gid, mode), strict=True)))

    def give(self, fd: int) -> None:
        if (self.uid, self.gid) != (None, None):
            os.chown(path_of(fd), -1 if self.uid is None else self.uid, -1 if self.gid is None else self.gid)
        if self.mode is not None:
            os.chmod(path_of(fd), self.mode)


def normal(path: str) -> str:
    """The form that the rest of this module takes."""
    if "\0" in path:
        raise Invalid("a path cannot have a zero byte")
    return posixpath.normpath("/" + path.lstrip("/"))


@contextmanager
def explained(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind, cause = _FAILURES.get(error.errno, (AgentEnvError, str(error.strerror)))
        raise kind(f"{path[:1000]!r}: {cause}") from None


def describe(disk: Disk, path: str) -> Entry:
    with _opened(disk, path, os.O_PATH | os.O_NOFOLLOW) as fd:
        return _entry(path, fd)


def change(disk: Disk, path: str, ownership: Ownership) -> Entry:
    with _opened(disk, path, os.O_PATH) as fd:
        ownership.give(fd)
    return describe(disk, path)


def listing(disk: Disk, path: str, depth: int) -> list[Entry]:
    entries: list[Entry] = []
    characters = 0

    def walk(parent: int, path: str, depth: int) -> None:
        nonlocal characters
        with closing_fd(os.open(".", _DIRECTORY, dir_fd=parent)) as directory, os.scandir(directory) as children:
            for child in children:
                if len(entries) == ENTRIES_MAX or characters > LISTING_CHARACTERS_MAX:
                    raise TooLarge(
                        f"there are over {ENTRIES_MAX} entries, or {LISTING_CHARACTERS_MAX} characters of paths; "
                        "list a smaller directory, or less deep"
                    )
                with (
                    suppress(FileNotFoundError),
                    closing_fd(os.open(child.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=directory)) as fd,
                ):
                    entries.append(entry := _entry(posixpath.join(path, child.name), fd))
                    characters += len(entry.path) + len(entry.target or "")
                    if depth > 1 and stat.S_ISDIR(entry.about.st_mode):
                        walk(fd, entry.path, depth - 1)

    with _opened(disk, path, _DIRECTORY) as top:
        walk(top, path, depth)
    return sorted(entries, key=lambda entry: entry.path)


def make_directory(disk: Disk, path: str, ownership: Ownership, parents: bool) -> Entry:
    """With `parents`, as `mkdir -p`."""
    if parents:
        _make_missing(disk, posixpath.dirname(path), ownership)
    try:
        _make_one(disk, path, ownership)
    except FileExistsError:
        if not (parents and stat.S_ISDIR(describe(disk, path).about.st_mode)):
            raise
    return describe(disk, path)


def remove(disk: Disk, path: str) -> None:
    if path == "/":
        raise Invalid("a volume's root cannot be removed; delete the volume instead")
    above, name = posixpath.split(path)
    with _opened(disk, above, _DIRECTORY) as parent:
        _remove_tree(parent, name, REMOVAL_DEPTH_MAX)
        os.fsync(parent)


def open_to_read(disk: Disk, path: str) -> int:
    with _opened(disk, path, os.O_PATH) as fd:
        return open_regular(fd, os.O_RDONLY)


def begin_file(disk: Disk) -> int:
    """A file with no name, so an upload that fails leaves nothing and spoils nothing."""
    disk.check_room()
    return os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o600, dir_fd=disk.root)


def append(disk: Disk, fd: int, data: bytes) -> None:
    disk.check_room()
    while data:
        data = data[os.write(fd, data) :]


def finish_file(disk: Disk, fd: int, path: str, ownership: Ownership, force: bool | None) -> Entry:
    """`force` makes missing parents. Only when it is False is an existing file kept."""
    above, name = posixpath.split(path)
    if force:
        _make_missing(disk, above, ownership)
    with _opened(disk, above, _DIRECTORY) as parent:
        with suppress(FileNotFoundError):
            old = os.stat(name or ".", dir_fd=parent, follow_symlinks=False)
            if stat.S_ISDIR(old.st_mode):
                raise OSError(errno.EISDIR, "a directory")
            if stat.S_ISREG(old.st_mode):
                ownership = ownership.otherwise(old.st_uid, old.st_gid, old.st_mode & 0o777)
        ownership.otherwise(OWNER, OWNER, FILE_MODE).give(fd)
        os.fsync(fd)
        try:
            os.link(path_of(fd), name, dst_dir_fd=parent)
        except FileExistsError:
            if force is False:
                raise
            os.link(path_of(fd), scratch := f".upload-{os.urandom(8).hex()}", dst_dir_fd=parent)
            try:
                os.rename(scratch, name, src_dir_fd=parent, dst_dir_fd=parent)
            except OSError:
                os.unlink(scratch, dir_fd=parent)
                raise
        os.fsync(parent)
    return _entry(path, fd)


def _opened(disk: Disk, path: str, flags: int) -> AbstractContextManager[int]:
    return closing_fd(open_in_root(disk.root, path, flags))


def _entry(path: str, fd: int) -> Entry:
    about = os.fstat(fd)
    return Entry(path, about, os.readlink("", dir_fd=fd) if stat.S_ISLNK(about.st_mode) else None)


def _remove_tree(parent: int, name: str, depth: int) -> None:
    """`shutil.rmtree` has no limit on depth in newer Pythons, and holds all of a directory's names at once."""
    with suppress(IsADirectoryError):
        os.unlink(name, dir_fd=parent)
        return
    if not depth:
        raise Invalid(f"the directory is nested over {REMOVAL_DEPTH_MAX} deep; remove it from a sandbox")
    with closing_fd(os.open(name, _DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)) as fd, os.scandir(fd) as children:
        for child in children:
            with suppress(FileNotFoundError):
                _remove_tree(fd, child.name, depth - 1)
    os.rmdir(name, dir_fd=parent)


def _make_one(disk: Disk, path: str, ownership: Ownership) -> None:
    disk.check_room()
    above, name = posixpath.split(path)
    with _opened(disk, above, _DIRECTORY) as parent:
        os.mkdir(name or ".", dir_fd=parent)
        with closing_fd(os.open(name, _DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)) as made:
            ownership.otherwise(OWNER, OWNER, DIRECTORY_MODE).give(made)
            os.fsync(made)


def _make_missing(disk: Disk, path: str, ownership: Ownership) -> None:
    so_far = ""
    for name in filter(None, path.split("/")):
        so_far += f"/{name}"
        with suppress(FileExistsError):
            _make_one(disk, so_far, ownership._replace(mode=None))
