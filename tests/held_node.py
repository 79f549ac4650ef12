"""A server whose node is held to a fixed amount of memory, by a cgroup."""

import sys
from contextlib import contextmanager

from agentenv.actors.vm import host_name
from agentenv.model import new_id
from agentenv.vmm import cgroups
from tests.running_server import eventually, running_server


@contextmanager
def held_server(mib, config=""):
    top = cgroups.tops()["memory"]
    if cgroups.version() == 2:  # There the VMs' group is not inside the server's.
        with running_server(config) as server:
            cgroups.limit_memory(top / host_name(server.home), mib << 20)
            eventually(lambda: memory(server)["totalMib"] == mib)
            yield server
        return
    (group := top / f"held-{new_id()}").mkdir()
    try:
        cgroups.limit_memory(group, mib << 20)
        join = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs"]
        with running_server(config, program=[*join, sys.executable, "-m", "agentenv.server"]) as server:
            yield server
    finally:
        eventually(lambda: not (group / "cgroup.procs").read_text())
        for each in (*(child for child in group.iterdir() if child.is_dir()), group):
            each.rmdir()


def memory(server):
    return server.http.get("/admin/memory").json()
