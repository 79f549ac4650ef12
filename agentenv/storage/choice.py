"""The operator's `[storage]` section, and the transport that it comes to on this host."""

import os
from typing import Literal

import msgspec

from agentenv.errors import Invalid
from agentenv.storage import ublk_probe
from agentenv.storage.protocol import TransportName

_HOSTS_PID_NAMESPACE = 0xEFFFFFFC  # The kernel gives the first one this inode.


class StorageConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    transport: Literal["auto", "ublk", "fuse"] = "auto"


def choose_transport(config: StorageConfig) -> TransportName:
    """Blocks briefly."""
    obstacle = why_not_ublk(config)
    if obstacle and config.transport == "ublk":
        raise Invalid(f'storage.transport is "ublk", but {obstacle}')
    return "fuse" if obstacle else "ublk"


def why_not_ublk(config: StorageConfig) -> str | None:
    if config.transport == "fuse":
        return "storage.transport says so"
    if config.transport == "auto" and os.stat("/proc/self/ns/pid").st_ino != _HOSTS_PID_NAMESPACE:
        return "a container cannot keep its host's udev from probing guests' disks"
    return ublk_probe.obstacle()
