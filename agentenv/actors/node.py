"""The node: its tree of actors, and the actor for work that spans several of them."""

import hmac
import os
import re
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from functools import partial
from typing import assert_never

import msgspec
import structlog
import trio
from msgspec.structs import replace

from agentenv import files
from agentenv.actors.accounts import Accounts
from agentenv.actors.density.activity import Activity
from agentenv.actors.density.admission import Admission
from agentenv.actors.extension import Extension
from agentenv.actors.quotas import Quotas
from agentenv.actors.records import Records
from agentenv.actors.repository import catalog, opening
from agentenv.actors.repository.catalog import Catalog
from agentenv.actors.repository.custody import Custodian
from agentenv.actors.repository.holdings import Holdings
from agentenv.actors.restore import Restorer
from agentenv.actors.sandbox import Capture, Check, Kill, OpenGuest, SandboxMessage, Start
from agentenv.actors.sandbox.actor import run_sandbox
from agentenv.actors.sandbox.machine import Host
from agentenv.actors.storage.device import Devices
from agentenv.actors.storage.layer import Layers
from agentenv.actors.storage.memory import Memories, device_of
from agentenv.actors.storage.merger import Merger
from agentenv.actors.storage.sweeper import Sweep, Sweeper
from agentenv.actors.trajectory.steps import Steps
from agentenv.actors.trajectory.trees import steps_kept
from agentenv.actors.vm import Vms
from agentenv.actors.volumes import Volumes
from agentenv.config import Config
from agentenv.errors import AgentEnvError, Busy, Conflict, Invalid, NoSpace
from agentenv.model import (
    DEFAULT_TAG,
    Accelerator,
    Context,
    Lifecycle,
    Pins,
    Sandbox,
    Settings,
    Snapshot,
    Template,
    new_id,
)
from agentenv.net.network import Network, open_network
from agentenv.net.policy import Policy
from agentenv.storage.choice import choose_transport
from agentenv.storage.client import Storage, open_storage
from agentenv.storage.database import Database, free_bytes, open_database
from agentenv.storage.repository import Repository
from agentenv.supervisor import Address, Exit, Mailbox, Message, Restarts, Supervisor
from agentenv.tasks import gather, in_thread
from agentenv.vmm.channel import Channel
from agentenv.vmm.host_memory import HostMemory
from agentenv.vmm.platform import choose_platform

ROUND_SECONDS = 60
REVIVE_SECONDS = 10  # The rest that a sandbox's actor gets after failing again and again.
ENV_BYTES_MAX = 512 * 1024  # A snapshot's and a request's together. They reach the guest in one frame.

log = structlog.get_logger()


class Create(Message["NodeMessage", Sandbox], frozen=True):
    snapshot: Snapshot
    settings: Settings
    env: dict[str, str]
    timeout_seconds: float
    idempotency_key: str | None = None
    popular: bool = True  # More of this snapshot will probably be wanted, so a pool should keep some ready.


class Fork(Message["NodeMessage", list[Sandbox | AgentEnvError]], frozen=True):
    sandbox_id: str
    count: int
    timeout_seconds: float | None  # By default as long as the parent was last given.
    step: int | None = None  # Of its tree, instead of the present.
    pins: Pins = Pins()
    idempotency_key: str | None = None


class TakeSnapshot(Message["NodeMessage", Template], frozen=True):
    """Answered once the snapshot is in the repository."""

    sandbox_id: str
    team: str | None
    name: str | None
    tag: str = DEFAULT_TAG
    keep_memory: bool = True
    idempotency_key: str | None = None


NodeMessage = Create | Fork | TakeSnapshot


@asynccontextmanager
async def open_node(config: Config) -> AsyncIterator["Node"]:
    """Take over whatever an earlier server left. The caller then runs `node.supervisor`.

    Leaving the block leaves running sandboxes running, with what they need. All else is taken off the host.
    """
    home = config.home
    with ExitStack() as stack:
        stack.enter_context(files.sole_use(home))
        has_layers = any(home.glob("layers/*"))
        database = stack.enter_context(open_database(home / "records.db", may_create=not has_layers))
        repository = stack.enter_context(opening.open_repository(config))
        kit_id = await in_thread(opening.ensure_kit, repository, config)
        transport = await in_thread(choose_transport, config.storage)
        async with open_storage(home, transport) as storage, open_network(home, config.network) as network:
            with closing(Node(config, database, repository, storage, network, kit_id)) as node:
                await node.remove_strays()
                try:
                    await storage.configure(opening.sources(config))
                    yield node
                finally:
                    with trio.CancelScope(shield=True):
                        if not await node.remove_strays():
                            await gather(storage.stop, network.remove, partial(in_thread, node.vms.cgroups.remove))


class Node:
    def __init__(
        self, config: Config, database: Database, repository: Repository, storage: Storage, network: Network, kit: str
    ) -> None:
        # One of many that keeps failing must not take the rest down. The next request for it starts it anew.
        storage_tree, pools, self._sandboxes = (Supervisor(restarts=Restarts(then="abandon")) for _ in range(3))
        home = config.home
        self.config = config
        self.kit = kit
        self.platform = choose_platform(config.machine, repository.kits, kit)
        self.accelerator: Accelerator = self.platform.accelerator
        self.storage = storage
        self.network = network
        self.database = database
        self.records = Records(database)
        self.accounts = Accounts(database, _operator_key(config))
        self.quotas = Quotas(self.accounts, self.records)
        self.extension = Extension(config.custom_extension)
        self.layers = layers = Layers(storage_tree, home, repository, self._sweep_soon, config.snapshot.min_free_mb)
        self.repository = repository
        self.holdings = layers.holdings = Holdings(repository, opening.node_id(config), self._in_use)
        self.catalog = Catalog(repository, layers, self.quotas)
        devices, memories = Devices(storage_tree, storage, layers), Memories(storage_tree, storage, layers)
        self.vms = Vms(home, repository.kits, network, devices, memories, config.orchestrator.guest_answer_secs)
        self.restorer = Restorer(pools, config.pool, self.vms, layers)
        self.admission = Admission(config.orchestrator, HostMemory(self.vms.cgroups.memory_group))
        self.activity = Activity()
        self.supervisor = tree = Supervisor()
        self.volumes = Volumes(tree, config.volumes, home, database, self.records)
        merger = Merger(tree, layers, self.catalog)
        self._host = Host(
            config=config.orchestrator,
            records=self.records,
            layers=layers,
            vms=self.vms,
            restorer=self.restorer,
            accounts=self.accounts,
            quotas=self.quotas,
            admission=self.admission,
            activity=self.activity,
            extension=self.extension,
            custodian=Custodian(repository, self.holdings),
            expiry_seconds=config.snapshot.paused_expiry_secs,
            volumes=self.volumes,
            platform=self.platform,
            merger=merger,
        )
        self.starts: Counter[bool] = Counter()  # By whether they worked.
        self.place_fork: Callable[[Start], Awaitable[Sandbox]] = self.start_fork  # A fleet may pick another node.
        self.id_seed = files.read_or_create(home / "secrets" / "sandbox-id-seed", secrets.token_hex(32))

        tree.child("storage", storage_tree)
        self.templates = tree.child("templates", self.catalog.run)
        self.accountant = tree.child("accounts", self.accounts.run)
        tree.child("pools", pools)
        tree.child("sandboxes", self._sandboxes)
        self.steps = Steps(tree, database, self.records, self.quotas, layers, self.sandbox, self.check_room)
        sweeper = Sweeper(self.records, self.catalog, layers, self.restorer, storage, repository, merger)
        self._sweeper = tree.child("sweeper", sweeper.run, capacity=2)
        self.address = tree.child("requests", self._run)
        self._abandoned = trio.Event()
        tree.child("caretaker", self._take_care)

    def sandbox(self, sandbox_id: str) -> Address[SandboxMessage]:
        """Starts the actor if need be, so use the address at once."""
        is_new = sandbox_id not in self._sandboxes
        address = self._sandboxes.child(sandbox_id, partial(run_sandbox, self._host, sandbox_id))
        if is_new:
            address.monitor(self._note_exit)
            address.monitor(self.steps.note_exit)
        return address

    async def open_guest(self, sandbox_id: str) -> Channel:
        """Waits out a transition, and wakes a paused sandbox that asked for that. Raises NotFound for any other."""
        self.records.find(sandbox_id)
        return await self.sandbox(sandbox_id).ask(OpenGuest())

    @asynccontextmanager
    async def scratch_sandbox(
        self,
        snapshot: Snapshot,
        purpose: str,
        seconds: float,
        *,
        metadata: dict[str, str] | None = None,
        allow_internet: bool = False,
    ) -> AsyncIterator[str]:
        """The id of a sandbox that no team can reach. If the server dies meanwhile, its deadline ends it."""
        settings = Settings(
            team="",
            template_id=purpose,
            metadata=metadata or {},
            lifecycle=Lifecycle("kill"),
            egress=Policy(allow_internet=allow_internet),
        )
        made = await self.address.ask(Create(snapshot, settings, {}, seconds, popular=False))
        try:
            yield made.id
        finally:
            with trio.CancelScope(shield=True), suppress(AgentEnvError):
                await self.sandbox(made.id).ask(Kill())

    async def remove_strays(self) -> int:
        """Remove every VM and device that no running sandbox has, while no actor runs. Returns how many VMs stay."""
        kept = [each.vm for each in self.records.sandboxes.all() if each.is_awake and each.vm]
        for vm in kept:
            self.vms.hold(vm)
        needed = {name for vm in kept for name in (*vm.devices, device_of(vm.mapped))}
        strays = [(vm_id, pid) for vm_id, pid in (await in_thread(self.vms.known)).items() if vm_id not in needed]
        await gather(*(partial(self.vms.remove, *stray) for stray in strays))
        for device in (await self.storage.devices()).keys() - needed:
            await self.storage.remove(device)
        return len(kept)

    def close(self) -> None:
        self.vms.close()

    def _in_use(self) -> set[str]:
        sandboxes = self.records.sandboxes.all()
        snapshots = (*self.catalog.snapshots.values(), *(each.snapshot for each in sandboxes))
        parts = {name for snapshot in snapshots for name in (snapshot.kit, *snapshot.layers)}
        return parts | self.layers.leases.held() | {each.id for each in sandboxes}

    def check_room(self, more_bytes: int = 0) -> None:
        least = self.config.snapshot.min_free_mb + (more_bytes >> 20)
        if (free := free_bytes(self.config.home) >> 20) < least:
            raise NoSpace(
                f"the server's disk is nearly full: {free} MiB are free, and this needs {least} "
                "(see snapshot.min_free_mb); kill sandboxes or delete snapshots"
            )

    def _sweep_soon(self) -> None:
        with suppress(Busy):  # Then it has been told already.
            self._sweeper.tell(Sweep())

    async def _run(self, mailbox: Mailbox[NodeMessage]) -> None:
        await mailbox.answer_concurrently(self._handle)

    def _note_exit(self, end: Exit) -> None:
        if end.final and end.failure:
            self._abandoned.set()

    async def _take_care(self, _: Mailbox[None]) -> None:
        """Start the actors that no request does: each with a VM, for its deadline, and each past its retention."""
        expiry = self.config.snapshot.paused_expiry_secs
        while True:
            self._abandoned, now = trio.Event(), time.time()
            for each in self.records.table.all():
                if ((each.vm or each.parked) and each.id not in self._sandboxes) or each.overdue(now, expiry):
                    with suppress(Busy):
                        self.sandbox(each.id).tell(Check())
            await self.database.refill_reserve()
            with trio.move_on_after(min(ROUND_SECONDS, expiry or ROUND_SECONDS)):
                await self._abandoned.wait()
                await trio.sleep(REVIVE_SECONDS)

    def keyed_id(self, scope: str, idempotency_key: str) -> str:
        """A repeated request leads to the same id, and so to the same actor, also after a restart."""
        return new_id(hmac.digest(self.id_seed.encode(), f"{scope}/{idempotency_key}".encode(), "sha256"))

    async def start_fork(self, request: Start) -> Sandbox:
        return await self.steps.confirm_pins(await self._start(request))

    async def _start(self, request: Start) -> Sandbox:
        try:
            started = await self.sandbox(request.sandbox.id).ask(request)
        except AgentEnvError:
            self.starts[False] += 1
            raise
        self.starts[True] += 1
        return started

    async def _handle(self, message: NodeMessage) -> object:
        match message:
            case Create():
                return await self._create(message)
            case Fork():
                return await self._fork(message)
            case TakeSnapshot():
                return await self._take_snapshot(message)
            case _:
                assert_never(message)

    async def _create(self, request: Create) -> Sandbox:
        snapshot, settings, key = request.snapshot, request.settings, request.idempotency_key
        sandbox_id = self.keyed_id(settings.team, key) if key else new_id()
        context = replace(snapshot.context, env=snapshot.context.env | request.env)
        if (size := len(msgspec.msgpack.encode((context.env, context.user, context.workdir)))) > ENV_BYTES_MAX:
            raise Invalid(f"with its template's, the variables have {size} bytes; the limit is {ENV_BYTES_MAX}")
        wanted = _starting(sandbox_id, snapshot, settings, context, request.timeout_seconds)
        self.extension.check(settings.extension_params)
        steps_kept(settings.metadata)
        if key:
            await self._refuse_if_spent(wanted.id)
        if wanted.id not in self.records.table:
            self.check_room()
        with self.layers.lease(snapshot.layers):
            made = await self._start(Start(wanted, popular=request.popular))
        if (made.settings.template_id, made.settings.metadata) != (settings.template_id, settings.metadata):
            raise _key_reused()
        return made

    async def _refuse_if_spent(self, sandbox_id: str) -> None:
        """The repository may remember an id for longer, and a new sandbox's first pause would then seem taken."""
        is_known = sandbox_id in self.records.table or (
            self.repository.shared and await self._host.custodian.look_up(sandbox_id)
        )
        if is_known and sandbox_id not in self.records.sandboxes:
            raise Conflict("the sandbox that this Idempotency-Key made has ended; use a new key")

    async def _fork(self, request: Fork) -> list[Sandbox | AgentEnvError]:
        async def start_child(child_id: str) -> Sandbox | AgentEnvError:
            seconds = parent.timeout_seconds if request.timeout_seconds is None else request.timeout_seconds
            child = _starting(child_id, parent.snapshot, parent.settings, parent.context, seconds)
            try:
                if key:
                    await self._refuse_if_spent(child_id)
                if child_id in live:
                    return live[child_id]
                return await self.place_fork(Start(replace(child, origin=parent.origin), clones=request.count))
            except AgentEnvError as error:
                return error

        key, live = request.idempotency_key, self.records.sandboxes
        ids = [self.keyed_id(f"{request.sandbox_id}/{n}", key) if key else new_id() for n in range(request.count)]
        if not all(self._is_forked_as(live[each], request) for each in ids if each in live):
            raise _key_reused()
        if all(each in live for each in ids):
            return [live[each] for each in ids]
        self.check_room()
        self.admission.check_open()
        with self.layers.lease() as lease:
            parent = await self.steps.branch(request.sandbox_id, request.step, request.count, request.pins, lease)
            return await gather(*(partial(start_child, each) for each in ids))

    def _is_forked_as(self, child: Sandbox, request: Fork) -> bool:
        step = self.steps.trees.get(child.origin.step if child.origin else None)
        return child.pins == request.pins and request.step in (None, step and step.number)

    async def _take_snapshot(self, request: TakeSnapshot) -> Template:
        """One with a name needs no key: a repeat moves the name, and so leaves one snapshot too."""
        source, team, key = request.sandbox_id, request.team, request.idempotency_key
        template_id = self.keyed_id(f"{source}/snapshot", key) if key and not request.name else new_id()
        if template_id in self.catalog.templates:
            template, snapshot = self.catalog.resolve(team, template_id)
            if bool(snapshot.memory) != request.keep_memory:
                raise _key_reused()
            return template
        with self.layers.lease() as lease:
            snapshot = (await self.sandbox(source).ask(Capture(lease, request.keep_memory))).snapshot
            await self.layers.publish(snapshot.layers)
            name = catalog.Name(snapshot, team, request.name, request.tag, team and source, template_id=template_id)
            return await self.templates.ask(name)


def _key_reused() -> Conflict:
    return Conflict("this Idempotency-Key was used for a different request; use a new key")


def _operator_key(config: Config) -> str:
    file = config.home / "secrets/api-key"
    key = os.environ.get("AENV_API_KEY") or files.read_or_create(file, f"e2b_{secrets.token_hex(20)}")
    if not re.fullmatch(r"[A-Za-z0-9._~-]{32,256}", key):
        raise Invalid(f"the API key (AENV_API_KEY, or else {file}) must be 32 to 256 URL-safe characters")
    return key


def _starting(sandbox_id: str, snapshot: Snapshot, settings: Settings, context: Context, seconds: float) -> Sandbox:
    return Sandbox(
        id=sandbox_id,
        state="starting",
        settings=settings,
        context=context,
        envd_token=os.urandom(24).hex(),
        traffic_token=os.urandom(24).hex(),
        started_at=time.time(),
        timeout_seconds=seconds,
        deadline=time.time() + seconds,
        snapshot=snapshot,
    )
