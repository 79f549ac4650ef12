"""The OCI image format, and Docker's, which differs only in its media types."""

import hashlib
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Protocol, TypeVar

import msgspec
from msgspec import Meta, Struct

from agentenv.errors import Invalid
from agentenv.model import Context

DOCUMENT_BYTES_MAX = 8 << 20
LAYERS_MAX = 250  # Docker stops near 127, and a stack at 255.
INDEX_DEPTH_MAX = 4
IMAGE_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    IMAGE_MANIFEST,
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

Digest = Annotated[str, Meta(pattern=r"\Asha256:[a-f0-9]{64}\Z")]
Text = Annotated[str, Meta(pattern="^[^\x00]*$")]
T = TypeVar("T")


class Platform(Struct, frozen=True):
    os: str = ""
    architecture: str = ""
    variant: str = ""

    def is_ours(self) -> bool:
        return self.os in ("linux", "") and self.architecture in ("amd64", "x86_64", "")

    def __str__(self) -> str:
        return f"{self.os}/{self.architecture}"[:60]


class Descriptor(Struct, frozen=True, rename="camel"):
    digest: Digest
    size: Annotated[int, Meta(ge=0)]
    media_type: str = ""
    platform: Platform | None = None
    annotations: dict[str, str] | None = None


class Manifest(Struct, frozen=True):
    """Or an index, if it has `manifests`."""

    manifests: tuple[Descriptor, ...] | None = None
    config: Descriptor | None = None
    layers: tuple[Descriptor, ...] | None = None


class _RunConfig(Struct, frozen=True, rename=lambda name: name.replace("_", "")):
    user: Text | None = None
    working_dir: Text | None = None
    env: tuple[Text, ...] | None = None
    entrypoint: tuple[str, ...] | str | None = None
    cmd: tuple[str, ...] | str | None = None
    exposed_ports: dict[str, Any] | None = None
    volumes: dict[str, Any] | None = None
    labels: dict[str, str] | None = None


class _RootFs(Struct, frozen=True):
    diff_ids: tuple[Digest, ...] | None = None


class _Config(Platform, frozen=True):
    config: dict[str, Any] | None = None
    rootfs: _RootFs = _RootFs()


class Layer(Struct, frozen=True):
    blob: str  # What its source knows it by: its digest, but for a file of a `docker save` archive.
    size: int
    diff_id: str  # The digest of its tar stream. Only a claim, until the blob has been read.


class Image(Struct, frozen=True):
    digest: str
    layers: tuple[Layer, ...]
    context: Context


class Source(Protocol):
    """A repository of a registry, or an archive."""

    async def document(self, descriptor: Descriptor) -> bytes:
        """A manifest or a config, which the caller checks."""

    def read(self, layer: Layer) -> AsyncGenerator[bytes, None]: ...

    def origin(self, layer: Layer) -> str:
        """A note that the layer has been read from here."""

    async def grants(self, layer: Layer, origins: tuple[str, ...]) -> bool:
        """Whether, given where the layer has been read from before, it can surely be had here too."""


def digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def decode(content: bytes, kind: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(content.removeprefix(b"\xef\xbb\xbf"), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Invalid(f"{what} is malformed: {error}") from None


async def load(source: Source, content: bytes) -> Image:
    """The image that a manifest describes, or the one for this platform in an index."""
    for _ in range(INDEX_DEPTH_MAX):
        manifest = decode(content, Manifest, "the image's manifest")
        if manifest.manifests is not None:
            content = await checked(source, _for_our_platform(manifest.manifests))
        elif manifest.config:
            blobs = [(each.digest, each.size) for each in manifest.layers or ()]
            return image_of(digest_of(content), await checked(source, manifest.config), blobs)
        else:
            raise Invalid("the manifest names no config; if it has Docker's old schema 1, push the image anew")
    raise Invalid(f"the image's indexes are nested more than {INDEX_DEPTH_MAX} deep")


def image_of(digest: str, config_json: bytes, blobs: list[tuple[str, int]]) -> Image:
    config = decode(config_json, _Config, "the image's config")
    diff_ids = config.rootfs.diff_ids or ()
    if not config.is_ours():
        raise Invalid(f"the image is for {config}, and sandboxes are linux/amd64")
    if len(diff_ids) != len(blobs):
        raise Invalid(f"this is no container image: it has {len(blobs)} layers, and its config lists {len(diff_ids)}")
    if len(blobs) > LAYERS_MAX:
        raise Invalid(f"the image has {len(blobs)} layers, and the limit is {LAYERS_MAX}")
    layers = tuple(Layer(*blob, diff_id) for blob, diff_id in zip(blobs, diff_ids, strict=True))
    return Image(digest, layers, _context(config.config or {}))


async def checked(source: Source, descriptor: Descriptor) -> bytes:
    content = await source.document(descriptor)
    if digest_of(content) != descriptor.digest:
        raise Invalid(f"the content of {descriptor.digest} does not match that digest")
    return content


def _for_our_platform(manifests: tuple[Descriptor, ...]) -> Descriptor:
    def rank(each: Descriptor) -> tuple[bool, str]:
        """A stated platform first, and of those the variant that needs the least of the CPU."""
        return each.platform is None, each.platform.variant if each.platform else ""

    if ours := [each for each in manifests if not each.platform or each.platform.is_ours()]:
        return min(ours, key=rank)
    offered = ", ".join(sorted({str(each.platform) for each in manifests})[:20])
    raise Invalid(f"the image has no variant for linux/amd64, only for: {offered or 'nothing'}")


def _context(fields: dict[str, Any]) -> Context:
    """Docker takes their names in any letter case, and configs that people write, as for Nix, rely on that."""

    def words(command: tuple[str, ...] | str | None) -> tuple[str, ...]:
        return (command,) if isinstance(command, str) else command or ()

    lowered = msgspec.json.encode({name.lower(): value for name, value in fields.items()})
    run = decode(lowered, _RunConfig, "the image's config")
    pairs = (each.partition("=") for each in run.env or ())
    return Context(
        user=run.user or "root",
        workdir=run.working_dir or None,
        env={"PATH": DEFAULT_PATH} | {name: value for name, equals, value in pairs if name and equals},
        entrypoint=words(run.entrypoint),
        cmd=words(run.cmd),
        ports=tuple(run.exposed_ports or ()),
        volumes=tuple(run.volumes or ()),
        labels=run.labels or {},
    )
