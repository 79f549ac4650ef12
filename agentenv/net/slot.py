"""A slot is one sandbox's network namespace and the tap in it.

The namespace has no name and no mount. It lasts as long as our descriptor or the VMM inside it, so a dead VMM leaks
nothing. Every slot has the same inside addresses, so a restored guest needs no change.
"""

import fcntl
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from pyroute2 import IPRoute

from agentenv import linux
from agentenv.net.policy import Policy

GUEST_ADDRESS = "169.254.0.21"
GUEST_MAC = "02:00:00:00:00:02"
GATEWAY_ADDRESS = "169.254.0.22"
GATEWAY_MAC = "02:00:00:00:00:01"
PREFIX_LENGTH = 30
TAP_NAME = "tap0"
UPLINK_NAME = "uplink0"

_THIS_NAMESPACE = "/proc/thread-self/ns/net"
_TUNSETIFF = 0x400454CA
_IFF_TAP, _IFF_NO_PI, _IFF_VNET_HDR = 0x2, 0x1000, 0x4000
_NUD_PERMANENT = 0x80


@dataclass
class Slot:
    net_fd: int
    tap_fd: int | None  # None when adopted: the VMM already has it.
    installed: Policy | None = field(default=None, repr=False)  # What its firewall holds, if we know.

    def close_tap(self) -> None:
        """Once a VMM has the tap. Whoever closes it last waits some 30 ms for the kernel, and that had better be it."""
        if self.tap_fd is not None:
            os.close(self.tap_fd)
            self.tap_fd = None

    def close(self) -> None:
        """Drop our handles. Blocks while the kernel removes the tap, unless a VMM still has it."""
        for fd in (self.net_fd, self.tap_fd):
            if fd is not None and fd >= 0:
                os.close(fd)
        self.net_fd, self.tap_fd = -1, None


def create_slot() -> Slot:
    """Make a namespace with a tap and no way out. Blocks."""
    with ExitStack() as on_failure:
        slot = Slot(new_namespace(), None)
        on_failure.callback(slot.close)
        with inside(slot.net_fd), IPRoute() as routes:
            disable_ipv6("default")
            slot.tap_fd = open_tap(TAP_NAME)
            tap = socket.if_nametoindex(TAP_NAME)
            routes.link("set", index=tap, address=GATEWAY_MAC, state="up")
            routes.addr("add", index=tap, address=GATEWAY_ADDRESS, prefixlen=PREFIX_LENGTH)
            pin_neighbour(routes, tap, GUEST_ADDRESS, GUEST_MAC)
        on_failure.pop_all()
    return slot


def adopt_slot(pid: int) -> Slot:
    """Take a handle on the namespace of a running VMM."""
    path = f"/proc/{pid}/ns/net"
    if os.path.samefile(path, _THIS_NAMESPACE):  # A slot's firewall would cut the host off.
        raise ProcessLookupError(f"process {pid} is in the host's network namespace, so it is not a VMM")
    return Slot(os.open(path, os.O_RDONLY), None)


def new_namespace() -> int:
    """Return a descriptor for an empty network namespace."""
    with _returning():
        linux.unshare(linux.CLONE_NEWNET)
        return os.open(_THIS_NAMESPACE, os.O_RDONLY)


@contextmanager
def inside(net_fd: int) -> Iterator[None]:
    """Move this thread into a namespace, where the sockets it opens will stay. Never await in the block."""
    with _returning():
        linux.setns(net_fd, linux.CLONE_NEWNET)
        yield


def open_tap(name: str) -> int:
    with open("/dev/net/tun", "r+b", buffering=0) as tun:
        fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TAP | _IFF_NO_PI | _IFF_VNET_HDR))
        return os.dup(tun.fileno())


def pin_neighbour(routes: IPRoute, link: int, address: str, mac: str) -> None:
    """Spare the first packet an ARP round trip. Learnt entries also share one small table across all namespaces."""
    routes.neigh("add", ifindex=link, dst=address, lladdr=mac, state=_NUD_PERMANENT)


def sysctl(key: str) -> Path:
    """A network setting of this thread's namespace."""
    return Path("/proc/sys/net", key)


def disable_ipv6(link_name: str) -> None:
    setting = sysctl(f"ipv6/conf/{link_name}/disable_ipv6")
    if setting.exists():  # The kernel may have no IPv6 at all.
        setting.write_text("1")


@contextmanager
def _returning() -> Iterator[None]:
    home = os.open(_THIS_NAMESPACE, os.O_RDONLY)
    try:
        yield
    finally:
        linux.setns(home, linux.CLONE_NEWNET)
        os.close(home)
