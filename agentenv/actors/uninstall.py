"""Takes off the host what a server has left there: one that was killed, or was stopped while sandboxes ran."""

from functools import partial

import trio

from agentenv import files
from agentenv.actors.vm import host_name
from agentenv.config import Config
from agentenv.net.access import Walls
from agentenv.net.host import Host
from agentenv.storage.client import open_storage
from agentenv.tasks import gather, ungrouped
from agentenv.vmm import process
from agentenv.vmm.cgroups import Cgroups


def uninstall(config: Config) -> None:
    """End this home's VMs and storage daemon, and remove its cgroups, links and rules. Can be repeated. Blocks.

    Running sandboxes are lost. Paused ones, and all else in the home, stay. Raises Conflict while a server runs.
    """
    with files.sole_use(config.home):
        with ungrouped():
            trio.run(_end_processes, config)
        cgroups = Cgroups(host_name(config.home))
        for vm in cgroups.vms():
            cgroups.release(vm)
        cgroups.remove()
        Host(config.home, config.network.internal.veth_cidr, Walls(config.network)).remove()


async def _end_processes(config: Config) -> None:
    prefix = f"{host_name(config.home)}-"
    async with open_storage(config.home) as storage:  # A VMM that waits for a ublk device dies once that is served.
        await gather(*(partial(process.end, pid, prefix + vm) for vm, pid in process.named(prefix).items()))
        await storage.stop()
