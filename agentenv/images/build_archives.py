"""COPY as a function from one tar archive to another, which the guest unpacks. Every call blocks.

The host only reads archives: no member ever becomes a file here.
"""

import hashlib
import io
import lzma
import posixpath
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from tarfile import TarFile, TarInfo
from typing import IO, NamedTuple

from e2b_dockerfile_utils import PatternMatcher

from agentenv.errors import Invalid, TooLarge

MEMBERS_MAX = 500_000
CHUNK_BYTES = 512 * 1024
HEADER_BYTES_MAX = 256 * 1024
PATH_CHARACTERS_MAX = 4096
INDEX_CHARACTERS_MAX = 256 * 1024 * 1024  # All headers together, which stay in memory.
_MASKED = ("etc/hosts", "etc/hostname")  # As in a container, each sandbox has its own mounted there.
_LINKS_MAX = 40
_EXTENDED_HEADERS = (b"L", b"K", b"x", b"g", b"X")


class Source(NamedTuple):
    path: str  # In the archive. Empty for its root.
    name: str  # What it was asked for as, which differs if that is a link.


class Placement(NamedTuple):
    """How sources land in the directory where the guest unpacks them."""

    directory: str = "/"
    rename: str | None = None  # For a lone file.
    new_directory: bool = False  # It takes after a source that is a directory.
    owner: tuple[int, int] | None = None
    keep_owners: bool = False  # If there is no `owner`. Otherwise root owns all.
    mode: int | None = None


class _Member(TarInfo):
    def _proc_member(self, tar: TarFile) -> TarInfo:
        """tarfile's hook for subclasses. It would read an extended header whole, however large."""
        if self.type in _EXTENDED_HEADERS and self.size > HEADER_BYTES_MAX:
            raise TooLarge(f"the archive has a header of more than {HEADER_BYTES_MAX} bytes")
        return super()._proc_member(tar)  # type: ignore[misc, no-any-return]


class Archive:
    """An uncompressed tar, or with `compressed` any that Docker's ADD would unpack."""

    def __init__(
        self, file: IO[bytes], bytes_max: int, ignored: tuple[str, ...] = (), *, compressed: bool = False
    ) -> None:
        self._bytes_max = bytes_max
        self._members: dict[str, TarInfo] = {"": _directory()}
        self._all: dict[str, TarInfo] = {}  # A hard link may lead to a file that is ignored.
        with _reading():
            self._tar = TarFile.open(fileobj=file, mode="r:*" if compressed else "r:", tarinfo=_Member)
            self._index(PatternMatcher(list(ignored)) if ignored else None)

    def read(self, path: str, bytes_max: int) -> bytes | None:
        """The content of a small file, if there is one."""
        member = self._members.get(self._follow(_clean(path)))
        if member is None or not member.isreg():
            return None
        if member.size > bytes_max:
            raise TooLarge(f"{path} is over the limit of {bytes_max} bytes")
        return b"".join(self._content(member))

    def select(self, patterns: tuple[str, ...], *, follow_links: bool) -> list[Source]:
        """As in Docker, a wildcard may match nothing, but a plain name must exist."""
        sources = []
        for pattern in patterns:
            wanted = _clean(pattern)
            if (self._follow(wanted) if follow_links else wanted) in self._members:
                found = [wanted]
            elif has_wildcard(wanted):
                found = self._glob(wanted)
            else:
                raise Invalid(f"{pattern!r} is not among the uploaded files, or .dockerignore leaves it out")
            for path in found:
                real = self._follow(path) if follow_links else path
                sources.append(Source(real if real in self._members else path, posixpath.basename(path)))
        return sources

    def is_directory(self, source: Source) -> bool:
        if source.path not in self._members:
            raise Invalid(f"/{source.path} is not a kind of file that can be copied")
        return self._members[source.path].isdir()

    def nested(self, source: Source) -> "Archive | None":
        """The source as an archive, if it is one. Its name plays no part."""
        member = self._members[source.path]
        if not member.isreg():
            return None
        with _reading():
            file = self._tar.extractfile(member)
            assert file
            try:
                TarFile.open(fileobj=file, tarinfo=_Member).close()
            except tarfile.ReadError:
                return None
            file.seek(0)
        inner = Archive(file, self._bytes_max, compressed=True)
        return inner if inner._all else None  # A file of zeros passes for an empty archive.

    def digest(self, sources: list[Source]) -> str:
        """Of names, modes and contents. Times and owners do not count, as in Docker's cache."""
        digest = hashlib.sha256(repr([source.name for source in sources]).encode())
        for header, member in self._placed(sources, Placement(new_directory=True)):
            digest.update(repr((header.name, header.type, header.mode, header.linkname, header.size)).encode())
            for chunk in self._content(member) if header.size else ():
                digest.update(chunk)
        return digest.hexdigest()

    def stream(self, sources: list[Source], placement: Placement) -> Iterator[bytes]:
        """A new archive, in chunks of CHUNK_BYTES."""
        buffer = bytearray()
        for piece in self._pieces(sources, placement):
            buffer += piece
            while len(buffer) >= CHUNK_BYTES:
                yield bytes(buffer[:CHUNK_BYTES])
                del buffer[:CHUNK_BYTES]
        yield bytes(buffer)

    def _pieces(self, sources: list[Source], placement: Placement) -> Iterator[bytes]:
        for header, member in self._placed(sources, placement):
            if _clean(f"{placement.directory}/{header.name}") in _MASKED:
                continue
            with _reading():
                yield header.tobuf(tarfile.GNU_FORMAT)
            if header.size:
                yield from self._content(member)
                yield bytes(-header.size % tarfile.BLOCKSIZE)
        yield bytes(2 * tarfile.BLOCKSIZE)

    def _placed(self, sources: list[Source], placement: Placement) -> Iterator[tuple[TarInfo, TarInfo]]:
        """New headers, each with the member that has its content. A directory gives its contents, not itself."""
        for source in sources:
            if not self.is_directory(source):
                member = self._members[source.path]
                yield _header(placement.rename or source.name, member, placement), member
                continue
            if placement.new_directory and source.path:
                yield _header(".", self._members[source.path], placement), self._members[source.path]
            prefix = f"{source.path}/".lstrip("/")
            first_names: dict[int, str] = {}
            for path, member in self._members.items():
                if path and path.startswith(prefix):
                    header = _header(path.removeprefix(prefix), member, placement)
                    if member.isreg() and first_names.setdefault(member.offset, header.name) != header.name:
                        header.type, header.linkname, header.size = tarfile.LNKTYPE, first_names[member.offset], 0
                    yield header, member

    def _content(self, member: TarInfo) -> Iterator[bytes]:
        with _reading():
            file = self._tar.extractfile(member)
            assert file
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    def _index(self, ignored: PatternMatcher | None) -> None:
        total_bytes = characters = 0
        for count, member in enumerate(self._tar):
            total_bytes += member.size
            characters += len(member.name + member.linkname)
            characters += sum(64 + len(key) + len(value) for key, value in member.pax_headers.items())
            if characters > INDEX_CHARACTERS_MAX:
                raise TooLarge(f"the archive's headers take more than {INDEX_CHARACTERS_MAX} characters")
            if max(count, len(self._members)) > MEMBERS_MAX or total_bytes > self._bytes_max:
                raise TooLarge(f"the archive holds more than {MEMBERS_MAX} files or {self._bytes_max} bytes")
            if len(member.name) > PATH_CHARACTERS_MAX or posixpath.normpath(member.name).split("/")[0] == "..":
                raise Invalid(f"the archive's member {member.name[:200]!r} is outside it, or its name is too long")
            path = _clean(member.name)
            if member.islnk() and _clean(member.linkname) not in self._all:
                raise Invalid(f"the archive's hard link {path!r} leads to none of its files")
            if path:
                self._all[path] = self._all[_clean(member.linkname)] if member.islnk() else member
                if not (ignored and ignored.matches(path)):
                    self._add(path)

    def _add(self, path: str) -> None:
        missing, parent = [], path
        while (parent := posixpath.dirname(parent)) not in self._members:
            missing.append(parent)
        for parent in reversed(missing):
            self._members[parent] = self._all.get(parent) or _directory()
        self._members[path] = self._all[path]

    def _glob(self, pattern: str) -> list[str]:
        parts = pattern.replace("[^", "[!").split("/")
        found = {path for path in self._members if path and _matches(parts, path.split("/"))}
        return sorted(path for path in found if posixpath.dirname(path) not in found)

    def _follow(self, path: str) -> str:
        """Resolve links as if the archive were the root."""
        done, rest, links = "", path.split("/"), 0
        while rest:
            step = _clean(f"{done}/{rest.pop(0)}")
            if (member := self._members.get(step)) and member.issym() and (links := links + 1) <= _LINKS_MAX:
                done, rest = "" if member.linkname.startswith("/") else done, member.linkname.split("/") + rest
            else:
                done = step
        return done


def of_one_file(name: str, content: bytes) -> Archive:
    header = TarInfo(name)
    header.size, header.mode = len(content), 0o644
    whole = header.tobuf() + content + bytes(-len(content) % tarfile.BLOCKSIZE + 2 * tarfile.BLOCKSIZE)
    return Archive(io.BytesIO(whole), len(content))


def has_wildcard(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


def _matches(pattern: list[str], path: list[str]) -> bool:
    reached = {0}  # How many parts of the path the pattern so far can have taken.
    for part in pattern:
        if part == "**":
            reached = set(range(min(reached, default=len(path) + 1), len(path) + 1))
        else:
            reached = {count + 1 for count in reached if count < len(path) and fnmatchcase(path[count], part)}
    return len(path) in reached


def _header(name: str, member: TarInfo, placement: Placement) -> TarInfo:
    header = TarInfo(name)
    header.type, header.size = (tarfile.REGTYPE, member.size) if member.isreg() else (member.type, 0)
    header.linkname, header.mtime = member.linkname, max(0, int(member.mtime))
    header.devmajor, header.devminor = member.devmajor, member.devminor
    header.mode = member.mode if placement.mode is None or member.issym() else placement.mode
    header.uid, header.gid = placement.owner or ((member.uid, member.gid) if placement.keep_owners else (0, 0))
    return header


def _directory() -> TarInfo:
    member = TarInfo()
    member.type, member.mode = tarfile.DIRTYPE, 0o755
    return member


def _clean(path: str) -> str:
    return posixpath.normpath(f"/{path}").lstrip("/")


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, EOFError, ValueError, OverflowError, RecursionError, zlib.error, lzma.LZMAError) as error:
        raise Invalid(f"cannot read the tar archive: {str(error)[:200]}") from None
