"""The operator's `[storage]` section, and the transport that it comes to on this host."""

from typing import Literal

import msgspec

from agentenv.errors import Invalid
from agentenv.storage import ublk_kernel
from agentenv.storage.protocol import TransportName


class StorageConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    transport: Literal["auto", "ublk", "fuse"] = "auto"


def choose_transport(config: StorageConfig) -> TransportName:
    """Blocks briefly."""
    if config.transport == "fuse":
        return "fuse"
    obstacle = ublk_kernel.obstacle()
    if obstacle and config.transport == "ublk":
        raise Invalid(f'storage.transport is "ublk", but {obstacle}')
    return "fuse" if obstacle else "ublk"
