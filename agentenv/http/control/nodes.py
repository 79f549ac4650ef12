"""Routes that describe this node: what it is, what it holds, and what it has left."""

import os
import platform
import re
import socket
import uuid
from functools import cache
from importlib.metadata import version
from pathlib import Path

import msgspec
import psutil

from agentenv.errors import NotFound
from agentenv.http.control.routing import Call, Routes, Shape
from agentenv.model import Accelerator
from agentenv.tasks import in_thread

route = Routes()


class MachineInfo(Shape, frozen=True):
    cpu_family: str
    cpu_model: str
    cpu_model_name: str
    cpu_architecture: str


class Disk(Shape, frozen=True):
    mount_point: str
    device: str
    filesystem_type: str
    used_bytes: int
    total_bytes: int


class NodeMetrics(Shape, frozen=True, kw_only=True):
    allocated_cpu: int = msgspec.field(name="allocatedCPU")
    allocated_memory_bytes: int
    paused_allocated_cpu: int = msgspec.field(name="pausedAllocatedCPU")
    paused_allocated_memory_bytes: int
    cpu_percent: int
    cpu_count: int
    memory_used_bytes: int
    memory_total_bytes: int
    disks: list[Disk]


class NodeInfo(Shape, frozen=True):
    id: str
    cluster_id: str
    service_instance_id: str
    version: str
    commit: str
    status: str
    accelerator: Accelerator
    sandbox_count: int
    sandbox_starting_count: int
    sandbox_paused_count: int
    create_successes: int
    create_fails: int
    cached_builds: list[str]
    machine_info: MachineInfo
    metrics: NodeMetrics


class NodeQuery(Shape, frozen=True):
    cluster_id: str = ""


@route("GET", "/nodes", 200, access="admin")
async def list_nodes(call: Call, query: NodeQuery) -> list[NodeInfo]:
    """This node, unless `clusterID` is another cluster's."""
    return [await _describe(call)] if query.cluster_id in ("", call.node.config.node_identity.cluster_id) else []


@route("GET", "/nodes/<node_id>", 200, access="admin")
async def get_node(call: Call, node_id: str, query: NodeQuery) -> NodeInfo:
    """One node, by its `id`."""
    for node in await list_nodes(call, query):
        if node.id == node_id:
            return node
    raise NotFound(f"node {node_id[:200]!r} was not found")


async def _describe(call: Call) -> NodeInfo:
    node, config = call.node, call.node.config
    disks = await in_thread(_disks, config.home, node.repository.kits)
    sandboxes, memory = node.records.sandboxes.all(), psutil.virtual_memory()
    running = [each.snapshot.machine for each in sandboxes if each.state == "running"]
    paused = [each.snapshot.machine for each in sandboxes if each.state == "paused"]
    return NodeInfo(
        id=config.node_identity.node_id or socket.gethostname(),
        cluster_id=config.node_identity.cluster_id,
        service_instance_id=_instance_id(),
        version=_version(),
        commit="",
        status="draining" if node.admission.is_draining else "ready",
        accelerator=node.accelerator,
        sandbox_count=len(running),
        sandbox_starting_count=node.quotas.starting_count,
        sandbox_paused_count=len(paused),
        create_successes=node.starts[True],
        create_fails=node.starts[False],
        cached_builds=[],
        machine_info=_machine_info(),
        metrics=NodeMetrics(
            allocated_cpu=sum(each.cpus for each in running),
            allocated_memory_bytes=sum(each.memory_mib for each in running) << 20,
            paused_allocated_cpu=sum(each.cpus for each in paused),
            paused_allocated_memory_bytes=sum(each.memory_mib for each in paused) << 20,
            cpu_percent=round(call.services.monitoring.host_cpu_percent),
            cpu_count=len(os.sched_getaffinity(0)),
            memory_used_bytes=memory.total - memory.available,
            memory_total_bytes=memory.total,
            disks=disks,
        ),
    )


def _disks(*directories: Path) -> list[Disk]:
    """The file systems that hold these directories."""
    mounts = {Path(each.mountpoint): each for each in psutil.disk_partitions(all=True)}
    disks = {}
    for directory in directories:
        if mount := next((mounts[each] for each in (directory, *directory.parents) if each in mounts), None):
            usage = psutil.disk_usage(str(directory))
            disks[mount] = Disk(mount.mountpoint, mount.device, mount.fstype, usage.used, usage.total)
    return list(disks.values())


@cache
def _machine_info() -> MachineInfo:
    cpu = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    return MachineInfo(cpu.get("cpu family", ""), cpu.get("model", ""), cpu.get("model name", ""), platform.machine())


@cache
def _instance_id() -> str:
    """New each time that the server starts."""
    return str(uuid.uuid4())


@cache
def _version() -> str:
    return version("agentenv")
