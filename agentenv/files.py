"""Blocking file plumbing that several parts share."""

import errno
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from agentenv.errors import Conflict


def sync(path: Path) -> None:
    """Make a file's content, or a directory's names, durable."""
    with opened(path) as fd:
        os.fsync(fd)


def opened(path: Path | str, flags: int = os.O_RDONLY) -> AbstractContextManager[int]:
    return closing_fd(os.open(path, flags, 0o600))


@contextmanager
def closing_fd(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


@contextmanager
def creating(target: Path) -> Iterator[Path]:
    """Give a scratch path that becomes `target`, file or directory, only if the block succeeds."""
    scratch = target.with_name(f"{target.name}.tmp")
    target.parent.mkdir(parents=True, exist_ok=True)
    remove(scratch)
    try:
        yield scratch
        scratch.rename(target)
    finally:
        remove(scratch)


def write_durably(target: Path, content: bytes, mode: int = 0o600) -> None:
    with creating(target) as scratch:
        scratch.touch(mode)
        scratch.write_bytes(content)
        sync(scratch)
    sync(target.parent)


def link_or_copy(source: Path | str, target: Path | str) -> None:
    """For immutable files: a hard link where the file system allows one, else a copy that keeps the holes."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM, errno.EMLINK):
            raise
        with open(source, "rb") as reader, open(target, "xb") as writer:
            while block := reader.read(64 * 1024):
                if block.count(0) == len(block):
                    writer.seek(len(block), os.SEEK_CUR)
                else:
                    writer.write(block)
            writer.truncate()
        shutil.copymode(source, target)


def path_digest(path: Path) -> str:
    """For naming what a home has on the host. It must never change: that is how a server finds its VMs and links."""
    return hashlib.sha256(bytes(path)).hexdigest()


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def sole_use(directory: Path) -> Iterator[None]:
    """Create a directory that only root may enter, and keep other servers out of it."""
    directory.mkdir(parents=True, exist_ok=True)
    directory.chmod(0o700)
    with opened(directory / "server.lock", os.O_CREAT | os.O_RDWR) as fd:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Conflict(f"another server is using {directory}; stop it, or give this one its own") from None
        yield


def read_or_create(path: Path, content: str) -> str:
    """A one-line secret, which is made if the file does not exist."""
    if not path.exists():
        write_durably(path, f"{content}\n".encode())
    return path.read_text(encoding="utf-8-sig").strip()
