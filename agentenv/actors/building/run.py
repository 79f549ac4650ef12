"""From a recipe to a snapshot. Each action leads from one snapshot to the next, and gets a VM only if not cached."""

import hashlib
import math
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import assert_never

import msgspec
import trio
from msgspec.structs import replace

from agentenv.actors import sandbox
from agentenv.actors.building.build_log import BuildLog
from agentenv.actors.building.cache import BuildCache, CacheMessage, Keep, Used
from agentenv.actors.building.guest import BuildGuest
from agentenv.actors.building.uploads import Uploads
from agentenv.actors.imaging.images import Images
from agentenv.actors.node import Node
from agentenv.actors.stock import BASE
from agentenv.actors.storage.leases import Lease
from agentenv.errors import Invalid
from agentenv.images import build_archives, steps
from agentenv.images.build_archives import Archive, Source
from agentenv.images.credentials import Credentials
from agentenv.images.reference import Reference
from agentenv.model import Context, Machine, Snapshot
from agentenv.storage.layers import merge
from agentenv.supervisor import Address
from agentenv.tasks import in_thread

E2B_BASE_IMAGES = {f"{host}e2bdev/base{tag}" for host in ("", "docker.io/") for tag in ("", ":latest")}
BUILD_KEY = "build"  # In a builder's metadata, by which one that a crash has left is found.
EXPECTED_CLONES = 100  # Of a template. That makes its memory one flat layer, unless it is mostly its base's.
_CACHE_VERSION = 1  # Raise it when an action comes to mean something else.
_SPARE_SECONDS = 60  # A builder's own deadline comes after its build's.

Work = Callable[[BuildGuest], Awaitable[None]]


class Turns:
    """The right to a VM. A team queues only as many builds as can run, so its backlog does not hold up other teams."""

    def __init__(self, count: int) -> None:
        self._running = trio.CapacityLimiter(count)
        self._queued: defaultdict[str, trio.CapacityLimiter] = defaultdict(lambda: trio.CapacityLimiter(count))

    @property
    def are_all_taken(self) -> bool:
        return not self._running.available_tokens

    @asynccontextmanager
    async def taken_by(self, team: str) -> AsyncIterator[None]:
        async with self._queued[team], self._running:
            yield


class Site(msgspec.Struct, frozen=True):
    """What every build works with."""

    node: Node
    images: Images
    uploads: Uploads
    cache: BuildCache
    cache_keeper: Address[CacheMessage]
    turns: Turns


class Size(msgspec.Struct, frozen=True):
    """What is left out is the base's."""

    cpus: int | None = None
    memory_mib: int | None = None
    free_disk_mib: int | None = None


class Job(msgspec.Struct, frozen=True):
    """Never stored: it may hold secrets."""

    recipe: steps.Recipe
    fingerprint: str  # Equal for identical requests.
    credentials: Credentials | None = None


async def _do_nothing(_: BuildGuest) -> None:
    pass


class Run:
    """One build. However it ends, it leaves only cache entries."""

    def __init__(self, site: Site, build_id: str, team: str, size: Size, job: Job, log: BuildLog) -> None:
        self._site, self._id, self._team, self._size, self._job, self._log = site, build_id, team, size, job, log
        self._node, self._config = site.node, site.node.config.build
        self._held = AsyncExitStack()
        self._time_limit = trio.move_on_after(self._config.timeout_secs)
        self._has_turn = False
        self._builder: tuple[str, str] | None = None  # A sandbox, and the snapshot whose state it is in.
        self._builder_scope = AsyncExitStack()
        self._made: dict[str, Snapshot] = {}  # By this build, so good even if it is forced.
        self._stages: dict[int, Snapshot] = {}

    async def build(self, lease: Lease) -> Snapshot:
        """The template's snapshot, which `lease` then holds."""
        async with self._held:
            self._held.push_async_callback(self._dismiss)
            with self._time_limit:
                snapshot = await self._template()
                lease.hold(snapshot.layers)
                return snapshot
        raise Invalid(f"the build took more than {self._config.timeout_secs:g} s (build.timeout_secs)")

    async def _template(self) -> Snapshot:
        recipe = self._job.recipe
        built = await self._stage(len(recipe.stages) - 1)
        self._log.step = "finalize"
        context = steps.with_startup(built.context, recipe.start_command, recipe.ready_command)
        action = steps.finish(context)
        finished = await self._advance(built, action, partial(self._finish, action), final=True)
        return replace(finished, id=self._id, created_at=time.time(), context=context)

    async def _finish(self, action: steps.Finish, guest: BuildGuest) -> None:
        if self._size.free_disk_mib and (free_mib := await guest.free_mib()) < self._size.free_disk_mib:
            self._log.say(f"Only {free_mib} MiB of the disk are free, not {self._size.free_disk_mib}", "warn")
        await guest.finish(action)

    async def _stage(self, index: int) -> Snapshot:
        if index not in self._stages:
            stage, outer_step = self._job.recipe.stages[index], self._log.step
            self._log.step = "base"
            snapshot = await self._base(stage.base)
            for step in stage.steps(snapshot.context):
                self._log.step = step.name
                if step.text:
                    self._log.say(f"Step {step.name}: {step.text}")
                if step.warning:
                    self._log.say(step.warning, "warn")
                for action in step.actions:
                    snapshot = await self._act(snapshot, action, step)
                snapshot = replace(snapshot, context=step.context)
            self._stages[index], self._log.step = snapshot, outer_step
        return self._stages[index]

    # Bases

    async def _base(self, base: steps.Image | steps.FromTemplate) -> Snapshot:
        """Booted, and cached like that: a boot takes much longer than a restore."""
        self._log.say(f"FROM {base.reference}")
        if isinstance(base, steps.FromTemplate):
            snapshot = await self._from_template(base.reference)
        elif base.reference in E2B_BASE_IMAGES:
            snapshot = replace(await self._from_template(BASE), context=Context())
        elif base.reference == "scratch":
            raise Invalid("FROM scratch is not supported: a sandbox needs a shell, so start from busybox")
        else:
            snapshot = await self._from_image(base.reference)
        action = steps.Prepare(snapshot.context.workdir)
        prepared = await self._advance(snapshot, action, lambda guest: guest.prepare(action))
        return replace(prepared, context=snapshot.context)

    async def _from_template(self, reference: str) -> Snapshot:
        node, (_, snapshot) = self._node, self._node.catalog.resolve(self._team, reference)
        self._lease().hold(snapshot.layers)
        machine, context = self._sized(snapshot.machine), snapshot.context
        if machine == snapshot.machine and node.platform.is_own(snapshot):
            return snapshot
        if snapshot.memory and not node.platform.obstacle(snapshot):  # Its latest writes may be only in memory.
            snapshot = await self._advance(snapshot, "flush", _do_nothing, keep_memory=False)
        return self._bootable(snapshot.id, replace(snapshot, machine=machine, context=context))

    async def _from_image(self, reference: str) -> Snapshot:
        node, default = self._node, self._node.config.machine
        pull = partial(
            self._site.images.disk,
            reference,
            team=self._team,
            credentials=self._credentials_for(reference),
            progress=self._log.say,
        )
        disk = await pull(lease=self._lease())
        if self._size.free_disk_mib:
            disk = await pull(lease=self._lease(), disk_mib=disk.disk_mib + self._size.free_disk_mib)
        machine = self._sized(Machine(default.vcpu_count, default.mem_size_mib, disk.disk_mib))
        snapshot = Snapshot(
            id="",
            created_at=time.time(),
            kit=node.kit,
            accelerator=node.accelerator,
            machine=machine,
            context=disk.context,
            disk=disk.stack,
        )
        return self._bootable(disk.digest, snapshot)

    def _credentials_for(self, reference: str) -> Credentials | None:
        """They were given for the template's own base. Another stage's registry must not see them."""
        own = self._job.recipe.stages[-1].base.reference
        same = self._job.credentials and Reference.parse(reference).registry == Reference.parse(own).registry
        return self._job.credentials if same else None

    def _bootable(self, origin: str, snapshot: Snapshot) -> Snapshot:
        """Its disks alone, under an id that is the same next time."""
        name = self._key(origin, snapshot.machine, *self._node.platform.key)
        return replace(snapshot, id=str(uuid.UUID(name[:32])), memory=(), device_state=None)

    def _sized(self, machine: Machine) -> Machine:
        return Machine(self._size.cpus or machine.cpus, self._size.memory_mib or machine.memory_mib, machine.disk_mib)

    # Actions

    async def _act(self, snapshot: Snapshot, action: steps.Action, step: steps.Step) -> Snapshot:
        advance = partial(self._advance, snapshot, force=step.force, announce=bool(step.text))
        match action:
            case steps.Run():
                return await advance(action, lambda guest: guest.run(action))
            case steps.AddUser():
                return await advance(action, lambda guest: guest.add_user(action))
            case steps.MakeDirectory():
                return await advance(action, lambda guest: guest.make_directory(action.path, action.owner))
            case steps.Copy():
                async with AsyncExitStack() as files:
                    return await self._copy(action, advance, files)
        raise AssertionError(action)

    async def _copy(
        self, action: steps.Copy, advance: Callable[..., Awaitable[Snapshot]], files: AsyncExitStack
    ) -> Snapshot:
        uploads, origin = self._site.uploads, action.origin
        found: tuple[Archive, list[Source]]

        async def look_in_upload(upload: steps.Uploaded) -> None:
            nonlocal found
            file = files.enter_context(uploads.opened(self._team, upload.hash))
            archive = await in_thread(Archive, file, uploads.bytes_max, upload.ignored)
            found = archive, await in_thread(partial(archive.select, action.sources, follow_links=upload.is_context))

        async def look_in(source: Snapshot) -> None:
            nonlocal found
            file = files.enter_context(uploads.scratch())
            sources = await (await self._guest_at(source)).pack(action.sources, uploads, file)
            await self._dismiss()  # It is no longer as its snapshot has it.
            file.write(bytes(1024))  # With no sources, this alone is an archive.
            file.seek(0)
            found = await in_thread(Archive, file, uploads.bytes_max), sources

        async def copy(guest: BuildGuest) -> None:
            await guest.copy(action, *found)

        match origin:
            case steps.Download():
                return await advance(action, lambda guest: guest.download(action, origin))
            case steps.Inline():
                name = action.sources[0]
                found = build_archives.of_one_file("file", origin.text.encode()), [Source("file", name)]
                return await advance(action, copy)
            case steps.Uploaded(is_context=False):
                return await advance(action, copy, before=partial(look_in_upload, origin))
            case steps.Uploaded():  # A change elsewhere in the context must not count.
                await look_in_upload(origin)
                digest = await in_thread(found[0].digest, found[1])
                return await advance(replace(action, origin=steps.Uploaded(digest, unpack=origin.unpack)), copy)
            case steps.FromStage() | steps.Image():
                source = await (self._base(origin) if isinstance(origin, steps.Image) else self._stage(origin.index))
                cause = replace(action, origin=steps.Image(source.id))
                return await advance(cause, copy, before=partial(look_in, source))
            case _:
                assert_never(origin)

    # Snapshots and the builder sandbox

    async def _advance(
        self,
        parent: Snapshot,
        cause: object,
        work: Work,
        *,
        before: Callable[[], Awaitable[None]] = trio.lowlevel.checkpoint,
        force: bool = False,
        announce: bool = False,
        keep_memory: bool = True,
        final: bool = False,
    ) -> Snapshot:
        """The snapshot that `work` makes of `parent`. Its id is new whenever it is run, so all later steps rerun."""
        key, lease = self._key(parent.id, cause), self._lease()
        cached = self._made.get(key) or (None if force or self._job.recipe.force else self._site.cache.get(key))
        if cached:
            lease.hold(cached.layers)
            await self._site.cache_keeper.ask(Used(key))
            if announce:
                self._log.say("Cached")
            return cached
        await before()
        await work(await self._guest_at(parent))
        assert self._builder
        builder = self._builder[0]
        capture = sandbox.Capture(lease, keep_memory, EXPECTED_CLONES if final else 1)
        snapshot = (await self._node.sandbox(builder).ask(capture)).snapshot
        self._builder = builder, snapshot.id
        if final:
            await self._dismiss()
            snapshot = await self._with_one_delta(snapshot)
        await self._site.cache_keeper.ask(Keep(key, snapshot))
        self._made[key] = snapshot
        return snapshot

    async def _with_one_delta(self, snapshot: Snapshot) -> Snapshot:
        """Each step has added a memory layer, and every restore would have to go through them all."""
        if len(snapshot.memory) <= 2:
            return snapshot
        layers, merged = self._node.layers, self._lease().new_layer()
        await in_thread(merge, layers.paths(snapshot.memory[1:]), layers.path(merged))
        return replace(snapshot, memory=(snapshot.memory[0], merged))

    async def _guest_at(self, snapshot: Snapshot) -> BuildGuest:
        if not self._builder or self._builder[1] != snapshot.id:
            await self._dismiss()
            await self._take_turn()
            builder = self._node.scratch_sandbox(
                replace(snapshot, context=Context()),
                self._id,
                self._config.timeout_secs + _SPARE_SECONDS,
                metadata={BUILD_KEY: self._id},
                allow_internet=self._config.allow_internet,
            )
            with trio.CancelScope(shield=True):  # Or it would be made, and nobody would know.
                self._builder = await self._builder_scope.enter_async_context(builder), snapshot.id
        assert self._builder
        return BuildGuest(await self._node.open_guest(self._builder[0]), self._log, self._config)

    async def _take_turn(self) -> None:
        """Time spent in the queue does not count against the build."""
        if not self._has_turn:
            if self._site.turns.are_all_taken:
                self._log.say(f"Waiting for one of {self._config.running_max} running builds to end")
            seconds_left, self._time_limit.deadline = self._time_limit.deadline - trio.current_time(), math.inf
            await self._held.enter_async_context(self._site.turns.taken_by(self._team))
            self._has_turn, self._time_limit.deadline = True, trio.current_time() + seconds_left

    async def _dismiss(self) -> None:
        self._builder = None
        await self._builder_scope.aclose()

    def _lease(self) -> Lease:
        return self._held.enter_context(self._node.layers.lease())

    def _key(self, *causes: object) -> str:
        return hashlib.sha256(msgspec.json.encode((_CACHE_VERSION, self._team, causes), order="sorted")).hexdigest()
