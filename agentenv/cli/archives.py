"""Local directories as tar files."""

import os
import tarfile
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BufferedRandom
from pathlib import Path

from e2b_dockerfile_utils.dockerignore import PatternMatcher

from agentenv.cli.failures import Failure


@contextmanager
def packed(
    root: Path, ignored: Sequence[str] = (), extra: Mapping[str, Path] | None = None
) -> Iterator[BufferedRandom]:
    """With modes and links, but no owners. `ignored` are the lines of a .dockerignore."""
    try:
        matcher = PatternMatcher(list(ignored))
    except ValueError as error:
        raise Failure(f".dockerignore: {error}") from None
    with tempfile.TemporaryFile() as file:
        with tarfile.open(fileobj=file, mode="w") as archive:
            for name, path in (dict(_walk(root, "", matcher)) | dict(extra or {})).items():
                archive.add(path, name, recursive=False, filter=_anonymous)
        file.seek(0)
        yield file


def _walk(directory: Path, prefix: str, matcher: PatternMatcher) -> Iterator[tuple[str, Path]]:
    for entry in sorted(os.listdir(directory)):
        name, path = prefix + entry, directory / entry
        if is_wanted := not matcher.matches(name):
            yield name, path
        if (is_wanted or matcher.may_match_under(name)) and not path.is_symlink() and path.is_dir():
            yield from _walk(path, f"{name}/", matcher)


def _anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mtime = int(member.mtime)  # A fraction would cost each member a header more.
    return member
