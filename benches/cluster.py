"""What a gateway adds to a request, and what a scheduler spends in a large fleet, whose nodes are simulated."""

import os
import statistics
import tempfile
import time
from contextlib import aclosing, closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import httpx
import msgspec
import psutil
import trio
from e2b import Sandbox

from agentenv.cluster import protocol
from agentenv.cluster.etcd import Etcd
from agentenv.cluster.rpc import open_schedulers
from agentenv.cluster.trust import Trust
from agentenv.cluster_settings import EtcdConfig
from agentenv.model import new_id
from agentenv.tasks import gather
from benches.targets import at_least, under
from tests.cluster import programs
from tests.cluster.fleet import Part, running_fleet
from tests.cluster.programs import free_port, running_etcd
from tests.envd_client import Envd
from tests.shared_repository import seeded_directory

NODES = 1000
BINDINGS_PER_ROUND = 5000  # 100,000 in the usual 20 rounds.
BINDINGS_PER_COMMIT = 40  # Of three keys each; etcd takes 128 operations.
CALLS_PER_ROUND = 100
STREAMED_MIB_PER_ROUND = 25
AT_ONCE = 8
# By the start of a figure's name.
BOUNDS = {
    "gateway: median ms added": (under, 2),
    "gateway: MB": (at_least, 300),
    "scheduler: CPU ms for a placement": (under, 1),
}

download = programs.download


def measure(rounds):
    figures, targets = _gateway(rounds) | _scheduler(rounds), []
    for start, (holds, bound) in BOUNDS.items():
        targets += [holds(name, figures.pop(name), bound, "fixed") for name in list(figures) if name.startswith(start)]
    return {"figures": figures, "targets": targets}


def _cpu_seconds(part):
    return sum(psutil.Process(part.process.pid).cpu_times()[:2])


def _gateway(rounds):
    with seeded_directory() as store, running_fleet(1, 1, 1, lease_seconds=30, store=store) as fleet:
        (node,), (gateway,), sandbox = fleet.nodes, fleet.gateways, Sandbox.create(timeout=3600)
        envd, calls = Envd(fleet, sandbox).headers, rounds * CALLS_PER_ROUND
        with (
            closing(HTTPConnection(node.host.address, node.port)) as direct,
            closing(HTTPConnection(gateway.address)) as through,
        ):

            def call(connection, method, path, headers, body=None):
                began = time.perf_counter()
                connection.request(method, path, body, headers)
                response = connection.getresponse()
                assert response.status < 300, response.read()
                while response.read(1 << 20):
                    pass
                return (time.perf_counter() - began) * 1000

            figures, before = {}, _cpu_seconds(gateway)
            cases = {
                "an API call": (f"/sandboxes/{sandbox.sandbox_id}", {"X-API-Key": fleet.api_key}),
                "sandbox traffic": ("/health", envd),
            }
            for name, (path, headers) in cases.items():
                pairs = [[call(each, "GET", path, headers) for each in (direct, through)] for _ in range(calls)]
                without, with_gateway = map(statistics.median, zip(*pairs, strict=True))
                figures[f"gateway: median ms added to {name}"] = with_gateway - without
            figures["gateway: CPU ms for a request"] = (_cpu_seconds(gateway) - before) * 1000 / (len(cases) * calls)

            block, count = os.urandom(1 << 20), rounds * STREAMED_MIB_PER_ROUND
            upload = envd | {"Content-Type": "application/octet-stream", "Content-Length": str(count << 20)}
            for name, method, headers, body in ("up", "POST", upload, [block] * count), ("down", "GET", envd, None):
                before = _cpu_seconds(gateway)
                call(through, method, "/files?path=/home/user/bulk", headers, body)
                figures[f"gateway: MB {name} for a CPU second"] = (count << 20) / 1e6 / (_cpu_seconds(gateway) - before)
        return figures


def _scheduler(rounds):
    secret, address = os.urandom(32).hex(), f"127.0.0.1:{free_port()}"
    nodes = ", ".join(f'{{id = "node-{index}", endpoint = "node-{index}.invalid:8000"}}' for index in range(NODES))
    figures = {}
    with running_etcd() as etcd, tempfile.TemporaryDirectory() as directory:
        ids = trio.run(_fill, etcd, rounds * BINDINGS_PER_ROUND)
        size_bytes = int(httpx.post(f"{etcd}/v3/maintenance/status", json={}, trust_env=False).json()["dbSize"])
        figures |= {
            "scheduler: nodes": NODES,
            "scheduler: bindings": len(ids),
            "etcd: bytes for a binding": size_bytes / len(ids),
        }
        for strategy in "round_robin", "weighted":
            config = f'[scheduler]\ngrpc_listen_addr = "{address}"\nstrategy = "{strategy}"\nlease_secs = 3600\n'
            config += f'etcd.endpoints = ["{etcd}"]\nnodes = [{nodes}]\n'
            scheduler = Part("scheduler", Path(directory), address, config, {"AENV_CLUSTER_SECRET": secret})
            scheduler.start()
            try:
                figures |= trio.run(_drive, scheduler, Trust(secret), strategy, ids, rounds * CALLS_PER_ROUND)
            finally:
                scheduler.kill()
    return figures


def _binding(index):
    return protocol.Binding(
        node=f"node-{index % NODES}", home=f"{index % NODES:020}", team="default", state="running", epoch=time.time_ns()
    )


async def _fill(url, count):
    ids = [new_id() for _ in range(count)]
    async with aclosing(Etcd(EtcdConfig((url,)))) as etcd:
        for first in range(0, count, BINDINGS_PER_COMMIT):
            writes = []
            for index, each in enumerate(ids[first : first + BINDINGS_PER_COMMIT], first):
                writes.append(etcd.put(f"bindings/{each}", msgspec.json.encode(binding := _binding(index))))
                writes.append(etcd.put(f"running/default/{each}", f"512 {binding.home} {binding.node}".encode()))
                writes.append(etcd.put(f"live/default/{each}", b""))
            await etcd.commit(*writes)
    return ids


async def _drive(scheduler, trust, strategy, ids, calls):
    """Each figure includes what the scheduler spends meanwhile on following etcd."""

    async def cpu_ms_each(requests, check=bool):
        async def work():
            for each in waiting:
                assert check(await schedulers.ask(each, 60))

        waiting, before = iter(requests), _cpu_seconds(scheduler)
        await gather(*[work] * AT_ONCE)
        return (_cpu_seconds(scheduler) - before) * 1000 / len(requests)

    def heartbeat(index):
        templates = ("base", *(f"template-{(index + each) % 500}" for each in range(20)))
        member = partial(protocol.Member, home=f"{index:020}", available_mib=100_000 + index, templates=templates)
        return protocol.Heartbeat(member(place=protocol.Place(f"node-{index}", "", "ready")))

    async with open_schedulers([scheduler.address], trust) as schedulers:
        heartbeat_ms = await cpu_ms_each([heartbeat(index) for index in range(NODES)])
        while len(await schedulers.ask(protocol.ListNodes())) < NODES:  # noqa: ASYNC110
            await trio.sleep(0.1)
        placements = [protocol.Schedule(f"template-{index % 500}") for index in range(calls)]
        figures = {f"scheduler: CPU ms for a placement, {strategy}": await cpu_ms_each(placements)}
        if strategy == "weighted":
            binds = [protocol.Bind(new_id(), _binding(index), 512, is_new=True) for index in range(calls)]
            figures["scheduler: CPU ms for a heartbeat"] = heartbeat_ms
            figures["scheduler: CPU ms for a binding"] = await cpu_ms_each(binds)
            look_ups = [protocol.LookUp(each) for each in ids[:calls]]
            figures["scheduler: CPU ms for a look-up"] = await cpu_ms_each(look_ups, lambda found: found.place)
        return figures
