"""A snapshot as one file: a tar of `snapshot.json` and then of each layer's blob, in the order that it names them.

The file never has a kit. On the way in, all of it is hostile: none of its names becomes a path, and every layer is
checked and written anew.
"""

import hashlib
import re
import tarfile
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack
from pathlib import Path

import msgspec
import trio
from msgspec.structs import replace

from agentenv.actors import catalog
from agentenv.actors.layer import Lease
from agentenv.actors.node import Node
from agentenv.errors import Conflict, Damaged, Invalid, NotFound, TooLarge
from agentenv.model import DiskMib, LayerId, Snapshot, Stack, Template
from agentenv.storage import layers as layer_files
from agentenv.storage import lsmt, remote
from agentenv.storage.fetching import Blob, InFile
from agentenv.tasks import in_thread
from agentenv.vmm.qemu import STATE_BYTES_MAX

MANIFEST = "snapshot.json"
MANIFEST_BYTES_MAX = 4 << 20
DRIVES_MAX = 16
# For each team, since a client may stall for as long as it likes. Each keeps a blob on the disk; the others wait.
IMPORTS_AT_ONCE = 2
EXPORTS_AT_ONCE = 4
PIECE_BYTES = 1 << 20
IMPORTED = "imported"  # In place of the sandbox that a snapshot was taken from.

_STATE_MAGIC = b"QEVM"  # Also keeps a device state from passing for a remote layer, which could name a host's file.


class Transfers:
    def __init__(self, node: Node) -> None:
        self._node, self._layers = node, node.layers
        self._importing = defaultdict[str, trio.Semaphore](lambda: trio.Semaphore(IMPORTS_AT_ONCE))
        self._exporting = defaultdict[str, trio.Semaphore](lambda: trio.Semaphore(EXPORTS_AT_ONCE))

    async def export(self, snapshot: Snapshot, team: str) -> AsyncGenerator[bytes, None]:
        """A failure cuts the file short, which an import notices."""
        with self._layers.lease(snapshot.layers), ExitStack() as turn:
            await self._exporting[team].acquire()
            turn.callback(self._exporting[team].release)
            await self._layers.fetch(snapshot.layers)
            manifest = msgspec.json.encode(snapshot)
            yield _header(MANIFEST, len(manifest)) + manifest + _padding(len(manifest))
            for layer in dict.fromkeys(snapshot.layers):
                with self._layers.scratch() as packed:
                    source = self._layers.path(layer)
                    if layer == snapshot.device_state:
                        state = await in_thread(source.read_bytes)
                        yield _header(f"sha256/{hashlib.sha256(state).hexdigest()}", len(state))
                        yield state + _padding(len(state))
                        continue
                    digest, size = await in_thread(remote.pack, source, packed)
                    yield _header(digest.replace(":", "/"), size)
                    with packed.open("rb") as file:
                        while piece := await in_thread(file.read, PIECE_BYTES):
                            yield piece
                    yield _padding(size)
            yield bytes(2 * tarfile.BLOCKSIZE)

    async def import_(
        self, content: AsyncIterator[bytes], team: str, name: str, tag: str, *, keep_memory: bool
    ) -> Template:
        node, archive = self._node, _Archive(content)
        node.catalog.check_quota(team, name, [tag])
        async with self._importing[team]:
            theirs = await archive.manifest()
            wanted = theirs if keep_memory else replace(theirs, memory=(), device_state=None)
            if wanted.memory:
                await self._check_runs_here(wanted)
            else:
                wanted = replace(wanted, kit=node.kit, accelerator=node.accelerator)
            with self._layers.lease() as lease:
                snapshot = _renamed(wanted, await self._receive(archive, theirs, wanted, lease))
                await self._layers.publish(snapshot.layers)
                return await node.templates.ask(catalog.Name(snapshot, team, name, tag, IMPORTED))

    async def _check_runs_here(self, snapshot: Snapshot) -> None:
        advice = "import it without its memory"
        if snapshot.accelerator != self._node.accelerator:
            raise Conflict(f"its memory needs {snapshot.accelerator}, which this host does not run; {advice}")
        try:
            if not re.fullmatch("[0-9a-f]{1,64}", snapshot.kit):
                raise Invalid(f"{MANIFEST} names a malformed kit")
            await self._layers.fetch_kit(snapshot.kit)
        except NotFound:
            raise Conflict(f"its memory needs the kit {snapshot.kit}, which this repository lacks; {advice}") from None

    async def _receive(
        self, archive: "_Archive", theirs: Snapshot, wanted: Snapshot, lease: Lease
    ) -> dict[LayerId, LayerId]:
        """Our id for each layer that is wanted."""
        ours: dict[LayerId, LayerId] = {}
        room = self._node.config.image.bytes_max
        for layer in dict.fromkeys(theirs.layers):
            with self._layers.scratch() as packed:
                name, size = await archive.header(STATE_BYTES_MAX if layer == theirs.device_state else room)
                self._node.check_room(size)
                blob = Blob(InFile(str(packed)), await archive.save(name, size, packed), size)
                if layer not in wanted.layers:
                    continue
                target = self._layers.path(ours.setdefault(layer, lease.new_layer()))
                try:
                    if layer == wanted.device_state:
                        await in_thread(_keep_state, packed, target)
                        continue
                    stored_bytes = await in_thread(_link_checked, blob, target, layer, wanted)
                    if stored_bytes <= room:
                        self._node.check_room(stored_bytes)
                        await in_thread(remote.download, target)
                    # An index, or data in scattered sectors, can take far more of the disk than the data's size.
                    if (room := room - max(stored_bytes, target.stat().st_blocks * 512)) < 0:
                        raise TooLarge("unpacked, the snapshot is larger than image.max_size_gb")
                except Damaged as error:
                    raise Invalid(f"{name} in the file: {error}") from None
        return ours


def _keep_state(packed: Path, target: Path) -> None:
    if not (state := packed.read_bytes()).startswith(_STATE_MAGIC):
        raise Damaged("it is no device state")
    target.write_bytes(state)


def _link_checked(blob: Blob, target: Path, layer: LayerId, snapshot: Snapshot) -> int:
    """Returns how large the layer will be once it is unpacked."""
    remote.link(blob, target)
    size = layer_files.virtual_bytes(target)
    disks_mib = (snapshot.machine.disk_mib, *(drive.size_mib for drive in snapshot.drives))
    if layer in snapshot.memory and size != snapshot.machine.memory_mib << 20:
        raise Damaged("it has not the size of the machine's memory")
    if any(layer in stack and size > mib << 20 for stack, mib in zip(snapshot.disks, disks_mib, strict=True)):
        raise Damaged("it is larger than its disk")
    return layer_files.stored_bytes(target)


def _renamed(snapshot: Snapshot, ours: dict[LayerId, LayerId]) -> Snapshot:
    def stack(theirs: Stack) -> Stack:
        return tuple(ours[layer] for layer in theirs)

    return replace(
        snapshot,
        id=str(uuid.uuid4()),
        parent=None,
        created_at=time.time(),
        disk=stack(snapshot.disk),
        drives=tuple(replace(drive, stack=stack(drive.stack)) for drive in snapshot.drives),
        memory=stack(snapshot.memory),
        device_state=snapshot.device_state and ours[snapshot.device_state],
        extension_params={},  # They were meant for another operator's extension.
    )


class _Archive:
    """Reads only plain members, so nothing in the file decides how much memory that takes."""

    def __init__(self, content: AsyncIterator[bytes]) -> None:
        self._content, self._buffer = content, bytearray()

    async def manifest(self) -> Snapshot:
        name, size = await self.header(MANIFEST_BYTES_MAX)
        if name != MANIFEST:
            raise Invalid(f"this is no exported snapshot: it does not begin with {MANIFEST}")
        try:
            snapshot = msgspec.json.decode((await self._take(size + len(_padding(size))))[:size], type=Snapshot)
            msgspec.convert([drive.size_mib for drive in snapshot.drives], list[DiskMib])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise Invalid(f"{MANIFEST} is malformed or from a newer release: {error}") from None
        if len(snapshot.drives) > DRIVES_MAX or max(map(len, (snapshot.memory, *snapshot.disks))) > lsmt.LAYERS_MAX:
            raise TooLarge(f"a snapshot may have {DRIVES_MAX} drives, and {lsmt.LAYERS_MAX} layers in a stack")
        has_state = snapshot.device_state is not None
        if not all(snapshot.disks) or "" in snapshot.layers or bool(snapshot.memory) != has_state:
            raise Invalid(f"{MANIFEST} lacks a disk, or has only one of memory and device state")
        if snapshot.layers.count(snapshot.device_state or "") > 1:
            raise Invalid(f"{MANIFEST} names its device state as a layer")
        return snapshot

    async def header(self, bytes_max: int) -> tuple[str, int]:
        try:
            member = tarfile.TarInfo.frombuf(await self._take(tarfile.BLOCKSIZE), "ascii", "replace")
        except (tarfile.HeaderError, ValueError) as error:
            raise Invalid(f"this is no exported snapshot, or it is compressed or lacks a part: {error}") from None
        if not 0 <= member.size <= bytes_max:
            raise TooLarge(f"{member.name!r} in the file has {member.size} bytes, and the limit is {bytes_max}")
        return member.name, member.size

    async def save(self, name: str, size: int, target: Path) -> str:
        """Write the member whose header has been read, and return its digest."""
        digest = hashlib.sha256()

        def keep(piece: bytes) -> None:
            digest.update(piece)
            with target.open("ab") as file:
                file.write(piece)

        await in_thread(target.touch)
        for done in range(0, size, PIECE_BYTES):
            await in_thread(keep, await self._take(min(PIECE_BYTES, size - done)))
        await self._take(len(_padding(size)))
        if name != f"sha256/{digest.hexdigest()}":
            raise Invalid(f"{name!r} in the file does not match its digest")
        return f"sha256:{digest.hexdigest()}"

    async def _take(self, size: int) -> bytes:
        while len(self._buffer) < size:
            if (piece := await anext(self._content, None)) is None:
                raise Invalid("the file is cut short")
            self._buffer += piece
        taken = bytes(self._buffer[:size])
        del self._buffer[:size]
        return taken


def _header(name: str, size: int) -> bytes:
    member = tarfile.TarInfo(name)
    member.size = size
    return member.tobuf(tarfile.GNU_FORMAT)  # Its one block can state any size.


def _padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)
