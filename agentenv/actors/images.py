"""Images as disks and snapshots."""

from collections.abc import Callable

import msgspec

from agentenv.actors.layer import Lease
from agentenv.actors.node import Node
from agentenv.model import Context, Snapshot, Stack


class Credentials(msgspec.Struct, frozen=True):
    username: str
    password: str


class ImageDisk(msgspec.Struct, frozen=True):
    digest: str
    stack: Stack
    disk_mib: int
    context: Context


class Images:
    def __init__(self, node: Node) -> None:
        self._node = node

    async def disk(
        self,
        reference: str,
        *,
        team: str,
        lease: Lease,
        disk_mib: int | None = None,
        credentials: Credentials | None = None,
        progress: Callable[[str], None] = lambda _: None,
    ) -> ImageDisk:
        """The image as an ext4 disk, which `lease` then holds."""
        raise NotImplementedError

    async def snapshot(
        self, reference: str, *, team: str, lease: Lease, cpus: int | None = None, memory_mib: int | None = None
    ) -> Snapshot:
        """Something to create a sandbox of this image from, which `lease` then holds."""
        raise NotImplementedError
