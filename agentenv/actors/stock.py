"""The `base` template, which every server has: boot its disk, use it a little, and take a snapshot."""

import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

import structlog
import trio

from agentenv.actors import sandbox
from agentenv.actors.node import Create, Node, TakeSnapshot
from agentenv.errors import NotFound
from agentenv.guest import wire
from agentenv.model import Context, Lifecycle, Machine, Settings, Snapshot
from agentenv.net.policy import Policy
from agentenv.storage import layers
from agentenv.tasks import in_thread
from agentenv.vmm import base_image
from agentenv.vmm.commands import run_script

BASE = "base"
BUILD_SECONDS_MAX = 600

# What this reads is in the snapshot's page cache, and so in memory once for all sandboxes.
_FIRST_USE = "python3 -c 'import json, socket, subprocess, unittest'; git --version; ls -l / | cat; sleep 0; id; sync"

log = structlog.get_logger()


async def ensure_base(node: Node) -> Snapshot:
    """Build it if the repository has none for this kit, accelerator and machine."""
    config = node.config.machine
    machine = Machine(config.vcpu_count, config.mem_size_mib, config.disk_size_mib)
    with suppress(NotFound):
        _, snapshot = node.catalog.resolve(None, BASE)
        if (snapshot.kit, snapshot.accelerator, snapshot.machine) == (node.kit, node.accelerator, machine):
            return snapshot

    tree = await in_thread(base_image.base_tree, node.config.path(node.config.deps_path))
    log.info("building the base template")
    with node.layers.lease() as lease:
        disk = Snapshot(
            id=str(uuid.uuid4()),
            created_at=time.time(),
            kit=node.kit,
            accelerator=node.accelerator,
            machine=machine,
            context=Context(base_image.USER),
            disk=(lease.new_layer(),),
        )
        await in_thread(_import_tree, tree, machine, node.layers.path(disk.disk[0]))
        # It belongs to no team, and if the server dies meanwhile its deadline removes it.
        settings = Settings(team="", template_id=BASE, lifecycle=Lifecycle("kill"), egress=Policy(allow_internet=False))
        builder = await node.address.ask(Create(disk, settings, {}, BUILD_SECONDS_MAX))
    try:
        channel = await node.open_guest(builder.id)
        await run_script(channel, _FIRST_USE)
        await channel.call(wire.WarmUp(), wire.Done)
        await node.address.ask(TakeSnapshot(builder.id, None, BASE))
    finally:
        with trio.CancelScope(shield=True), suppress(NotFound):
            await node.sandbox(builder.id).ask(sandbox.Kill())
    return node.catalog.resolve(None, BASE)[1]


async def ensure_extras(node: Node) -> None:
    """The other stock templates that the config asks for. The server is already answering."""


def _import_tree(tree: Path, machine: Machine, target: Path) -> None:
    with tempfile.NamedTemporaryFile(dir=tree.parent, suffix=".tmp") as image:
        base_image.make_disk(tree, Path(image.name), machine.disk_mib)
        layers.import_raw(Path(image.name), target)
