"""An actor for each memory device: the read-only image that all VMs of a snapshot map, so that its pages exist once.

A flat layer is mapped as it is, which keeps Python out of page faults. The storage daemon serves any other stack.
"""

import hashlib
import os

from agentenv.actors.storage.layer import Layers
from agentenv.actors.storage.leases import Leases
from agentenv.model import Stack
from agentenv.storage import layers, memory
from agentenv.storage.client import Storage
from agentenv.supervisor import Mailbox, Message, Supervisor
from agentenv.vmm.driver import MemoryFile


class Map(Message["Map", MemoryFile], frozen=True):
    """The asker closes the descriptor."""

    stack: Stack
    whole_file: bool

    def discard(self, reply: MemoryFile) -> None:
        os.close(reply.fd)


def device_of(stack: Stack) -> str:
    return hashlib.sha256(" ".join(stack).encode()).hexdigest()[:24]


class Memories:
    def __init__(self, supervisor: Supervisor, storage: Storage, layers: Layers) -> None:
        self.leases: Leases[Map] = Leases(supervisor, "memory", self._own)
        self._storage = storage
        self._layers = layers

    def hold(self, vm: str, stack: Stack) -> None:
        """Count a VM as a user of this stack's device, or with an empty stack of none."""
        self._layers.leases.hold(vm, stack)
        self.leases.hold(vm, [device_of(stack)] if stack else [])

    async def open(self, stack: Stack, *, whole_file: bool = False) -> MemoryFile:
        """`whole_file` is for a VMM that can map neither a block device nor from an offset."""
        return await self.leases.owner(device_of(stack)).ask(Map(stack, whole_file))

    async def _own(self, device: str, mailbox: Mailbox[Map]) -> None:
        async def handle(message: Map) -> MemoryFile:
            bottom = self._layers.path(message.stack[0])
            if not message.whole_file and len(message.stack) == 1 and memory.is_flat(bottom):
                return MemoryFile(os.open(bottom, os.O_RDONLY), memory.FLAT_OFFSET)
            size_bytes = layers.virtual_bytes(bottom)
            await self._storage.create(device, size_bytes, message.stack, writable=False, as_file=message.whole_file)
            return MemoryFile(await self._storage.open(device), 0)

        await self.leases.serve_while_held(device, mailbox, handle)
        await self._storage.remove(device)
