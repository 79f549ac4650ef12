"""The scheduler. etcd has all its state, so any number may run; it only keeps a copy of the nodes, to place by."""

import math
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec
import structlog
import trio
from msgspec.structs import replace

from agentenv.actors.rounds import Rounds, repeat
from agentenv.cluster import protocol, rpc
from agentenv.cluster.discovery import Discovery
from agentenv.cluster.etcd import Entry, Etcd, Operation, Outcome
from agentenv.cluster.placement import Placer
from agentenv.cluster.protocol import Account, Binding, Bound, Found, Member, Place
from agentenv.cluster.trust import Trust
from agentenv.cluster_settings import SchedulerConfig
from agentenv.config import Config
from agentenv.errors import Conflict, Damaged, Unavailable
from agentenv.supervisor import Supervisor

FOLLOW_SECONDS = 0.5
DISCOVER_SECONDS = 2
SWAPS_MAX = 10
# How long etcd remembers what became of a sandbox. A lost one's node must still find that out when it returns.
KEPT_SECONDS = {"ended": 3600, "lost": 90 * 24 * 3600}
SHARED_LEASE_SECONDS = 600  # Those that end within this time share a lease.
SHARED_LEASE_KEYS_MAX = 1000  # etcd deletes all of a lease's keys in one transaction, and takes no write meanwhile.

T = TypeVar("T")
log = structlog.get_logger()


class _SharedLease(NamedTuple):
    id: int
    open_until: float
    keys: int


async def run(config: Config) -> None:
    trust = Trust.load(config.cluster)
    async with aclosing(Etcd(config.scheduler.etcd)) as etcd, trio.open_nursery() as nursery:
        scheduler, tree = Scheduler(config.scheduler, etcd), Supervisor()
        # It listens only once it can place, so an open port is what tells that it is ready.
        for name, job, seconds in (
            ("discovery", scheduler.discover, DISCOVER_SECONDS),
            ("etcd", scheduler.follow, FOLLOW_SECONDS),
        ):
            first = Rounds(job, "cannot start yet")
            while not await first.try_one():  # noqa: ASYNC110
                await trio.sleep(DISCOVER_SECONDS)
            tree.child(name, partial(repeat, job, seconds))
        nursery.start_soon(tree)
        log.info("listening", address=config.scheduler.grpc_listen_addr, strategy=config.scheduler.strategy)
        await rpc.serve(config.scheduler.grpc_listen_addr, trust, scheduler.handlers)


class Scheduler:
    def __init__(self, config: SchedulerConfig, etcd: Etcd) -> None:
        self._config, self._etcd = config, etcd
        self._discovery, self._placer = Discovery(config), Placer(config.strategy)
        self._listed: dict[str, Place] = {}
        self._members: dict[str, Member] = {}
        self._followed_revision = self._accounts_revision = 0
        self._in_touch_since = math.inf
        self._leases: dict[str, _SharedLease] = {}
        self.handlers: dict[type, Callable[..., object]] = {
            protocol.Heartbeat: self._heartbeat,
            protocol.Leave: self._leave,
            protocol.ListNodes: self._list_nodes,
            protocol.Schedule: lambda request: self._placer.pick(request.template, request.avoid),
            protocol.Bind: self._bind,
            protocol.LookUp: self._look_up,
            protocol.FindKeeper: self._find_keeper,
            protocol.PutAccount: self._put_account,
            protocol.ListAccounts: self._list_accounts,
        }

    # Nodes

    async def discover(self) -> None:
        self._listed = await self._discovery.places()

    async def follow(self) -> None:
        etcd = self._etcd
        try:
            changed = await etcd.list("nodes", min_mod_revision=self._followed_revision + 1)
            present = {etcd.name_of(each).removeprefix("nodes/") for each in await etcd.list("nodes", keys_only=True)}
            accounts = await etcd.get("accounts-revision")
        except Unavailable:
            self._in_touch_since = math.inf
            self._leases.clear()  # It may come back from a backup that has none of them.
            raise
        # With no node at all, it is more likely the schedulers that have been out of reach.
        self._in_touch_since = min(self._in_touch_since, trio.current_time()) if present else math.inf
        self._followed_revision = max((each.mod_revision for each in changed), default=self._followed_revision)
        self._accounts_revision = accounts.mod_revision if accounts else 0
        members = self._members | {(member := _decode(each, Member)).place.id: member for each in changed}
        if present - members.keys():  # New since the first listing, or etcd has been restored from a backup.
            self._followed_revision = 0
        for node in self._members.keys() - present:
            log.warning("a node is gone", node=node)
        self._members = {node: members[node] for node in sorted(present & members.keys())}
        self._placer.update(self._members.values())

    async def _heartbeat(self, request: protocol.Heartbeat) -> protocol.Lease:
        """Discovery decides only who gets new work. A node that it drops keeps its lease, and so its sandboxes."""
        etcd, member, node = self._etcd, request.member, request.member.place.id
        seen = await etcd.get(key := f"nodes/{node}")
        old = _decode(seen, Member) if seen else None
        if old and old.home != member.home:
            raise Conflict(f"another node has the id {node!r}; give each its own node_identity.node_id")
        listed = self._listed.get(node) or Place(node, old.place.endpoint if old else "", "closed")
        status = listed.status if member.place.status == "ready" else member.place.status
        content = msgspec.json.encode(replace(member, place=replace(listed, status=status)))
        if seen and (seconds := await etcd.renew(seen.lease)):
            lease = seen.lease
        else:
            lease = await etcd.grant(seconds := self._config.lease_secs)
            log.info("a node has joined", node=node, listed=node in self._listed)
        if not (await etcd.commit_if(key, seen, etcd.put(key, content, lease))).succeeded:
            raise Unavailable("the node's record changed during its heartbeat")
        return protocol.Lease(lease, seconds, self._accounts_revision)

    async def _leave(self, request: protocol.Leave) -> None:
        seen = await self._etcd.get(key := f"nodes/{request.node}")
        if seen and seen.lease == request.lease:
            await self._etcd.commit_if(key, seen, self._etcd.delete(key))

    def _list_nodes(self, _: protocol.ListNodes) -> list[Place]:
        places = (each.place for each in self._members.values())
        return [each for each in places if each.endpoint and each.status != "starting"]

    async def _member(self, node: str, home: str | None = None) -> Member | None:
        """The copy may be behind, so it is believed only if it says that all is well."""
        member = self._members.get(node)
        if not (member and member.place.status == "ready" and home in (None, member.home)):
            entry = await self._etcd.get(f"nodes/{node}")
            member = _decode(entry, Member) if entry else None
        return member

    # Sandboxes

    async def _bind(self, request: protocol.Bind) -> Bound:
        etcd, wanted, limits = self._etcd, request.binding, request.limits
        counts = [etcd.count(f"{folder}/{wanted.team}") for folder in ("running", "live") if limits]
        writes = await self._writes(request.sandbox_id, wanted, request.memory_mib)
        key = f"bindings/{request.sandbox_id}"
        seen = None if request.is_new else await etcd.get(key)  # Even a transaction that fails waits for etcd's disks.
        for _ in range(SWAPS_MAX):
            if seen:
                old = _decode(seen, Binding)
                if old.state == "lost" or old.epoch > wanted.epoch or (request.is_new and old.node != wanted.node):
                    return Bound(old)
            outcome = await etcd.commit_if(key, seen, *writes, *counts)
            if outcome.succeeded:
                return Bound(wanted, await self._passed(wanted.team, limits, outcome) if limits else "")
            seen = next(iter(outcome.ranges[0].kvs), None)
        raise Unavailable("others keep changing the sandbox's binding")

    async def _writes(self, sandbox_id: str, binding: Binding, memory_mib: int = 0) -> list[Operation]:
        """The binding, and the two indexes that a team's quota is counted in."""
        etcd, state = self._etcd, binding.state
        running, live = (f"{folder}/{binding.team}/{sandbox_id}" for folder in ("running", "live"))
        is_over = state in KEPT_SECONDS
        return [
            etcd.put(
                f"bindings/{sandbox_id}", msgspec.json.encode(binding), await self._lease(state) if is_over else 0
            ),
            etcd.put(running, f"{memory_mib} {binding.home} {binding.node}".encode())
            if state == "running"
            else etcd.delete(running),
            etcd.delete(live) if is_over else etcd.put(live, b""),
        ]

    async def _lease(self, state: str) -> int:
        lease = self._leases.get(state)
        if not lease or lease.open_until < trio.current_time() or lease.keys >= SHARED_LEASE_KEYS_MAX:
            granted = await self._etcd.grant(KEPT_SECONDS[state] + SHARED_LEASE_SECONDS)
            lease = _SharedLease(granted, trio.current_time() + SHARED_LEASE_SECONDS, 0)
        self._leases[state] = lease._replace(keys=lease.keys + 1)
        return lease.id

    async def _passed(self, team: str, limits: protocol.Limits, outcome: Outcome) -> str:
        """Counted as of the write itself, so that of many at once exactly the first ones get in."""
        running, live = (each.count for each in outcome.ranges)
        memory_mib = 0
        seems_over = _is_over(running, limits.running_sandboxes) or _is_over(live, limits.sandboxes)
        if seems_over or limits.running_memory_mib is not None:  # What ran on a node that is gone does not count.
            entries = await self._etcd.list(f"running/{team}", revision=outcome.revision)
            rows = [each.value.decode().split(" ", 2) for each in entries]
            alive = {member.home for node in {row[2] for row in rows} if (member := await self._member(node))}
            sizes = [int(size) for size, home, _ in rows if home in alive]
            running, live, memory_mib = len(sizes), live - (len(rows) - len(sizes)), sum(sizes)
        used = {"running_sandboxes": running, "running_memory_mib": memory_mib, "sandboxes": live}
        return next((name for name, amount in used.items() if _is_over(amount, getattr(limits, name))), "")

    async def _look_up(self, request: protocol.LookUp) -> Found:
        etcd, key = self._etcd, f"bindings/{request.sandbox_id}"
        for _ in range(SWAPS_MAX):
            if not (seen := await etcd.get(key)):
                return Found(None)
            binding = _decode(seen, Binding)
            member = await self._member(binding.node, binding.home)
            place = member.place if member and member.home == binding.home else None
            if place or binding.state != "running":
                return Found(binding, place)
            if trio.current_time() < self._in_touch_since + self._config.lease_secs:
                raise Unavailable(f"node {binding.node!r} is silent, but may only have been waiting for a scheduler")
            lost = replace(binding, state="lost")
            writes = await self._writes(request.sandbox_id, lost)
            # A node that returns takes its lease first and then reads its bindings, so it misses no such verdict.
            if (await etcd.commit_if(key, seen, *writes, absent="" if member else f"nodes/{binding.node}")).succeeded:
                log.warning("a sandbox is lost", sandbox=request.sandbox_id, node=binding.node)
                return Found(lost)
        raise Unavailable("others keep changing the sandbox's binding")

    # Teams

    async def _find_keeper(self, request: protocol.FindKeeper) -> Place | None:
        etcd, key = self._etcd, f"keepers/{request.duty}/{request.team}"
        for _ in range(SWAPS_MAX):
            seen = await etcd.get(key)
            keeper = await self._member(seen.value.decode()) if seen else None
            if keeper and keeper.place.status != "draining":
                return keeper.place
            appointment = etcd.put(key, request.candidate.encode())
            if not request.candidate or (await etcd.commit_if(key, seen, appointment)).succeeded:
                return None
        raise Unavailable("others keep changing the team's node")

    async def _put_account(self, request: protocol.PutAccount) -> bool:
        etcd, account = self._etcd, request.account
        seen = await etcd.get(key := f"accounts/{account.name}")
        if seen and seen.mod_revision > account.revision:
            return False
        writes = etcd.put(key, account.sealed), etcd.put("accounts-revision", b"")
        return (await etcd.commit_if(key, seen, *writes)).succeeded

    async def _list_accounts(self, request: protocol.ListAccounts) -> list[Account]:
        order = {"sort_target": "MOD", "sort_order": "ASCEND", "limit": protocol.ACCOUNTS_PER_REPLY}
        entries = await self._etcd.list("accounts", min_mod_revision=request.after_revision, **order)
        if entries:
            entries = [each for each in entries if each.mod_revision > request.after_revision]
        else:  # Not even the last that the asker has seen, so etcd has gone back.
            entries = await self._etcd.list("accounts", **order)
        names = (self._etcd.name_of(each).removeprefix("accounts/") for each in entries)
        return [Account(name, each.value, each.mod_revision) for name, each in zip(names, entries, strict=True)]


def _is_over(amount: int, limit: int | None) -> bool:
    return limit is not None and amount > limit


def _decode(entry: Entry, kind: type[T]) -> T:
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(entry.value, type=kind)
    raise Damaged(f"{entry.key.decode()} in etcd is damaged or from a newer release")
