"""Mounts volumes in a guest, with the kernel's NFS client and the tools drive's shell. The image needs nothing."""

import posixpath
import shlex
from collections.abc import Sequence
from itertools import permutations

from agentenv.errors import Invalid, Silent
from agentenv.guest import wire
from agentenv.guest.tools import BUSYBOX, SHELL, TOOLS
from agentenv.model import VolumeMount
from agentenv.net.firewall import VOLUMES_PORT
from agentenv.net.slot import GATEWAY_ADDRESS
from agentenv.tasks import within
from agentenv.vmm import commands
from agentenv.vmm.channel import Channel

MOUNT_SECONDS_MAX = 120

_RESERVED = ("/proc", "/sys", "/dev", TOOLS)
# `hard` waits out a restart. A call that was under way in a capture is sent again after `timeo` tenths of a second.
# Without `noalignwrite` a write covers whole cached pages, and so undoes another sandbox's in the same page.
_OPTIONS = (
    f"vers=3,proto=tcp,port={VOLUMES_PORT},mountproto=tcp,mountport={VOLUMES_PORT},"
    "hard,timeo=20,retrans=10,noalignwrite,actimeo=1,lookupcache=positive,nolock,noacl,nosuid,nodev"
)


def checked(mounts: Sequence[VolumeMount]) -> tuple[VolumeMount, ...]:
    for mount in mounts:
        path = mount.path
        if not path.startswith("/") or "//" in path or posixpath.normpath(path) != path or not path.isprintable():
            raise Invalid(f"a volume's path must be absolute and plain, like /mnt/data, not {path!r}")
        if any(_holds(path, reserved) or _holds(reserved, path) for reserved in _RESERVED):
            raise Invalid(f"a volume cannot be mounted at {path!r}, which the sandbox needs for itself")
    for outer, inner in permutations(mounts, 2):
        if _holds(outer.path, inner.path):
            raise Invalid(f"the volume paths {outer.path!r} and {inner.path!r} overlap")
    return tuple(mounts)


async def remount(channel: Channel, had: Sequence[VolumeMount], wanted: Sequence[VolumeMount]) -> None:
    """Mounts in both lists stay as they are, with their open files. Can be repeated."""
    busybox, new = TOOLS + BUSYBOX, [mount for mount in wanted if mount not in had]
    gone = [mount for mount in had if mount not in wanted]
    lines = [f"{busybox} umount -l {shlex.quote(mount.path)} 2>/dev/null || :" for mount in gone + new]
    for mount in new:
        path = shlex.quote(mount.path)
        lines.append(f"{busybox} mkdir -p {path}")
        lines.append(f"{busybox} mount -t nfs -o {_OPTIONS} {GATEWAY_ADDRESS}:/{mount.volume_id} {path}")
    command, said = wire.Command(TOOLS + SHELL, ["-ec", "\n".join(lines)], {}, "/"), commands.Tail()
    with within(MOUNT_SECONDS_MAX, lambda: Silent(f"the volumes were not mounted within {MOUNT_SECONDS_MAX} s")):
        if (await commands.run(channel, command, "root", said)).code:
            raise Invalid(f"the sandbox cannot mount its volumes: {said}")


def _holds(outer: str, inner: str) -> bool:
    return f"{inner}/".startswith(f"{outer.rstrip('/')}/")
