"""An actor for each block device. The storage daemon serves the bytes, and remembers the stack across restarts."""

import os
from typing import assert_never

from agentenv.actors.storage.layer import Layers
from agentenv.actors.storage.leases import Leases
from agentenv.model import LayerId, Stack
from agentenv.storage.client import Storage
from agentenv.supervisor import Mailbox, Message, Supervisor


class Open(Message["DeviceMessage", int], frozen=True):
    """Create the device, empty, and reply with a descriptor that the asker closes."""

    size_bytes: int

    def discard(self, reply: int) -> None:
        os.close(reply)


class Bind(Message["DeviceMessage", None], frozen=True):
    """Give a device that no guest has used yet its content, or one in use a stack equal to the last that it sealed."""

    stack: Stack


class Seal(Message["DeviceMessage", Stack], frozen=True):
    """Make a layer of what has been written, and reply with the whole stack."""


DeviceMessage = Open | Bind | Seal


class Devices:
    def __init__(self, supervisor: Supervisor, storage: Storage, layers: Layers) -> None:
        self.leases: Leases[DeviceMessage] = Leases(supervisor, "device", self._own)
        self._storage = storage
        self._layers = layers

    async def _own(self, device: str, mailbox: Mailbox[DeviceMessage]) -> None:
        def using(stack: Stack) -> Stack:
            self._layers.leases.hold(mailbox.name, stack)
            return stack

        async def handle(message: DeviceMessage) -> object:
            with self._layers.lease() as lease:
                match message:
                    case Open(size_bytes):
                        # Overwritten data stays in the upper until it is reclaimed, so leave room for some.
                        await self._storage.create(
                            device, size_bytes, (), writable=True, upper_bytes_max=2 * size_bytes
                        )
                        return await self._storage.open(device)
                    case Bind(stack):
                        await self._storage.rebase(device, using(stack))
                        return None
                    case Seal():
                        return using(await self._storage.seal(device, lease.new_layer()))
                    case _:
                        assert_never(message)

        await self.leases.serve_while_held(device, mailbox, handle)
        await self._storage.remove(device)
        using(())


def served_layers(devices: dict[str, Stack]) -> set[LayerId]:
    """After a restart of the server, no lease names what a device has sealed since its sandbox's last record."""
    return {layer for stack in devices.values() for layer in stack}
