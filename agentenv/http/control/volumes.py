"""E2B's routes for volumes, and for their contents, which take the volume's token in place of a key."""

import os
import posixpath
import re
import stat
from collections.abc import AsyncGenerator, Callable, Sequence
from datetime import datetime
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta

from agentenv.actors.volumes import DeleteVolume, MakeVolume, Volume
from agentenv.errors import Invalid, NotFound
from agentenv.files import closing_fd
from agentenv.guest.failures import printable
from agentenv.http.control.routing import Call, Download, Routes, Shape
from agentenv.http.control.shapes import Mount, moment
from agentenv.model import VolumeMount
from agentenv.volumes import content, mounting
from agentenv.volumes.content import Ownership

NAME_CHARACTERS_MAX = 128
CHUNK_BYTES = 1024 * 1024

T = TypeVar("T")
Id = Annotated[int, Meta(ge=0, le=2**32 - 2)]
Mode = Annotated[int, Meta(ge=0, le=0o7777)]
Kind = Literal["file", "directory", "symlink", "unknown"]
_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}

route = Routes()


class NewVolume(Shape, frozen=True):
    name: str


class VolumeInfo(Shape, frozen=True):
    volume_id: str
    name: str


class VolumeAccess(VolumeInfo, frozen=True):
    token: str
    domain: str  # Without one a client would send the contents to E2B's cloud.


def _access(call: Call, volume: Volume) -> VolumeAccess:
    return VolumeAccess(volume.id, volume.name, volume.token, call.node.config.domains[0])


def mounts(call: Call, wanted: Sequence[Mount]) -> tuple[VolumeMount, ...]:
    """What a new sandbox asks for, among its team's volumes."""
    try:
        found = [(call.node.volumes.named(call.team, each.name), each.path) for each in wanted]
    except NotFound as error:  # A 404 would be taken for the template's.
        raise Invalid(str(error)) from None
    return mounting.checked([VolumeMount(volume.id, volume.name, path.rstrip("/") or path) for volume, path in found])


@route("POST", "/volumes", 201)
async def create(call: Call, body: NewVolume) -> VolumeAccess:
    """An empty volume. Sandboxes mount it by its name."""
    if not re.fullmatch(rf"[A-Za-z0-9_-]{{1,{NAME_CHARACTERS_MAX}}}", body.name):
        raise Invalid(f"name must be 1 to {NAME_CHARACTERS_MAX} letters, digits, - or _")
    return _access(call, await call.node.volumes.address.ask(MakeVolume(call.team, body.name)))


@route("GET", "/volumes", 200)
async def list_all(call: Call) -> list[VolumeInfo]:
    """Oldest first."""
    return [VolumeInfo(volume.id, volume.name) for volume in call.node.volumes.of_team(call.team)]


@route("GET", "/volumes/<volume_id>", 200)
async def get(call: Call, volume_id: str) -> VolumeAccess:
    """With the token for its contents."""
    return _access(call, call.node.volumes.find(volume_id, call.team))


@route("DELETE", "/volumes/<volume_id>", 204)
async def delete(call: Call, volume_id: str) -> None:
    """With all that is in it. A 409 while a running or paused sandbox mounts it."""
    await call.node.volumes.address.ask(DeleteVolume(call.team, volume_id))


class AtPath(Shape, frozen=True):
    path: Annotated[str, Meta(max_length=4096)]


class ListingQuery(AtPath, frozen=True):
    depth: Annotated[int, Meta(ge=1, le=100)] = 1


class MakingQuery(AtPath, frozen=True):
    uid: Id | None = None
    gid: Id | None = None
    mode: Mode | None = None
    force: bool | None = None

    @property
    def ownership(self) -> Ownership:
        return Ownership(self.uid, self.gid, self.mode)


class EntryChange(Shape, frozen=True):
    uid: Id | None = None
    gid: Id | None = None
    mode: Mode | None = None


class VolumeEntry(Shape, frozen=True):
    name: str
    type: Kind
    path: str
    size: int
    mode: int
    uid: int
    gid: int
    atime: datetime
    mtime: datetime
    ctime: datetime
    target: str | None = None


def _shown(entry: content.Entry) -> VolumeEntry:
    path, about = printable(entry.path), entry.about
    return VolumeEntry(
        name=posixpath.basename(path) or "/",
        type=_KINDS.get(stat.S_IFMT(about.st_mode), "unknown"),
        path=path,
        size=about.st_size,
        mode=stat.S_IMODE(about.st_mode),
        uid=about.st_uid,
        gid=about.st_gid,
        atime=moment(about.st_atime),
        mtime=moment(about.st_mtime),
        ctime=moment(about.st_ctime),
        target=entry.target and printable(entry.target),
    )


async def _at(call: Call, volume_id: str, query: AtPath, work: Callable[..., T], *arguments: Any) -> T:
    async with call.node.volumes.using(volume_id) as disk:
        with content.explained(path := content.normal(query.path)):
            return await disk.run(work, disk, path, *arguments)


@route("GET", "/volumecontent/<volume_id>/path", 200, access="volume")
async def describe(call: Call, volume_id: str, query: AtPath) -> VolumeEntry:
    """A link is described, not followed."""
    return _shown(await _at(call, volume_id, query, content.describe))


@route("PATCH", "/volumecontent/<volume_id>/path", 200, access="volume")
async def change(call: Call, volume_id: str, query: AtPath, body: EntryChange) -> VolumeEntry:
    """Set the owner, the group or the mode."""
    return _shown(await _at(call, volume_id, query, content.change, Ownership(body.uid, body.gid, body.mode)))


@route("DELETE", "/volumecontent/<volume_id>/path", 204, access="volume")
async def remove(call: Call, volume_id: str, query: AtPath) -> None:
    """A directory goes with all that is in it."""
    await _at(call, volume_id, query, content.remove)


@route("GET", "/volumecontent/<volume_id>/dir", 200, access="volume")
async def list_directory(call: Call, volume_id: str, query: ListingQuery) -> list[VolumeEntry]:
    """Sorted by path."""
    return await _at(call, volume_id, query, lambda *place: list(map(_shown, content.listing(*place))), query.depth)


@route("POST", "/volumecontent/<volume_id>/dir", 201, access="volume")
async def make_directory(call: Call, volume_id: str, query: MakingQuery) -> VolumeEntry:
    """With `force`, as `mkdir -p`."""
    return _shown(await _at(call, volume_id, query, content.make_directory, query.ownership, bool(query.force)))


@route("PUT", "/volumecontent/<volume_id>/file", 201, access="volume")
async def write_file(call: Call, volume_id: str, query: MakingQuery) -> VolumeEntry:
    """The body is the file, which appears whole or not at all. `force=true` makes parents; `false` replaces nothing."""
    async with call.node.volumes.using(volume_id) as disk:
        with (
            content.explained(path := content.normal(query.path)),
            closing_fd(await disk.run(content.begin_file, disk)) as fd,
        ):
            async for chunk in call.stream:
                await disk.run(content.append, disk, fd, chunk)
            return _shown(await disk.run(content.finish_file, disk, fd, path, query.ownership, query.force))


@route("GET", "/volumecontent/<volume_id>/file", 200, access="volume")
async def read_file(call: Call, volume_id: str, query: AtPath) -> Download:
    """The file's bytes."""
    size = 0

    async def chunks() -> AsyncGenerator[bytes, None]:
        nonlocal size
        async with call.node.volumes.using(volume_id) as disk:
            with closing_fd(await _at(call, volume_id, query, content.open_to_read)) as fd:
                left = size = (await disk.run(os.fstat, fd)).st_size
                yield b""
                while chunk := await disk.run(os.read, fd, min(left, CHUNK_BYTES)):
                    left -= len(chunk)
                    yield chunk

    async for _ in call.stream:  # Only past the body is a client's leaving noticed.
        pass
    await anext(opened := chunks())  # So that a failure to open it is the reply.
    return Download(opened, size)
