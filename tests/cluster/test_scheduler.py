"""A scheduler on a real etcd, with requests that come late, a copy that is behind, and an etcd that has gone back."""

from collections import Counter
from contextlib import aclosing
from functools import partial
from unittest import mock

import pytest
import trio
from msgspec.structs import replace

from agentenv.cluster import rpc
from agentenv.cluster.accounts import SharedAccounts
from agentenv.cluster.etcd import REQUESTS_AT_ONCE, Etcd
from agentenv.cluster.protocol import (
    Account,
    Bind,
    Binding,
    Heartbeat,
    Leave,
    Limits,
    ListAccounts,
    ListNodes,
    LookUp,
    Member,
    Place,
    PutAccount,
)
from agentenv.cluster.scheduler import Scheduler
from agentenv.cluster.trust import Trust
from agentenv.cluster_settings import EtcdConfig, SchedulerConfig, StaticNode
from agentenv.errors import Unavailable
from agentenv.model import new_id
from agentenv.tasks import for_each
from tests.cluster.fleet import accepts
from tests.cluster.programs import free_port, running_etcd


@pytest.fixture(scope="module")
def etcd_url():
    with running_etcd() as url:
        yield url


@pytest.fixture
async def scheduler(etcd_url):
    config = SchedulerConfig(lease_secs=600, nodes=(StaticNode("a", "127.0.0.1:1"),))
    async with aclosing(Etcd(EtcdConfig((etcd_url,), f"/{new_id()}/"))) as etcd:
        await (scheduler := Scheduler(config, etcd)).discover()
        yield scheduler


def ask(scheduler, request):
    return scheduler.handlers[type(request)](request)


def heartbeat(home):
    return Heartbeat(Member(place=Place("a", "", "ready"), home=home, available_mib=0))


def running_on(node, home):
    return Binding(node=node, home=home, team="team", state="running", epoch=1)


async def test_a_write_that_arrives_late_does_not_bring_a_revoked_key_back(scheduler):
    assert await ask(scheduler, made := PutAccount(Account("keys/one", b"key")))
    (stored,) = await ask(scheduler, ListAccounts(0))
    assert await ask(scheduler, PutAccount(Account("keys/one", b"", stored.revision)))
    assert not await ask(scheduler, made)
    assert [each.sealed for each in await ask(scheduler, ListAccounts(0))] == [b""]


async def test_a_node_that_is_ahead_of_a_restored_etcd_still_hears_of_changes(scheduler):
    await ask(scheduler, PutAccount(Account("keys/one", b"", 10**9)))
    (revoked,) = await ask(scheduler, ListAccounts(10**9))
    assert await ask(scheduler, ListAccounts(revoked.revision)) == []


async def test_a_node_follows_more_changes_than_fit_in_a_reply_and_asks_once_for_fewer(scheduler, monkeypatch):
    for module in ("protocol", "accounts"):
        monkeypatch.setattr(f"agentenv.cluster.{module}.ACCOUNTS_PER_REPLY", 3)
    schedulers, trust = mock.Mock(ask=mock.Mock(side_effect=partial(ask, scheduler))), Trust("s" * 32)
    writer, reader = (SharedAccounts(mock.Mock(), schedulers, trust, mock.AsyncMock()) for _ in range(2))
    written, read = writer.table("numbers", int), reader.table("numbers", int)
    for number in range(8):
        await written.put(str(number), number)
    assert schedulers.ask.call_count == 2 * 8
    await reader.follow()
    assert sorted(read.all()) == list(range(8))


async def test_requests_to_etcd_take_turns_and_a_cancelled_one_gives_its_turn_back(scheduler, monkeypatch):
    monkeypatch.setattr("agentenv.cluster.etcd.REQUEST_SECONDS", 60)
    etcd, names = scheduler._etcd, [f"names/{number}" for number in range(REQUESTS_AT_ONCE + 4)]
    async with trio.open_nursery() as nursery:
        for name in names:
            nursery.start_soon(etcd.get, name)
        while etcd._idle:
            await trio.lowlevel.checkpoint()
        nursery.cancel_scope.cancel()
    await for_each(names, lambda name: etcd.commit(etcd.put(name, b"")), at_once=len(names))
    assert sorted(map(etcd.name_of, await etcd.list("names"))) == sorted(names)


async def test_a_leave_that_arrives_late_does_not_end_the_next_lease(scheduler):
    first = await ask(scheduler, heartbeat("home"))
    await ask(scheduler, Leave("a", first.id))
    second = await ask(scheduler, heartbeat("home"))
    await ask(scheduler, Leave("a", first.id))
    assert (await ask(scheduler, heartbeat("home"))).id == second.id != first.id


async def test_a_copy_that_is_behind_makes_no_sandbox_lost(scheduler):
    lease = await ask(scheduler, heartbeat("old"))
    await scheduler.follow()
    await ask(scheduler, Leave("a", lease.id))
    await ask(scheduler, heartbeat("new"))
    await ask(scheduler, Bind("one", running_on("a", "new")))
    assert (await ask(scheduler, LookUp("one"))).place.id == "a"


async def test_what_ran_on_a_node_that_is_gone_uses_up_no_quota(scheduler):
    await ask(scheduler, heartbeat("home"))
    await ask(scheduler, Bind("lost", running_on("gone", "other")))
    binds = (Bind(name, running_on("a", "home"), limits=Limits(sandboxes=1)) for name in ("one", "two"))
    assert [(await ask(scheduler, each)).over for each in binds] == ["", "sandboxes"]


async def test_no_lease_is_shared_by_more_endings_than_etcd_can_delete_at_once(scheduler, monkeypatch):
    monkeypatch.setattr("agentenv.cluster.scheduler.SHARED_LEASE_KEYS_MAX", 2)
    for name in "abcde":
        await ask(scheduler, Bind(name, replace(running_on("a", "home"), state="ended")))
    assert list(Counter(each.lease for each in await scheduler._etcd.list("bindings")).values()) == [2, 2, 1]


async def test_an_etcd_without_its_json_gateway_is_told_how_to_get_one():
    with running_etcd("--enable-grpc-gateway=false") as url:
        async with aclosing(Etcd(EtcdConfig((url,)))) as etcd:
            with pytest.raises(Unavailable, match="start it with --enable-grpc-gateway"):
                await etcd.get("some")


async def test_behind_one_address_a_scheduler_that_has_lost_etcd_is_left_for_another(nursery):
    def without_etcd(_):
        raise Unavailable("etcd does not answer")

    async def carry(source, target):
        async for data in source:
            await target.send_all(data)

    async def balance(client):
        port = next(turns)
        while not accepts("127.0.0.1", port):  # noqa: ASYNC110
            await trio.sleep(0.05)
        async with await trio.open_tcp_stream("127.0.0.1", port) as server, trio.open_nursery() as both:
            both.start_soon(carry, client, server)
            both.start_soon(carry, server, client)

    trust, turns = Trust("s" * 32), iter(ports := [free_port(), free_port()])
    for port, handler in zip(ports, (without_etcd, lambda _: []), strict=True):
        nursery.start_soon(rpc.serve, f"127.0.0.1:{port}", trust, {ListNodes: handler})
    (service,) = await nursery.start(partial(trio.serve_tcp, balance, 0, host="127.0.0.1"))
    async with rpc.open_schedulers([f"127.0.0.1:{service.socket.getsockname()[1]}"], trust) as schedulers:
        assert await schedulers.ask(ListNodes(), 60) == []
        nursery.cancel_scope.cancel()
