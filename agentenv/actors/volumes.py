"""The actor that owns volumes: their records, their images, and the mounts of those in use. Anyone may read.

Files do not pass through its mailbox: it hands out the disk, and users are counted outside it.
"""

import hmac
import secrets
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import assert_never

import trio
from msgspec import Struct

from agentenv import files
from agentenv.actors.records import Records
from agentenv.errors import Conflict, Forbidden, NotFound, Unauthenticated
from agentenv.model import new_id
from agentenv.storage.database import Database, Table
from agentenv.supervisor import Mailbox, Message, Supervisor
from agentenv.tasks import in_thread
from agentenv.volumes.disk import Disk, check_host_room, make_image
from agentenv.volumes.gateway import Gateway
from agentenv.volumes.settings import VolumesConfig

IDLE_SECONDS = 60  # Then a volume is unmounted on the host. Guests do not notice.
ROUND_SECONDS = 10


class Volume(Struct, frozen=True):
    id: str
    team: str
    name: str
    token: str
    handle_key: bytes  # Signs the file handles that guests hold.
    created_at: float
    node: str = ""  # In a fleet, the one that has its image.

    def __repr__(self) -> str:
        return f"Volume({self.id})"


class MakeVolume(Message["VolumeMessage", Volume], frozen=True):
    team: str
    name: str


class DeleteVolume(Message["VolumeMessage", None], frozen=True):
    team: str
    volume_id: str


class _OpenVolume(Message["VolumeMessage", None], frozen=True):
    volume_id: str


VolumeMessage = MakeVolume | DeleteVolume | _OpenVolume


@dataclass
class _Open:
    disk: Disk
    users: int = 0
    used_at: float = field(default_factory=trio.current_time)


class Volumes:
    def __init__(self, tree: Supervisor, config: VolumesConfig, home: Path, database: Database, records: Records):
        self._config, self._records = config, records
        self._directory = home / "volumes"
        self._table = Table(database, "volumes", Volume)
        self._known, self._node = self._table, ""  # All that users see. The other has those whose images are here.
        self.gateway: Callable[[Collection[str]], Gateway] = partial(Gateway, using=self.using)
        self._open: dict[str, _Open] = {}
        self.address = tree.child("volumes", self._run)

    def share(self, table: Table[Volume], node: str) -> None:
        """A fleet gives it a table that all nodes share, before the actor runs."""
        self._known, self._node = table, node

    @property
    def are_shared(self) -> bool:
        return self._known is not self._table

    def of_team(self, team: str) -> list[Volume]:
        return [volume for volume in self._known.all() if volume.team == team]

    def is_here(self, volume_id: str) -> bool:
        return volume_id in self._table

    def find(self, volume_id: str, team: str | None = None) -> Volume:
        volume = self._known.get(volume_id)
        if volume is None or team not in (None, volume.team):
            raise NotFound(f"volume {volume_id[:200]!r} was not found")
        return volume

    def named(self, team: str, name: str) -> Volume:
        if volume := next((each for each in self.of_team(team) if each.name == name), None):
            return volume
        raise NotFound(f"a volume named {name[:200]!r} was not found")

    def users_of(self, volume_id: str) -> list[str]:
        sandboxes = self._records.sandboxes.all()
        return [each.id for each in sandboxes if any(mount.volume_id == volume_id for mount in each.settings.volumes)]

    def authenticate(self, volume_id: str, token: str) -> Volume:
        volume = self._known.get(volume_id)
        if volume and hmac.compare_digest(volume.token.encode(), token.encode(errors="replace")):
            return volume
        raise Unauthenticated("the header Authorization lacks this volume's bearer token, or the volume is deleted")

    @asynccontextmanager
    async def using(self, volume_id: str) -> AsyncIterator[Disk]:
        while self.find(volume_id).id not in self._open:
            await self.address.ask(_OpenVolume(volume_id))
        held = self._open[volume_id]
        held.users += 1
        try:
            yield held.disk
        finally:
            held.users -= 1
            held.used_at = trio.current_time()

    async def _run(self, mailbox: Mailbox[VolumeMessage]) -> None:
        await in_thread(self._remove_leftovers)
        while True:
            await mailbox.answer_next(self._handle, until=trio.current_time() + ROUND_SECONDS)
            await self._close_idle()

    async def _handle(self, message: VolumeMessage) -> object:
        match message:
            case MakeVolume(team, name):
                return await self._make(team, name)
            case DeleteVolume(team, volume_id):
                await self._delete(self.find(volume_id, team))
            case _OpenVolume(volume_id):
                if volume_id not in self._open:
                    key, reserve_bytes = self.find(volume_id).handle_key, self._config.host_reserve_mib << 20
                    self._open[volume_id] = _Open(await in_thread(Disk, self._image(volume_id), key, reserve_bytes))
            case _:
                assert_never(message)
        return None

    async def _make(self, team: str, name: str) -> Volume:
        others = self.of_team(team)
        if any(each.name == name for each in others):
            raise Conflict(f"a volume named {name!r} already exists")
        if len(others) >= self._config.per_team_max:
            raise Forbidden(f"the team already has {len(others)} volumes, which is the limit; delete some")
        volume = Volume(new_id(), team, name, secrets.token_hex(24), secrets.token_bytes(32), time.time(), self._node)
        await in_thread(check_host_room, self._directory, self._config.host_reserve_mib << 20)
        await in_thread(make_image, self._unrecorded(volume.id), self._config.size_mib)
        await self._table.put(volume.id, volume)
        await in_thread(self._unrecorded(volume.id).rename, self._image(volume.id))
        if self.are_shared:
            await self._known.put(volume.id, volume)
        return volume

    async def _delete(self, volume: Volume) -> None:
        if self.are_shared and volume.node != self._node:  # Its image would stay there, and count for nobody.
            raise Conflict(f"volume {volume.name!r} is on node {volume.node!r}; delete it there, or through a gateway")
        if users := self.users_of(volume.id):
            raise Conflict(
                f"volume {volume.name!r} is mounted in {len(users)} running or paused sandboxes; "
                f"kill them first: {', '.join(users[:10])}"
            )
        if self.are_shared:
            await self._known.delete(volume.id)
        await in_thread(self._set_aside, volume.id)
        try:
            await self._table.delete(volume.id)
        finally:
            await in_thread(self._remove_leftovers)

    async def _close_idle(self) -> None:
        for volume_id, held in list(self._open.items()):
            if not held.users and (volume_id not in self._table or trio.current_time() > held.used_at + IDLE_SECONDS):
                with trio.CancelScope(shield=True):
                    await in_thread(self._open.pop(volume_id).disk.close)

    def _image(self, volume_id: str) -> Path:
        return self._directory / f"{volume_id}.ext4"

    def _unrecorded(self, volume_id: str) -> Path:
        """Where an image is while its record is written or deleted. Nothing else is ever removed for lack of one."""
        return self._directory / f"{volume_id}.pending"

    def _set_aside(self, volume_id: str) -> None:
        if self._image(volume_id).exists():
            self._image(volume_id).rename(self._unrecorded(volume_id))

    def _remove_leftovers(self) -> None:
        self._directory.mkdir(exist_ok=True)
        for path in self._directory.glob("*.pending*"):
            if path.stem in self._table:
                path.rename(self._image(path.stem))
            else:
                files.remove(path)
