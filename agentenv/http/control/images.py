"""Routes for images: sandboxes straight from one, imports, and templates in bulk."""

import re
from collections import Counter
from datetime import datetime
from pathlib import PurePosixPath
from typing import Annotated

from msgspec import Meta

from agentenv.actors.imaging.batches import Batch, Status
from agentenv.actors.imaging.imports import Forget, Imported
from agentenv.errors import Invalid
from agentenv.http.control import sandboxes, shapes
from agentenv.http.control.routing import Call, Paging, Reply, Routes, Shape
from agentenv.images.credentials import Credentials
from agentenv.images.reference import Reference
from agentenv.images.requests import Wanted, WantedDrive
from agentenv.model import Cpus, DiskMib, MemoryMib

DRIVES_MAX = 16
BATCH_IMAGES_MAX = 10_000
PARALLELISM_MAX = 16
PATH_LENGTH_MAX = 1024
RESERVED_PATHS = tuple(map(PurePosixPath, ("/proc", "/sys", "/dev", "/run", "/agentenv", "/opt/agentenv")))

route = Routes()


class DriveSource(Shape, frozen=True):
    image: str
    credentials: Credentials | None = None


class AttachedDrive(Shape, frozen=True):
    drive_id: Annotated[str, Meta(min_length=1, max_length=128)]
    source: DriveSource
    read_only: bool = True
    mount_path: str | None = None
    sub_path: str | None = None
    disk_size_mb: DiskMib | None = None

    def wanted(self) -> WantedDrive:
        name = self.drive_id
        if "/" in name or name in (".", "rootfs", "user_rootfs"):
            raise Invalid(f"{name!r} cannot be a driveID")
        path, inner = _path("mountPath", self.mount_path or f"/mnt/{name}"), _path("subPath", self.sub_path or "")
        if path.root != "/" or any(path.is_relative_to(each) or path in each.parents for each in RESERVED_PATHS):
            reserved = ", ".join(map(str, RESERVED_PATHS))
            raise Invalid(f"the mountPath {str(path)!r} must be absolute, and neither in nor above {reserved}")
        if inner.root:
            raise Invalid(f"the subPath {str(inner)!r} must be relative")
        image, credentials = self.source.image, self.source.credentials
        return WantedDrive(
            name, image, str(path), "/".join(inner.parts), self.read_only, self.disk_size_mb, credentials
        )


def _path(field: str, text: str) -> PurePosixPath:
    if len(text) > PATH_LENGTH_MAX or re.search(r"[\s,:\0]", text) or ".." in text.split("/"):
        raise Invalid(f"a {field} has up to {PATH_LENGTH_MAX} characters, and no `..`, white space, comma or colon")
    return PurePosixPath(text)


class ColdSandbox(shapes.SandboxOptions, frozen=True, kw_only=True):
    image: str
    credentials: Credentials | None = None
    disk_size_mb: DiskMib | None = None
    attached_drives: Annotated[tuple[AttachedDrive, ...], Meta(max_length=DRIVES_MAX)] | None = None
    extra_boot_args: str | None = None


@route("POST", "/sandboxes-cold", 201)
async def create_cold(call: Call, body: ColdSandbox) -> Reply[shapes.Connection]:
    """Start a sandbox from an image. The first time for each image and size, this waits for a pull and a boot."""
    shapes.refuse_unsupported(extraBootArgs=body.extra_boot_args)
    drives = tuple(drive.wanted() for drive in body.attached_drives or ())
    if not len(drives) == len({each.id for each in drives}) == len({each.mount_path for each in drives}):
        raise Invalid("each attached drive needs a driveID and a mountPath of its own")
    wanted = Wanted(body.image, body.cpu_count, body.memory_mb, body.disk_size_mb, body.credentials, drives)
    with call.node.layers.lease() as lease:
        disk, snapshot = await call.services.images.prepare(wanted, call.team, lease)
        return await sandboxes.start(call, body, snapshot, disk.reference)


class ImportName(Shape, frozen=True):
    name: str


class ImportedImage(Shape, frozen=True):
    name: str
    digest: str
    created_at: datetime


def _imported(image: Imported) -> ImportedImage:
    return ImportedImage(image.name, image.digest, shapes.moment(image.created_at))


@route("POST", "/images/imports", 201)
async def import_image(call: Call, query: ImportName) -> ImportedImage:
    """The body is a tar, plain or compressed, of an OCI layout or from `docker save`. Only this team sees the name."""
    return _imported(await call.services.images.upload(query.name, call.stream, team=call.team))


@route("GET", "/images/imports", 200)
async def list_imports(call: Call, query: Paging) -> Reply[list[ImportedImage]]:
    """The team's imported images, newest first."""
    page, headers = query.page(call.services.images.imports.of(call.team), lambda each: (each.created_at, each.name))
    return Reply(list(map(_imported, page)), headers=headers)


@route("DELETE", "/images/imports", 204)
async def delete_import(call: Call, query: ImportName) -> None:
    """Sandboxes and templates that were made from it are not affected."""
    await call.services.images.importer.ask(Forget(call.team, str(Reference.parse(query.name))))


class BatchImage(Shape, frozen=True, forbid_unknown_fields=True):
    image: str
    name: str | None = None
    cpu_count: Cpus | None = None
    memory_mb: MemoryMib | None = None
    disk_size_mb: DiskMib | None = None
    credentials: Credentials | None = None


class NewBatch(Shape, frozen=True, forbid_unknown_fields=True):
    images: Annotated[tuple[BatchImage, ...], Meta(min_length=1, max_length=BATCH_IMAGES_MAX)]
    parallelism: Annotated[int, Meta(ge=1, le=PARALLELISM_MAX)] = 4


class ImageResult(Shape, frozen=True):
    image: str
    name: str
    status: Status
    message: str = ""
    template_id: str | None = None
    digest: str | None = None


class BatchProgress(Shape, frozen=True):
    batch_id: str
    created_at: datetime
    finished: bool
    counts: dict[str, int]
    images: list[ImageResult] | None = None


def _progress(batch: Batch, *, with_images: bool = True) -> BatchProgress:
    images = [
        ImageResult(each.wanted.image, each.name, each.status, each.message, each.template_id, each.digest)
        for each in (batch.items if with_images else ())
    ]
    counts: dict[str, int] = Counter(each.status for each in batch.items)
    return BatchProgress(batch.id, shapes.moment(batch.created_at), batch.is_finished, dict(counts), images or None)


@route("POST", "/images/batches", 202)
async def start_batch(call: Call, body: NewBatch) -> BatchProgress:
    """Make a template of each image, in the background. Each succeeds or fails by itself."""
    images = [
        (Wanted(each.image, each.cpu_count, each.memory_mb, each.disk_size_mb, each.credentials), each.name)
        for each in body.images
    ]
    return _progress(call.services.images.batches.start(call.team, images, body.parallelism))


@route("GET", "/images/batches", 200)
async def list_batches(call: Call) -> list[BatchProgress]:
    """The team's running and recent batches, without their images."""
    return [_progress(batch, with_images=False) for batch in call.services.images.batches.of(call.team)]


@route("GET", "/images/batches/<batch_id>", 200)
async def get_batch(call: Call, batch_id: str) -> BatchProgress:
    """What each image is doing, or how it ended."""
    return _progress(call.services.images.batches.find(call.team, batch_id))


@route("DELETE", "/images/batches/<batch_id>", 204)
async def cancel_batch(call: Call, batch_id: str) -> None:
    """Skip the images that have not been begun."""
    call.services.images.batches.find(call.team, batch_id).cancel()
