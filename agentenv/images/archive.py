"""Uploaded images: a tar of an OCI layout, or what `docker save` writes. Its names never become paths on the host."""

import os
import posixpath
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from agentenv.errors import Invalid, TooLarge
from agentenv.images import oci
from agentenv.images.compression import CHUNK_BYTES, as_file, decompressed, taker
from agentenv.images.members import DAMAGE, Members
from agentenv.images.reference import Reference
from agentenv.storage.files import write_all
from agentenv.tasks import in_thread

MEMBERS_MAX = 20_000
HEADER_BYTES_MAX = 8192
LINKS_MAX = 8

T = TypeVar("T")

_NAME_ANNOTATIONS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")


class _Saved(msgspec.Struct, frozen=True, rename="pascal"):
    config: str
    layers: tuple[str, ...] | None = None
    repo_tags: tuple[str, ...] | None = None


@asynccontextmanager
async def open_archive(
    upload: AsyncIterator[bytes], team: str, directory: Path, bytes_max: int
) -> AsyncIterator["Archive"]:
    """Its manifest may come last, so it is first stored, in a file with no name."""
    with await in_thread(lambda: tempfile.TemporaryFile(dir=directory)) as file:
        archive = Archive(file.fileno(), team)
        await in_thread(archive.store, taker(upload), bytes_max)
        yield archive


class Archive:
    """An `oci.Source`."""

    def __init__(self, fd: int, team: str) -> None:
        self._fd, self._team = fd, team
        self._files: dict[str, tuple[int, int]] = {}  # Offset and size.
        self._links: dict[str, str] = {}

    def store(self, take: Callable[[], bytes], bytes_max: int) -> None:
        chunks, end = decompressed(take, bytes_max, "the archive"), 0
        try:
            members = Members(
                as_file(lambda: next(chunks, b"")), count_max=MEMBERS_MAX, header_bytes_max=HEADER_BYTES_MAX
            )
            for member in members:
                name = _plain(member.name)
                if member.issym():
                    self._links[name] = _plain(posixpath.join(posixpath.dirname(name), member.linkname))
                elif member.islnk():
                    self._links[name] = _plain(member.linkname)
                elif member.isreg():
                    if not 0 <= member.size <= bytes_max - end:
                        raise TooLarge("the archive is over this server's limit, [image] max_size_gb")
                    for offset, piece in members.pieces(member):
                        write_all(self._fd, piece, end + offset)
                    self._files[name], end = (end, member.size), end + member.size
        except DAMAGE as error:
            raise Invalid(f"the upload is a damaged tar archive: {error!r}") from None
        os.ftruncate(self._fd, end)

    async def image(self, name: Reference) -> oci.Image:
        """Its only image, or else the one of that name."""
        if "/manifest.json" in self._files:  # Newer Dockers add an index, but it names platforms that they left out.
            saved = oci.decode(await self._whole("manifest.json"), list[_Saved], "manifest.json")
            chosen, *others = _choose([(each.repo_tags or (), each) for each in saved], name)
            if others and not chosen.repo_tags:
                raise Invalid(f"the archive has {len(saved)} images with no names; save one, or tag them first")
            config = await self._whole(chosen.config)
            blobs = [(_plain(path), self._find(path)[1]) for path in chosen.layers or ()]
            return oci.image_of(oci.digest_of(config), config, blobs)
        if "/index.json" not in self._files:
            raise Invalid("the archive has no manifest.json or index.json at its top; send `docker save` or OCI layout")
        index = oci.decode(await self._whole("index.json"), oci.Manifest, "index.json")
        named = [
            (tuple(value for key, value in (each.annotations or {}).items() if key in _NAME_ANNOTATIONS), each)
            for each in index.manifests or ()
        ]
        return await oci.load(self, msgspec.json.encode(oci.Manifest(tuple(_choose(named, name)))))

    async def document(self, descriptor: oci.Descriptor) -> bytes:
        return await self._whole(_blob_path(descriptor.digest))

    async def read(self, layer: oci.Layer) -> AsyncGenerator[bytes, None]:
        start, size = self._find(layer.blob if layer.blob.startswith("/") else _blob_path(layer.blob))
        for offset in range(0, size, CHUNK_BYTES):
            yield await in_thread(os.pread, self._fd, min(CHUNK_BYTES, size - offset), start + offset)

    def origin(self, layer: oci.Layer) -> str:
        return f"uploaded by {self._team}"

    async def grants(self, layer: oci.Layer, origins: tuple[str, ...]) -> bool:
        return self.origin(layer) in origins

    async def _whole(self, path: str) -> bytes:
        start, size = self._find(path)
        if size > oci.DOCUMENT_BYTES_MAX:
            raise TooLarge(f"{path[:200]!a} in the archive is over the limit of {oci.DOCUMENT_BYTES_MAX} bytes")
        return await in_thread(os.pread, self._fd, size, start)

    def _find(self, path: str) -> tuple[int, int]:
        name = _plain(path)
        for _ in range(LINKS_MAX):
            name = self._links.get(name, name)
        if name not in self._files:
            raise Invalid(f"the archive lacks {path[:200]!a}")
        return self._files[name]


def _plain(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/"))


def _blob_path(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


def _short(name: str) -> str:
    """Without what Docker and Podman add to a short name."""
    return name.removeprefix("docker.io/").removeprefix("library/").removeprefix("localhost/")


def _choose(named: list[tuple[tuple[str, ...], T]], wanted: Reference) -> list[T]:
    """Several with the same names are one image's platforms."""
    if len({names for names, _ in named}) == 1:
        return [each for _, each in named]
    for spelling in (_short(str(wanted)), wanted.tag):  # An OCI layout may have only the tags.
        if chosen := [each for names, each in named if spelling in map(_short, names)]:
            return chosen
    held = ", ".join(name[:200] for names, _ in named[:20] for name in names[:3])
    raise Invalid(f"the archive has {len(named)} images, so the name must be one of theirs: {held}")
