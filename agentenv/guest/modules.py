"""Lets the kernel, and the image's own `modprobe`, load the modules on the tools drive."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from agentenv.guest.tools import MODPROBE, TOOLS

_OPEN_TO_ALL = ("/dev/fuse", "/dev/net/tun")


def offer_modules() -> None:
    Path("/proc/sys/kernel/modprobe").write_bytes(f"{TOOLS}{MODPROBE}".encode())
    release = os.uname().release
    modules = f"{TOOLS}/usr/lib/modules/{release}"
    _make_devices(Path(modules, "modules.devname").read_bytes().decode())
    # An image that is still empty gets no /lib, since a build may yet put a link there.
    if os.path.isdir("/lib") and not os.path.lexists(link := f"/lib/modules/{release}"):
        os.makedirs("/lib/modules", exist_ok=True)
        os.symlink(modules, link)


def _make_devices(listing: str) -> None:
    """Opening one loads its module. A line is such as `tun net/tun c10:200`."""
    for _, name, numbers in (line.split() for line in listing.splitlines() if not line.startswith("#")):
        kind = stat.S_IFCHR if numbers[0] == "c" else stat.S_IFBLK
        major, minor = map(int, numbers[1:].split(":"))
        os.makedirs(os.path.dirname(path := f"/dev/{name}"), exist_ok=True)
        with suppress(FileExistsError):
            os.mknod(path, kind | 0o600, os.makedev(major, minor))
    for path in _OPEN_TO_ALL:
        os.chmod(path, 0o666)
