"""The templates that come with the server. To make one: boot its disk, use it a little, and take a snapshot."""

import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import structlog

from agentenv.actors.node import Node, TakeSnapshot
from agentenv.errors import NotFound
from agentenv.files import link_or_copy
from agentenv.guest import wire
from agentenv.model import Context, Machine, Snapshot
from agentenv.tasks import in_thread
from agentenv.vmm import base_image, interpreter_image
from agentenv.vmm.channel import Channel
from agentenv.vmm.commands import run_script
from agentenv.vmm.stock_disk import disk_layer

BASE = "base"
CODE_INTERPRETER = "code-interpreter-v1"
BUILD_SECONDS_MAX = 600

# What this reads is in the snapshot's page cache, and so in memory once for all sandboxes.
_FIRST_USE = "python3 -c 'import json, socket, subprocess, unittest'; git --version; ls -l / | cat; sleep 0; id; sync"

log = structlog.get_logger()


class _Recipe(NamedTuple):
    name: str
    tree: Callable[[Path], Path]
    prepare: Callable[[Channel], Awaitable[object]]
    context: Context
    memory_mib_min: int = 0


async def ensure_base(node: Node) -> Snapshot:
    first_use = partial(run_script, script=_FIRST_USE)
    return await _ensure(node, _Recipe(BASE, base_image.base_tree, first_use, Context(base_image.USER)))


async def ensure_extras(node: Node) -> None:
    """The other stock templates that the config asks for. The server is already answering."""
    if node.config.templates.code_interpreter:
        image = interpreter_image
        context = Context(base_image.USER, labels={image.LABEL: image.recipe()})
        await _ensure(node, _Recipe(CODE_INTERPRETER, image.tree, image.install, context, image.MEMORY_MIB_MIN))


async def _ensure(node: Node, recipe: _Recipe) -> Snapshot:
    """Build it if the repository has none for this platform, machine and context."""
    config = node.config.machine
    machine = Machine(config.vcpu_count, max(config.mem_size_mib, recipe.memory_mib_min), config.disk_size_mib)
    with suppress(NotFound):
        _, found = node.catalog.resolve(None, recipe.name)
        if node.platform.is_own(found) and (found.machine, found.context) == (
            machine,
            recipe.context,
        ):
            return found

    tree = await in_thread(recipe.tree, node.config.path(node.config.deps_path))
    log.info(f"building the {recipe.name} template")
    with node.layers.lease() as lease:
        disk = Snapshot(
            id=str(uuid.uuid4()),
            created_at=time.time(),
            kit=node.kit,
            accelerator=node.accelerator,
            machine=machine,
            context=recipe.context,
            disk=(lease.new_layer(),),
        )
        await in_thread(_import_tree, tree, machine, node.layers.path(disk.disk[0]))
        async with node.scratch_sandbox(disk, recipe.name, BUILD_SECONDS_MAX) as builder:
            channel = await node.open_guest(builder)
            await recipe.prepare(channel)
            await channel.call(wire.WarmUp(), wire.Done)
            await node.address.ask(TakeSnapshot(builder, None, recipe.name))
    return node.catalog.resolve(None, recipe.name)[1]


def _import_tree(tree: Path, machine: Machine, target: Path) -> None:
    link_or_copy(disk_layer(tree, machine.disk_mib), target)
