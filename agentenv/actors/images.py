"""Images as disks and snapshots."""

import math
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

import msgspec

from agentenv.actors.image_cache import ImageCache, Use
from agentenv.actors.image_layers import ImageLayers, Progress
from agentenv.actors.layer import Lease
from agentenv.actors.node import Node
from agentenv.images import registry
from agentenv.images.credentials import Credentials as Credentials
from agentenv.images.reference import Reference
from agentenv.model import Context, Snapshot, Stack
from agentenv.supervisor import Mailbox, Message

T = TypeVar("T")


class ImageDisk(msgspec.Struct, frozen=True):
    digest: str
    stack: Stack
    disk_mib: int
    context: Context
    reference: str = ""  # In full, with its registry.


class Work(Message["Work", Any], frozen=True):
    """A job that goes on, and fills the cache, even if whoever asked has left."""

    job: Callable[[Use], Awaitable[Any]]


class Images:
    def __init__(self, node: Node) -> None:
        config = node.config.image
        self._node = node
        self._cache = ImageCache(node.database, node.layers, int(config.cache.capacity_gb * 2**30))
        self._layers = ImageLayers(node.layers, config, node.config.machine.disk_size_mib)
        self._address = node.supervisor.child("images", self._run)

    async def disk(
        self,
        reference: str,
        *,
        team: str,
        lease: Lease,
        disk_mib: int | None = None,
        credentials: Credentials | None = None,
        progress: Progress = lambda _: None,
    ) -> ImageDisk:
        """The image as an ext4 disk, which `lease` then holds."""

        async def job(use: Use) -> ImageDisk:
            parsed, resolver = Reference.parse(reference), self._node.config.image.resolver
            async with registry.open_image(parsed, resolver, credentials) as (source, image):
                progress(f"{source.reference} is {image.digest}")
                files = await self._layers.convert(use, source, image, progress)
            stack, size_mib = await self._layers.sized(use, files, disk_mib)
            lease.hold(stack)
            return ImageDisk(image.digest, stack, size_mib, image.context, str(source.reference))

        return await self._work(job)

    async def snapshot(
        self, reference: str, *, team: str, lease: Lease, cpus: int | None = None, memory_mib: int | None = None
    ) -> Snapshot:
        """Something to create a sandbox of this image from, which `lease` then holds."""
        raise NotImplementedError

    async def _work(self, job: Callable[[Use], Awaitable[T]]) -> T:
        return cast(T, await self._address.ask(Work(job), seconds=math.inf))

    async def _run(self, mailbox: Mailbox[Work]) -> None:
        async def handle(work: Work) -> object:
            async with self._cache.using() as use:
                return await work.job(use)

        await mailbox.answer_concurrently(handle)
