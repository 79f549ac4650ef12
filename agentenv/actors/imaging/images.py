"""Images as disks and snapshots."""

import math
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

import msgspec
import structlog
import trio
from msgspec.structs import replace

from agentenv.actors import sandbox
from agentenv.actors.imaging.batches import Batches
from agentenv.actors.imaging.cache import ImageCache, Made, Use
from agentenv.actors.imaging.imports import Imported, Imports, Keep
from agentenv.actors.imaging.layers import ImageLayers, Progress
from agentenv.actors.imaging.native import native_disk, native_layers
from agentenv.actors.node import Node
from agentenv.actors.storage.leases import Lease
from agentenv.errors import AgentEnvError, Invalid, OverQuota
from agentenv.guest import wire
from agentenv.images import archive, oci, registry
from agentenv.images.credentials import Credentials
from agentenv.images.reference import Reference
from agentenv.images.requests import ImageDisk, Wanted
from agentenv.model import Context, Drive, Machine, Snapshot
from agentenv.supervisor import Mailbox, Message
from agentenv.tasks import gather

BOOT_SECONDS_MAX = 600
BOOTS_AT_ONCE_MAX = 4
UPLOADS_AT_ONCE_MAX = 4  # Of one team.

T = TypeVar("T")
log = structlog.get_logger()


class Work(Message["Work", Any], frozen=True):
    """A job that goes on, and fills the cache, even if whoever asked has left."""

    job: Callable[[Use], Awaitable[Any]]
    team: str


class Images:
    def __init__(self, node: Node) -> None:
        config = node.config.image
        self._node = node
        self._cache = ImageCache(node.database, node.layers, int(config.cache.capacity_gb * 2**30))
        self._layers = ImageLayers(node.layers, config, node.config.machine.disk_size_mib)
        self._documents = registry.Documents()
        self._booting = trio.CapacityLimiter(BOOTS_AT_ONCE_MAX)
        self._uploading = WeakValueDictionary[str, trio.CapacityLimiter]()
        self.imports = Imports(node.database, node.layers)
        self.importer = node.supervisor.child("image-imports", self.imports.run)
        self._address = node.supervisor.child("images", self._run)
        self.batches = Batches(node, self.prepare)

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
            disk = await self._disk(use, reference, disk_mib, team, credentials, progress)
            lease.hold(disk.stack)
            return disk

        return await self._work(job, team)

    async def snapshot(
        self, reference: str, *, team: str, lease: Lease, cpus: int | None = None, memory_mib: int | None = None
    ) -> Snapshot:
        """Something to create a sandbox of this image from, which `lease` then holds."""
        return (await self.prepare(Wanted(reference, cpus, memory_mib), team, lease))[1]

    async def prepare(
        self, wanted: Wanted, team: str, lease: Lease, progress: Progress = lambda _: None
    ) -> tuple[ImageDisk, Snapshot]:
        """As `snapshot`, with every choice. Each machine is booted once, and restored from then on."""
        node, defaults = self._node, self._node.config.machine
        cpus, memory_mib = wanted.cpus or defaults.vcpu_count, wanted.memory_mib or defaults.mem_size_mib
        quota = node.accounts.quotas.get(team)
        if quota and quota.running_memory_mib is not None and memory_mib > quota.running_memory_mib:
            raise OverQuota(f"team {team!r} may use {quota.running_memory_mib} MiB of memory, not {memory_mib}")

        async def job(use: Use) -> tuple[ImageDisk, Snapshot]:
            root, *others = await gather(
                partial(self._disk, use, wanted.image, wanted.disk_mib, team, wanted.credentials, progress),
                *(partial(self._disk, use, each.image, each.size_mib, team, each.credentials, progress)
                  for each in wanted.drives),
            )  # fmt: skip
            drives = tuple(
                Drive(each.id, each.mount_path, each.sub_path, each.read_only, disk.disk_mib, disk.stack)
                for each, disk in zip(wanted.drives, others, strict=True)
            )
            # With no context, so that images which differ only in their config share it.
            unbooted = Snapshot(
                id="",
                created_at=0,
                kit=node.kit,
                accelerator=node.accelerator,
                cpu=node.platform.cpu,
                machine=Machine(cpus, memory_mib, root.disk_mib),
                context=Context(),
                disk=root.stack,
                drives=drives,
            )
            key = f"{root.stack[-1]}/booted/{oci.digest_of(msgspec.json.encode(unbooted))}"
            booted = (await use.entry(key, partial(self._boot, unbooted, progress))).snapshot
            assert booted
            lease.hold(booted.layers)
            return root, replace(booted, context=root.context)

        return await self._work(job, team)

    async def upload(self, name: str, content: AsyncIterator[bytes], *, team: str) -> Imported:
        """Import an archive. For this team, `name` then means that image and no registry's."""
        node, parsed = self._node, Reference.parse(name)
        if parsed.digest:
            raise Invalid("an imported image's name cannot have a digest")

        async def job(use: Use) -> Imported:
            bytes_max = node.config.image.bytes_max
            share = self._uploading.setdefault(team, trio.CapacityLimiter(UPLOADS_AT_ONCE_MAX))
            async with share, archive.open_archive(content, team, node.layers.directory, bytes_max) as source:
                image = await source.image(parsed)
                stack = await self._layers.convert(use, source, image, lambda _: None)
            imported = Imported(
                team=team,
                name=str(parsed),
                digest=image.digest,
                created_at=time.time(),
                stack=stack,
                context=image.context,
            )
            await self.importer.ask(Keep(imported))
            return imported

        return await self._work(job, team)

    async def _disk(
        self, use: Use, text: str, disk_mib: int | None, team: str, credentials: Credentials | None, progress: Progress
    ) -> ImageDisk:
        reference, resolver = Reference.parse(text), self._node.config.image.resolver
        image: Imported | oci.Image
        if imported := self.imports.find(team, str(reference)):
            image, stack = imported, imported.stack
            use.hold(stack)
        else:
            async with registry.open_image(reference, resolver, credentials, self._documents) as (source, image):
                if source.reference != reference.candidates(resolver)[0]:
                    credentials = None  # They are only for the first registry that the name leads to.
                reference = source.reference
                progress(f"{reference} is {image.digest}")
                if native := await native_layers(source, image):
                    disk = await native_disk(self._node, use, source, native, credentials, disk_mib)
                    return ImageDisk(image.digest, *disk, image.context, str(reference))
                stack = await self._layers.convert(use, source, image, progress)
        return ImageDisk(image.digest, *await self._layers.sized(use, stack, disk_mib), image.context, str(reference))

    async def _boot(self, disk: Snapshot, progress: Progress, lease: Lease) -> Made:
        node = self._node
        async with self._booting:
            progress("booting")
            async with node.scratch_sandbox(replace(disk, id=str(uuid.uuid4())), "image", BOOT_SECONDS_MAX) as booted:
                await (await node.open_guest(booted)).call(wire.WarmUp(), wire.Done)
                snapshot = (await node.sandbox(booted).ask(sandbox.Capture(lease))).snapshot
        added = tuple(layer for layer in snapshot.layers if layer not in disk.layers)
        return Made(added, snapshot=replace(snapshot, parent=None))

    async def _work(self, job: Callable[[Use], Awaitable[T]], team: str) -> T:
        return cast(T, await self._address.ask(Work(job, team), seconds=math.inf))

    async def _run(self, mailbox: Mailbox[Work]) -> None:
        await mailbox.answer_concurrently(self._handle)

    async def _handle(self, work: Work) -> object:
        try:
            async with self._cache.using(work.team) as use:
                return await work.job(use)
        except AgentEnvError:
            raise
        except Exception as error:  # A crash would let one odd registry end every team's pulls.
            log.error("image job failed", exc_info=error)
            raise AgentEnvError("preparing the image failed; the server's log has the cause") from None
