"""Mounts the disks that a sandbox has beside its root."""

import os
from pathlib import Path

from agentenv import linux
from agentenv.guest import wire
from agentenv.guest.failures import Refused

_STAGING = "/run/agentenv-drive"


def mount_drives(mounts: list[wire.Mount]) -> None:
    devices = {serial.read_bytes(): f"/dev/{serial.parent.name}" for serial in Path("/sys/block").glob("vd*/serial")}
    os.mkdir(_STAGING)
    # Outer paths first, or an outer drive would hide an inner one.
    for number, mount in sorted(enumerate(mounts, 1), key=lambda each: len(each[1].path)):
        flags = linux.MS_NOATIME | (linux.MS_RDONLY if mount.read_only else 0)
        # Firecracker makes up its own serial numbers, but keeps the order. The root is vdb.
        linux.mount(
            devices.get(b"disk%d" % number, f"/dev/vd{chr(ord('b') + number)}"), _STAGING, "ext4", flags, "discard"
        )
        try:
            source = os.path.realpath(f"{_STAGING}/{mount.sub_path}")
            if not (os.path.isdir(source) and f"{source}/".startswith(f"{_STAGING}/")):
                raise Refused("invalid_argument", f"the drive for {mount.path} has no directory '{mount.sub_path}'")
            os.makedirs(mount.path, exist_ok=True)
            linux.mount(source, mount.path, flags=linux.MS_BIND)
        finally:
            linux.detach_mount(_STAGING)
    os.rmdir(_STAGING)
