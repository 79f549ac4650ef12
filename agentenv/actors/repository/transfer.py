"""Snapshots on their way to and from a file or a registry, as `snapshot.json` and then each layer's blob.

They never carry a kit. On the way in, all is hostile: no name becomes a path, and every layer is checked and written
anew.
"""

import hashlib
import re
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing, closing
from functools import partial
from pathlib import Path

import msgspec
import trio
from msgspec.structs import replace

from agentenv.actors.node import Node
from agentenv.actors.repository import catalog
from agentenv.actors.storage.leases import Lease
from agentenv.errors import Conflict, Damaged, Invalid, NotFound, TooLarge
from agentenv.images.snapshot_file import MANIFEST, Part, Parts
from agentenv.model import DiskMib, LayerId, Snapshot, Stack, Template
from agentenv.storage import lsmt, remote
from agentenv.storage.fetching import Blob, InFile
from agentenv.storage.layers import stored_bytes, virtual_bytes
from agentenv.storage.packing import Packed
from agentenv.tasks import in_thread
from agentenv.vmm.driver import STATE_BYTES_MAX

MANIFEST_BYTES_MAX = 4 << 20
DRIVES_MAX = 16
# For each team, since a client may stall for as long as it likes. Each keeps a blob on the disk; the others wait.
IMPORTS_AT_ONCE = 2
EXPORTS_AT_ONCE = 4
IMPORTED = "imported"  # In place of the sandbox that a snapshot was taken from.

_STATE_MAGIC = b"QEVM"  # Also keeps a device state from passing for a remote layer, which could name a host's file.


class Transfers:
    def __init__(self, node: Node) -> None:
        self._node, self._layers = node, node.layers
        self._importing = defaultdict[str, trio.Semaphore](lambda: trio.Semaphore(IMPORTS_AT_ONCE))
        self._exporting = defaultdict[str, trio.Semaphore](lambda: trio.Semaphore(EXPORTS_AT_ONCE))

    async def export(self, snapshot: Snapshot, team: str) -> Parts:
        with self._layers.lease(snapshot.layers), ExitStack() as turn:
            await self._exporting[team].acquire()
            turn.callback(self._exporting[team].release)
            await self._layers.fetch(snapshot.layers)
            yield Part.of(MANIFEST, msgspec.json.encode(snapshot))
            for layer in dict.fromkeys(snapshot.layers):
                async with self._layers.packer.packed(self._layers.path(layer)) as packed:
                    yield Part(packed.digest, packed.size, partial(_read, packed))

    async def import_(self, parts: Parts, team: str, name: str, tag: str, *, keep_memory: bool) -> Template:
        node = self._node
        node.catalog.check_quota(team, name, [tag])
        async with self._importing[team], aclosing(parts):
            theirs = await _manifest(parts)
            wanted = theirs if keep_memory else replace(theirs, memory=(), device_state=None)
            if wanted.memory:
                await self._check_runs_here(wanted)
            else:
                wanted = replace(wanted, kit=node.kit, accelerator=node.accelerator)
            with self._layers.lease() as lease:
                snapshot = _renamed(wanted, await self._receive(parts, theirs, wanted, lease))
                await self._layers.publish(snapshot.layers)
                return await node.templates.ask(catalog.Name(snapshot, team, name, tag, IMPORTED))

    async def _check_runs_here(self, snapshot: Snapshot) -> None:
        advice = "import it without its memory"
        if obstacle := self._node.platform.obstacle(snapshot):
            raise Conflict(f"the snapshot {obstacle}; {advice}")
        try:
            if not re.fullmatch("[0-9a-f]{1,64}", snapshot.kit):
                raise Invalid(f"{MANIFEST} names a malformed kit")
            await self._layers.fetch_kit(snapshot.kit)
        except NotFound:
            raise Conflict(f"its memory needs the kit {snapshot.kit}, which this repository lacks; {advice}") from None

    async def _receive(self, parts: Parts, theirs: Snapshot, wanted: Snapshot, lease: Lease) -> dict[LayerId, LayerId]:
        """Our id for each layer that is wanted."""
        ours: dict[LayerId, LayerId] = {}
        room = self._node.config.image.bytes_max
        for layer in dict.fromkeys(theirs.layers):
            part = await _next(parts, STATE_BYTES_MAX if layer == theirs.device_state else room)
            if layer not in wanted.layers:
                continue
            with self._layers.packer.scratch() as packed:
                self._node.check_room(part.size)
                await _save(part, packed)
                blob = Blob(InFile(str(packed)), part.name, part.size)
                target = self._layers.path(ours.setdefault(layer, lease.new_layer()))
                try:
                    if layer == wanted.device_state:
                        await in_thread(_keep_state, packed, target)
                        continue
                    size = await in_thread(_link_checked, blob, target, layer, wanted)
                    if size <= room:
                        self._node.check_room(size)
                        await in_thread(remote.download, target)
                    # An index, or data in scattered sectors, can take far more of the disk than the data's size.
                    if (room := room - max(size, target.stat().st_blocks * 512)) < 0:
                        raise TooLarge("unpacked, the snapshot is larger than image.max_size_gb")
                except Damaged as error:
                    raise Invalid(f"the blob {part.name}: {error}") from None
        return ours


def _keep_state(packed: Path, target: Path) -> None:
    if not (state := packed.read_bytes()).startswith(_STATE_MAGIC):
        raise Damaged("it is no device state")
    target.write_bytes(state)


def _link_checked(blob: Blob, target: Path, layer: LayerId, snapshot: Snapshot) -> int:
    """Returns how large the layer will be once it is unpacked."""
    remote.link(blob, target)
    size = virtual_bytes(target)
    disks_mib = (snapshot.machine.disk_mib, *(drive.size_mib for drive in snapshot.drives))
    if layer in snapshot.memory and size != snapshot.machine.memory_mib << 20:
        raise Damaged("it has not the size of the machine's memory")
    if any(layer in stack and size > mib << 20 for stack, mib in zip(snapshot.disks, disks_mib, strict=True)):
        raise Damaged("it is larger than its disk")
    return stored_bytes(target)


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


async def _read(packed: Packed) -> AsyncGenerator[bytes, None]:
    with closing(packed.pieces()) as pieces:
        while piece := await in_thread(next, pieces, b""):
            yield piece


async def _next(parts: Parts, bytes_max: int) -> Part:
    if (part := await anext(parts, None)) is None:
        raise Invalid(f"{MANIFEST} names more layers than there are blobs")
    if not 0 <= part.size <= bytes_max:
        raise TooLarge(f"{part.name!r} has {part.size} bytes, and the limit is {bytes_max}")
    return part


async def _manifest(parts: Parts) -> Snapshot:
    part = await _next(parts, MANIFEST_BYTES_MAX)
    if part.name != MANIFEST:
        raise Invalid(f"this is no exported snapshot: it does not begin with {MANIFEST}")
    try:
        snapshot = msgspec.json.decode(b"".join([piece async for piece in part.read()]), type=Snapshot)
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


async def _save(part: Part, target: Path) -> None:
    digest = hashlib.sha256()

    def keep(piece: bytes) -> None:
        digest.update(piece)
        with target.open("ab") as file:
            file.write(piece)

    await in_thread(target.touch)
    async with aclosing(part.read()) as pieces:
        async for piece in pieces:
            await in_thread(keep, piece)
    if part.name != f"sha256:{digest.hexdigest()}":
        raise Invalid(f"the blob {part.name!r} does not match its digest")
