"""Parts of the fleet die, stall or are cut off, while clients work. Nothing that was acknowledged is lost."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest
import trio
from e2b import Sandbox

from agentenv.actors.sandbox.actor import MISSES_MAX
from agentenv.cluster.protocol import Bind, Binding, Heartbeat, Leave, LookUp, Member, Place
from agentenv.cluster.rpc import open_schedulers
from agentenv.cluster.trust import Trust
from agentenv.errors import Conflict, Unavailable
from agentenv.model import new_id
from tests.cluster.fleet import LEASE_SECONDS, on, through
from tests.running_server import eventually


@contextmanager
def under_load(fleet, api, spared):
    """A client makes secrets through both gateways, and another writes to a sandbox on a node that is spared."""
    sandbox, stop = fleet.create_on(spared), threading.Event()
    envd = {
        "E2b-Sandbox-Id": sandbox.sandbox_id,
        "E2b-Sandbox-Port": "49983",
        "X-Access-Token": sandbox._envd_access_token,
    }

    def make_secret(url, name):
        return api.post(f"{url}/secrets", json={"name": name, "value": "x"}, timeout=5)

    def write_file(url, name):
        headers = envd | {"Content-Type": "application/octet-stream"}
        return api.post(f"{url}/files", params={"path": f"/tmp/load/{name}"}, content=b"x", headers=headers, timeout=5)

    def work(step):
        acknowledged, turn = set(), 0
        while not (stop.wait(0.2) and acknowledged) and turn < 2000:
            turn += 1
            with suppress(httpx.TransportError):
                if step(fleet.gateways[turn % 2].url, f"n{turn}").is_success:
                    acknowledged.add(f"n{turn}")
        return acknowledged

    with ThreadPoolExecutor(2) as pool:
        secrets, files = pool.submit(work, make_secret), pool.submit(work, write_file)
        try:
            yield
        finally:
            stop.set()
    fleet.wait_until_whole()
    assert files.result() <= {each.name for each in sandbox.files.list("/tmp/load")}
    assert all(api.get(f"/secrets/{name}").is_success for name in secrets.result())


def ending_of(api, sandbox):
    """Asks as soon as it can, so that the verdict comes as early as it ever could."""
    with suppress(httpx.TransportError):
        reply = api.get(f"/sandboxes/{sandbox.sandbox_id}", timeout=2)
        return reply.status_code == 404 and reply.json()["ending"]
    return False


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def test_a_gateway_and_a_scheduler_die_and_the_others_carry_on(fleet, api):
    with under_load(fleet, api, fleet.nodes[0]):
        before = Sandbox.create()
        before.files.write("/tmp/kept", "yes")
        for scheduler in fleet.schedulers:  # Each in turn, so that everyone has to change over.
            scheduler.kill()
            try:
                before.pause()
                assert through(fleet.gateways[1], before).files.read("/tmp/kept") == "yes"
                after = Sandbox.create()
            finally:
                scheduler.start()
        fleet.gateways[0].kill()
        try:
            assert through(fleet.gateways[1], after).commands.run("echo on").stdout == "on\n"
        finally:
            fleet.gateways[0].start()
        assert after.commands.run("echo again").stdout == "again\n"


@contextmanager
def powerless(node):
    node.lose_power()
    try:
        yield
    finally:
        node.start()


@contextmanager
def stalled(node):
    node.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        node.process.send_signal(signal.SIGCONT)


@contextmanager
def crashed(node):
    node.kill()
    try:
        yield
    finally:
        node.start()


def partitioned(node):
    return node.host.partitioned()


@pytest.mark.parametrize("fault", [powerless, partitioned, stalled, crashed])
def test_a_lost_nodes_paused_sandboxes_resume_elsewhere_and_its_running_ones_stop_before_they_are_called_lost(
    fleet, api, fault
):
    node, spared, _ = fleet.nodes
    running, unasked, paused = (fleet.create_on(node) for _ in range(3))
    paused.files.write("/tmp/kept", "before")
    sleeper = paused.commands.run("sleep 600", background=True)
    paused.pause()
    vmm, unasked_vmm = node.vmm_of(running), node.vmm_of(unasked)
    with under_load(fleet, api, spared), fault(node):
        ending = eventually(lambda: ending_of(api, running), 90)
        assert fault is powerless or (is_stopped(vmm) and is_stopped(unasked_vmm))
        assert (ending["reason"], ending["fault"], node.name in ending["message"]) == ("node_lost", "host", True)
        assert "ending" not in fleet.http.get(f"/sandboxes/{running.sandbox_id}").json()  # Another team's key.
        eventually(lambda: node.name not in (fleet.statuses() or node.name))
        assert paused.connect().files.read("/tmp/kept") == "before"
        assert sleeper.pid in [each.pid for each in paused.commands.list()]
        paused.files.write("/tmp/kept", "after")

    eventually(lambda: vmm not in node.processes())
    assert ending_of(api, running)["reason"] == "node_lost"
    # The old owner, asked directly, does not start its copy of the pause.
    as_team = {"X-API-Key": api.headers["X-API-Key"]}
    eventually(lambda: node.http.get("/secrets", headers=as_team).is_success)  # Once it has a lease again.
    assert node.http.post(f"/sandboxes/{paused.sandbox_id}/connect", headers=as_team).status_code == 404
    assert fleet.node_of(paused) is not node
    assert paused.files.read("/tmp/kept") == "after"
    if fault is not powerless:  # Nobody was told that this one was lost, so it is not.
        assert unasked.commands.run("echo on").stdout == "on\n"


def test_without_any_scheduler_guests_stop_and_none_is_lost(fleet, api):
    node = fleet.nodes[1]
    sandbox = fleet.create_on(node)
    for scheduler in fleet.schedulers:
        scheduler.kill()
    try:
        eventually(lambda: is_stopped(node.vmm_of(sandbox)), 60)
        assert api.get(f"/sandboxes/{sandbox.sandbox_id}").status_code == 503
        # It would not hear of a revocation.
        assert (api.get(f"{node.url}/secrets").status_code, node.http.get("/secrets").status_code) == (503, 200)
    finally:
        for scheduler in fleet.schedulers:
            scheduler.start()
    fleet.wait_until_whole()
    assert sandbox.commands.run("echo on").stdout == "on\n"


def test_a_guest_that_is_stopped_at_its_deadline_is_paused_once_it_runs_again(fleet, api):
    node = fleet.nodes[1]
    sandbox = fleet.create_on(node, autoPause=True)
    sandbox.files.write("/tmp/kept", "yes")
    with fleet.reconfigured(node, "[orchestrator]\nguest_answer_secs = 2\n"):
        misses = node.log.count("cannot act on a sandbox in time")
        sandbox.set_timeout(LEASE_SECONDS + 2)
        with partitioned(node):
            eventually(lambda: node.log.count("cannot act on a sandbox in time") > misses + MISSES_MAX, 120)
        fleet.wait_until_whole()
    eventually(lambda: api.get(f"/sandboxes/{sandbox.sandbox_id}").json().get("state") == "paused", 90)
    assert sandbox.connect().files.read("/tmp/kept") == "yes"


def test_a_node_binds_its_sandboxes_again_if_etcd_has_lost_them(fleet, api):
    node = fleet.nodes[0]
    key = f"/agentenv/bindings/{fleet.create_on(node).sandbox_id}"
    fleet.etcdctl("del", key)
    fleet.etcdctl("del", f"/agentenv/nodes/{node.name}")
    eventually(lambda: '"running"' in fleet.etcdctl("get", key))
    fleet.wait_until_whole()


def test_a_frozen_pause_that_is_taken_back_and_not_resumed_is_still_bound(fleet, api):
    node = fleet.nodes[0]
    (sandbox := fleet.create_on(node)).pause()
    fleet.etcdctl("del", key := f"/agentenv/bindings/{sandbox.sandbox_id}")
    path = f"/sandboxes/{sandbox.sandbox_id}/paused-retention"
    api.put(path, json={"pausedRetentionSeconds": None}, headers=on(node)).raise_for_status()
    eventually(lambda: '"paused"' in fleet.etcdctl("get", key))


async def test_a_late_binding_a_second_host_with_one_id_and_an_emptied_disk_cannot_confuse_a_scheduler(fleet):
    def heartbeat(home):
        return Heartbeat(Member(place=Place("unlisted", "", "ready"), home=home, available_mib=0))

    async def bind(state, epoch):
        wanted = Binding(node="unlisted", home="first", team="nobody", state=state, epoch=epoch)
        return (await schedulers.ask(Bind(sandbox_id, wanted))).binding.state

    sandbox_id, trust = new_id(), Trust(fleet.variables["AENV_CLUSTER_SECRET"])
    async with open_schedulers([fleet.schedulers[0].address], trust) as schedulers:
        lease = await schedulers.ask(heartbeat("first"))
        assert (await bind("running", 2), await bind("paused", 1)) == ("running", "running")
        with pytest.raises(Conflict, match="another node has the id 'unlisted'"):
            await schedulers.ask(heartbeat("second"))
        await schedulers.ask(Leave("unlisted", lease.id))
        with trio.fail_after(60):
            while True:  # A scheduler that has just started gives no verdict.
                lease = await schedulers.ask(heartbeat("second"))
                with suppress(Unavailable):
                    assert (await schedulers.ask(LookUp(sandbox_id))).binding.state == "lost"
                    break
                await trio.sleep(0.5)
        assert await bind("running", 3) == "lost"
        await schedulers.ask(Leave("unlisted", lease.id))
