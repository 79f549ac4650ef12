"""All that a server has on the host. With no sandboxes and no new snapshots, it must always be the same."""

import os
import re
import socket
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from agentenv.actors.vm import host_name
from agentenv.net.host import network_name


def holdings(server):
    """Pools come back to their size, but with other members. So what they hold is counted, and not named."""
    home, process = server.home, psutil.Process(server.process.pid)
    processes = server.processes()
    daemons = [pid for pid, command in processes.items() if "agentenv.storage.daemon" in command]
    return {
        # The fetcher and the firewall's worker start when first needed, and then stay.
        "processes": sum("agentenv.fetcher" not in command for command in processes.values()),
        "children": sum("agentenv.net.nft_worker" not in _command(child) for child in process.children()),
        "descriptors": _descriptors(process.pid),
        "deleted files": [
            each for pid in (process.pid, *daemons) for each in _open_files(pid).values() if _is_gone(each)
        ],
        "mounts": [line.split()[4] for line in _mounts() if str(home) in line],
        "links": len(links_of(server)),  # One for each network namespace.
        "cgroups": len(cgroups_of(server)),
        "layers": sorted(os.listdir(home / "layers")),
        "scratch": os.listdir(home / "scratch"),
        "devices": len({file.name.partition(".")[0] for file in (home / "devices").glob("[0-9]*")}),
        "sockets": len(os.listdir(home / "vms")),
    }


def links_of(server):
    return [name for _, name in socket.if_nameindex() if name.startswith(network_name(server.home))]


def cgroups_of(server):
    return [directory for directory, _, _ in os.walk("/sys/fs/cgroup") if host_name(server.home) in directory]


def _mounts():
    return Path("/proc/self/mountinfo").read_text().splitlines()


def _command(process):
    with suppress(psutil.Error):
        return process.cmdline()
    return []


def _is_gone(target):
    return target.endswith("(deleted)") and not target.startswith("/memfd:")


def _open_files(pid):
    targets = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            targets[int(link.name)] = os.readlink(link)
    return targets


def _descriptors(pid):
    """By kind. Clients' connections are theirs to close."""
    kinds, targets = Counter(), _open_files(pid)
    connected = {each.fd for each in psutil.Process(pid).net_connections("tcp") if each.status == "ESTABLISHED"}
    for fd, target in targets.items():
        if fd not in connected and not target.startswith("pipe:"):  # Those lead to the firewall's worker.
            kinds[re.sub(r":\[\d+\]|\w{19,}", "", target)] += 1
    return kinds
