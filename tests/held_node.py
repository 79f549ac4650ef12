"""A server whose node is held to a fixed amount of memory, by a cgroup."""

import sys
from contextlib import contextmanager
from pathlib import Path

from agentenv.actors.vm import host_name
from agentenv.model import new_id
from tests.running_server import eventually, running_server

_ROOT = Path("/sys/fs/cgroup")


@contextmanager
def held_server(mib, config=""):
    if (_ROOT / "cgroup.controllers").exists():  # On version 2 the VMs have a group of their own, at the top.
        with running_server(config) as server:
            (_ROOT / host_name(server.home) / "memory.max").write_text(str(mib << 20))
            eventually(lambda: memory(server)["totalMib"] == mib)
            yield server
        return
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    group = _ROOT / "memory" / next(path[1:] for _, name, path in lines if name == "memory") / f"held-{new_id()}"
    group.mkdir()
    try:
        (group / "memory.limit_in_bytes").write_text(str(mib << 20))
        join = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs"]
        with running_server(config, program=[*join, sys.executable, "-m", "agentenv.server"]) as server:
            yield server
    finally:
        eventually(lambda: not (group / "cgroup.procs").read_text())
        for each in (*(child for child in group.iterdir() if child.is_dir()), group):
            each.rmdir()


def memory(server):
    return server.http.get("/admin/memory").json()
