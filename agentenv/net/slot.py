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
from dataclasses import dataclass

from agentenv import linux

GUEST_ADDRESS = "169.254.0.21"
GUEST_MAC = "02:00:00:00:00:02"
GATEWAY_ADDRESS = "169.254.0.22"
GATEWAY_MAC = "02:00:00:00:00:01"
PREFIX_LENGTH = 30
TAP_NAME = "tap0"

_THIS_NAMESPACE = "/proc/thread-self/ns/net"
_TUNSETIFF = 0x400454CA
_IFF_TAP, _IFF_NO_PI, _IFF_VNET_HDR = 0x2, 0x1000, 0x4000


@dataclass
class Slot:
    net_fd: int
    tap_fd: int | None  # None when adopted: the VMM already has it.

    def close(self) -> None:
        """Drop our handles. A VMM inside keeps the namespace and the tap."""
        for fd in (self.net_fd, self.tap_fd):
            if fd is not None and fd >= 0:
                os.close(fd)
        self.net_fd, self.tap_fd = -1, None


def create_slot() -> Slot:
    """Make a namespace with a tap and no way out. Blocks."""
    with ExitStack() as on_failure, _returning():
        linux.unshare(linux.CLONE_NEWNET)
        slot = Slot(os.open(_THIS_NAMESPACE, os.O_RDONLY), None)
        on_failure.callback(slot.close)
        slot.tap_fd = os.open("/dev/net/tun", os.O_RDWR)
        flags = _IFF_TAP | _IFF_NO_PI | _IFF_VNET_HDR
        fcntl.ioctl(slot.tap_fd, _TUNSETIFF, struct.pack("16sH22x", TAP_NAME.encode(), flags))
        from pyroute2 import IPRoute

        with IPRoute() as routes:
            tap = socket.if_nametoindex(TAP_NAME)
            routes.link("set", index=tap, address=GATEWAY_MAC, state="up")
            routes.addr("add", index=tap, address=GATEWAY_ADDRESS, prefixlen=PREFIX_LENGTH)
        on_failure.pop_all()
    return slot


def adopt_slot(pid: int) -> Slot:
    """Take a handle on the namespace of a running VMM."""
    return Slot(os.open(f"/proc/{pid}/ns/net", os.O_RDONLY), None)


@contextmanager
def _returning() -> Iterator[None]:
    home = os.open(_THIS_NAMESPACE, os.O_RDONLY)
    try:
        yield
    finally:
        linux.setns(home, linux.CLONE_NEWNET)
        os.close(home)
