"""What the server needs of a VMM. `tests/system/test_vmm_contract.py` holds every driver to it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import ClassVar

import msgspec

from agentenv.errors import AgentEnvError
from agentenv.model import Accelerator, CpuModel, Machine
from agentenv.storage.lsmt import Integers
from agentenv.storage.memory import Ram
from agentenv.vmm.channel import Channel
from agentenv.vmm.jail import Jail
from agentenv.vmm.process import Process

STATE_BYTES_MAX = 4 * 1024 * 1024  # Of saved device state. About 10 KB is usual.
KERNEL_ARGUMENTS = [
    "console=ttyS0 quiet loglevel=3 panic=-1 i8042.noaux no_timer_check tsc=reliable",
    # Not audit=0: with it the kernel would run modprobe for every audit socket that sudo opens.
    "cryptomgr.notests nowatchdog random.trust_cpu=on lsm=landlock",
    # The walls are around the VM. Inside it, these only cost time.
    "mitigations=off init_on_alloc=0 randomize_kstack_offset=off hardened_usercopy=off",
    # Pressure statistics are updated at every context switch, for each level of cgroups.
    "psi=0",
    # A huge page makes a clone copy, and a snapshot hold, 2 MiB for one touched byte.
    "transparent_hugepage=madvise",
    # Freed pages that wait in a per-CPU list look used to a snapshot. By default that can be an eighth of all memory.
    "sysctl.vm.percpu_pagelist_high_fraction=512",
]


class VmmError(AgentEnvError):
    """The VMM refused a command."""


class VmmGone(VmmError):
    """The VMM has ended, or no longer makes sense."""


class MemoryFile(msgspec.Struct, frozen=True):
    """An open, read-only image of guest memory that starts at `offset`."""

    fd: int
    offset: int

    @property
    def is_served(self) -> bool:
        """By the storage daemon. A flat layer has a header first."""
        return self.offset == 0


class Hardware(msgspec.Struct, frozen=True):
    """What a VMM is made of. The descriptors stay the caller's."""

    machine: Machine
    accelerator: Accelerator
    memory: MemoryFile | None  # With none it starts as zeros.
    disk_fds: Sequence[int]  # The root first.
    net_fd: int
    tap_fd: int
    cpu: CpuModel = "host"


class Vmm(ABC):
    """Handles on one VMM, which may be an earlier server's. Closing them leaves it as it is.

    One task at a time gives it commands. Whatever it says may come from a guest that has taken it over.
    """

    # Whether it maps a flat layer as it is, and lets a delta be written into its RAM before it runs. Otherwise it
    # must be given all of its memory as one regular file.
    takes_layers: ClassVar[bool]
    # How many times over it may hold its guest's memory.
    memory_copies: ClassVar[int] = 1
    # What its jail has in /dev.
    devices: ClassVar[tuple[str, ...]] = ("null", "urandom", "kvm")

    process: Process
    channel: Channel

    @staticmethod
    @abstractmethod
    def spawn(jail: Jail, name: str, sockets: Path, hardware: Hardware, console_fd: int, *, boot: bool) -> int:
        """Start a VMM that waits to boot or to load a state, reached through the new directory `sockets`.

        Returns its pid. Blocks briefly.
        """

    @abstractmethod
    def __init__(self, pid: int, sockets: Path) -> None:
        """Raises VmmGone."""

    @abstractmethod
    async def attach(self) -> None:
        """Wait until the VMM is ready for commands."""

    @abstractmethod
    async def boot(self, machine: Machine, disks: int) -> None:
        """Start the kit's kernel, on the hardware that was spawned."""

    @abstractmethod
    async def load_and_run(self, state: bytes) -> None:
        """Continue from what `save` gave, in a VMM that has never run."""

    @abstractmethod
    async def run(self) -> None:
        """Undo `stop`, even one that was cut short. Does nothing to a guest that is running."""

    @property
    @abstractmethod
    def continued_ns(self) -> int:
        """The host's time at which the guest's monotonic clock, running as it now does, stood where it was stopped."""

    @abstractmethod
    async def stop(self) -> None:
        """Returns once the CPUs stand and all that the guest has written has reached its disks."""

    @abstractmethod
    async def save(self) -> bytes:
        """A stopped guest's device state, without its memory."""

    @abstractmethod
    def written(self, size_bytes: int) -> AbstractContextManager[tuple[Ram, Integers]]:
        """Where to read a stopped guest's written pages, and their ascending numbers. Blocks.

        No other page may be read there. They include all that it has written since it began, or since
        `forget_written` last returned True.
        """

    def forget_written(self) -> bool:
        """Those pages are now in the snapshot that the next capture builds on, so they need not be kept."""
        return False

    def ram(self, size_bytes: int) -> Ram:
        """Where to write a delta, if it `takes_layers`."""
        raise NotImplementedError

    @abstractmethod
    async def guest_shut_down(self) -> bool:
        """Whether it was the guest that ended the VMM."""

    @abstractmethod
    def hang_up(self, why: str) -> None:
        """Fail all that is using the channel of a quiet guest, and have a fresh one ready."""

    @abstractmethod
    def close(self, why: str) -> None: ...
