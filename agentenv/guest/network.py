"""The guest's interfaces and names. Every guest has the same addresses, so a restored one needs no change."""

import os
import socket
from contextlib import suppress
from pathlib import Path

from agentenv import linux
from agentenv.guest.failures import report
from agentenv.guest.memory_file import overwrite
from agentenv.guest.tools import busybox

ADDRESS = "169.254.0.21"
GATEWAY = "169.254.0.22"
GATEWAY_MAC = "02:00:00:00:00:01"

_HOSTS_IN_MEMORY = "/run/agentenv-hosts"
_LOCALHOST = b"127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n"


def bring_up(proc: str) -> None:
    """Runs programs from the tools drive, so it comes before the pivot."""
    busybox("ip link set lo up")
    if not os.path.exists(f"{proc}/sys/net/ipv4/conf/eth0"):
        return
    with suppress(FileNotFoundError):
        Path(f"{proc}/sys/net/ipv6/conf/eth0/disable_ipv6").write_bytes(b"1")
    busybox(f"ip address add {ADDRESS}/30 dev eth0")
    busybox("ip link set eth0 up")
    busybox(f"ip route add default via {GATEWAY}")
    busybox(f"arp -i eth0 -s {GATEWAY} {GATEWAY_MAC}")


def install_name_files() -> int:
    """Make /etc/resolv.conf, /etc/hostname and /etc/hosts, and return the last, open."""
    hosts = os.open(_HOSTS_IN_MEMORY, os.O_RDWR | os.O_CREAT, 0o644)
    os.write(hosts, _LOCALHOST)
    try:
        resolver, wanted = _regular_file("/etc/resolv.conf"), f"nameserver {GATEWAY}\n".encode()
        if resolver.read_bytes() != wanted:
            resolver.write_bytes(wanted)
        from_image = _regular_file("/etc/hosts").read_bytes().splitlines()
        os.write(hosts, b"".join(line + b"\n" for line in from_image if b"localhost" not in line.split()))
        # Each clone has a name of its own, which must not cost it a write to its disk.
        linux.mount(_HOSTS_IN_MEMORY, "/etc/hosts", flags=linux.MS_BIND)
        linux.mount("/proc/sys/kernel/hostname", str(_regular_file("/etc/hostname")), flags=linux.MS_BIND)
    except OSError as error:  # A guest with a full disk must still boot.
        report(error)
    return hosts


class Hostname:
    """The guest's name, and its line in a hosts file. Whatever the user has added to that file stays."""

    def __init__(self, hosts: int) -> None:
        self._hosts = hosts
        self._own_line = b""

    def set(self, name: str) -> None:
        socket.sethostname(name)
        others = os.pread(self._hosts, os.lseek(self._hosts, 0, os.SEEK_END), 0).replace(self._own_line, b"", 1)
        self._own_line = f"127.0.1.1\t{name}\n".encode()
        overwrite(self._hosts, self._own_line + others)


def _regular_file(name: str) -> Path:
    """Images often hold a link to something that only their own init would make."""
    path = Path(name)
    if path.is_symlink() or not path.is_file():
        path.parent.mkdir(exist_ok=True)
        path.unlink(missing_ok=True)
        path.touch(0o644)
    return path
