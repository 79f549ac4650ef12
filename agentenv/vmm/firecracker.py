"""Stock Firecracker, in the same jail as QEMU.

It takes paths and saves them in its snapshots, so each VMM works in a file system of its own, where the same names
lead to its own descriptors. It cannot save its devices without its memory: it adds the pages that were written since
the last time to a sparse file there, the *diff*.
"""

import errno
import fcntl
import mmap
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
import trio

from agentenv.errors import Damaged, Invalid
from agentenv.files import opened
from agentenv.model import Machine
from agentenv.net.slot import GUEST_MAC, TAP_NAME
from agentenv.storage.lsmt import BLOCK_BYTES, Integers
from agentenv.storage.memory import Ram
from agentenv.tasks import in_thread
from agentenv.vmm import kit
from agentenv.vmm.channel import Channel
from agentenv.vmm.console import adopt_console, read_console
from agentenv.vmm.driver import KERNEL_ARGUMENTS, STATE_BYTES_MAX, Hardware, Vmm, VmmError, VmmGone
from agentenv.vmm.firecracker_api import Api
from agentenv.vmm.jail import Jail, uid_of_slot
from agentenv.vmm.private_files import PrivateFiles, new_file_system
from agentenv.vmm.process import Process
from agentenv.vmm.vsock import VsockLine

CPUS_MAX = 32
DISKS_MAX = 13  # Of its 19 interrupt lines, six go to other devices.

# The guest resets through the keyboard controller, which ends the VMM.
_KERNEL_ARGUMENTS = [*KERNEL_ARGUMENTS, "reboot=k pci=off i8042.nomux i8042.dumbkbd agent_port=vsock"]
_API, _VSOCK, _MEMORY, _STATE, _DIFF = "api", "vsock", "memory", "state", "diff"
_FILES = "files"  # On the host, a link to the VMM's file system.
_TUNSETPERSIST, _TUNSETOWNER = 0x400454CB, 0x400454CC
_POLL_SECONDS = 0.002
# It grows its table of descriptors to its limit at once, which with the server's takes 8 MiB of the kernel's memory.
_SPARE_FDS = 2048  # As its own jailer allows.


class _Saved(msgspec.Struct, frozen=True, kw_only=True):
    """A snapshot's device state."""

    version: Literal[1] = 1
    state: bytes
    # How long after it was stopped the guest's clock was saved. The disks are flushed in between.
    late_ns: Annotated[int, msgspec.Meta(ge=0)]


def devices(machine: Machine, disks: int) -> dict[str, dict[str, object]]:
    """The virtual hardware, by its paths in the API. A snapshot carries its own."""
    drive = {"is_root_device": False, "is_read_only": False, "cache_type": "Writeback"}
    names = [f"disk{index}" for index in range(disks)]
    return {
        "/machine-config": {"vcpu_count": machine.cpus, "mem_size_mib": machine.memory_mib, "track_dirty_pages": True},
        "/boot-source": {
            "kernel_image_path": kit.KERNEL, "initrd_path": kit.INITRD, "boot_args": " ".join(_KERNEL_ARGUMENTS)
        },
        "/drives/tools": {**drive, "drive_id": "tools", "path_on_host": kit.TOOLS, "is_read_only": True},
        **{f"/drives/{name}": {**drive, "drive_id": name, "path_on_host": name} for name in names},
        "/network-interfaces/net": {"iface_id": "net", "host_dev_name": TAP_NAME, "guest_mac": GUEST_MAC},
        "/vsock": {"guest_cid": 3, "uds_path": _VSOCK},
        # It is never inflated. It is how the guest hands back what it has freed.
        "/balloon": {"amount_mib": 0, "deflate_on_oom": True, "free_page_reporting": True},
    }  # fmt: skip


class Firecracker(Vmm):
    takes_layers = False
    memory_copies = 2  # With the diff.
    devices = (*Vmm.devices, "net/tun")

    @staticmethod
    def spawn(jail: Jail, name: str, sockets: Path, hardware: Hardware, console_fd: int, *, boot: bool) -> int:
        machine, memory, uid = hardware.machine, hardware.memory, uid_of_slot(hardware.net_fd)
        if machine.cpus > CPUS_MAX or len(hardware.disk_fds) > DISKS_MAX:
            raise Invalid(f"on Firecracker a sandbox has at most {CPUS_MAX} CPUs and {DISKS_MAX - 1} extra drives")
        links = {f"disk{index}": fd for index, fd in enumerate(hardware.disk_fds)}
        if memory:
            assert memory.offset == 0
            links[_MEMORY] = memory.fd
        # It opens the tap by name, once we have closed it. The tap still goes with its namespace.
        fcntl.ioctl(hardware.tap_fd, _TUNSETOWNER, uid)
        fcntl.ioctl(hardware.tap_fd, _TUNSETPERSIST, 1)
        sockets.mkdir(mode=0o700, parents=True)
        with new_file_system(uid, (machine.memory_mib << 20) + STATE_BYTES_MAX) as root:
            for link, fd in links.items():
                os.symlink(f"/proc/self/fd/{fd}", link, dir_fd=root)
            command = [kit.FIRECRACKER, "--id", name, "--api-sock", _API, "--level", "Error"]
            fds = [root, *links.values()]
            pid = jail.spawn(
                command, net_fd=hardware.net_fd, output_fd=console_fd, fds=fds, directory_fd=root, spare_fds=_SPARE_FDS
            )
            (sockets / _FILES).symlink_to(f"/proc/{pid}/fd/{root}")
        return pid

    def __init__(self, pid: int, sockets: Path) -> None:
        with ExitStack() as handles:
            try:
                self.process = Process(pid)
                handles.callback(self.process.close)
                self._files = PrivateFiles(sockets / _FILES)
            except (ProcessLookupError, FileNotFoundError, NotADirectoryError):
                raise VmmGone("the VMM has ended") from None
            handles.callback(self._files.close)
            self._console_fd = adopt_console(pid)
            if self._console_fd is not None:
                handles.callback(os.close, self._console_fd)
            self._handles = handles.pop_all()
        self._api = Api(partial(self._files.connect, _API))
        self._is_saved = False  # It stands, and has made a snapshot since it last ran.
        self._stood_ns = 0
        self._open_channel()

    async def attach(self) -> None:
        while not self._listens():
            if self.process.has_ended():
                raise VmmGone("the VMM has ended")
            await trio.sleep(_POLL_SECONDS)
        if await self._api.state() == "Running":
            self._line.mend()

    async def boot(self, machine: Machine, disks: int) -> None:
        await in_thread(_drop_cached_blocks, self.process.pid)
        for path, fields in devices(machine, disks).items():
            await self._api.put(path, **fields)
        await self._api.put("/actions", action_type="InstanceStart")
        self._line.mend()

    async def load_and_run(self, state: bytes) -> None:
        try:
            saved = msgspec.msgpack.decode(state, type=_Saved)
        except msgspec.DecodeError as error:
            raise Damaged(f"the snapshot's device state is damaged, or from a newer release: {error}") from None
        with _blaming_the_vmm():
            self._files.create(_STATE, saved.state)
        await in_thread(_drop_cached_blocks, self.process.pid)
        memory = {"backend_type": "File", "backend_path": _MEMORY}
        await self._api.put(
            "/snapshot/load", snapshot_path=_STATE, mem_backend=memory, track_dirty_pages=True, resume_vm=True
        )
        self._stood_ns = time.time_ns() - saved.late_ns
        self._line.mend()

    async def run(self) -> None:
        # A resume that follows no snapshot leaves the vsock waiting for ever for the guest to confirm a reset.
        if self._is_saved or await self._api.state() != "Running":
            if not self._is_saved:
                with suppress(VmmError):  # The reset comes before any of its files can fail.
                    await self._snapshot()
            self._is_saved = False
            await self._api.patch("/vm", state="Resumed")
        self._line.mend()

    @property
    def continued_ns(self) -> int:
        return self._stood_ns  # The guest's clock runs on while it is stopped, but not between a save and a load.

    async def stop(self) -> None:
        self._stood_ns = time.time_ns()
        await self._api.patch("/vm", state="Paused")
        await self._snapshot()  # Nothing else flushes the disks.

    async def save(self) -> bytes:
        with _blaming_the_vmm(), open(self._files.open(_STATE), "rb") as file:  # noqa: ASYNC230 (it is in memory)
            late_ns = min(max(os.fstat(file.fileno()).st_mtime_ns - self._stood_ns, 0), 1 << 62)
            return msgspec.msgpack.encode(_Saved(state=file.read(STATE_BYTES_MAX // 2), late_ns=late_ns))

    @contextmanager
    def written(self, size_bytes: int) -> Iterator[tuple[Ram, Integers]]:
        with open(self._files.open(_DIFF), "rb") as diff:
            if os.fstat(diff.fileno()).st_size != size_bytes:
                raise VmmError("the VMM did not save its memory")
            # Read as another process's memory is: if the VMM cuts the file short, that gives an error and no SIGBUS.
            with mmap.mmap(diff.fileno(), 0, prot=mmap.PROT_READ) as mapping:
                address = np.frombuffer(mapping, np.uint8).ctypes.data
                yield Ram(os.getpid(), address, size_bytes), _pages_with_data(diff.fileno(), size_bytes)

    def forget_written(self) -> bool:
        with suppress(OSError):
            self._files.remove(_DIFF)
            return True
        return False

    async def guest_shut_down(self) -> bool:
        await self.process.wait()
        if self.process.succeeded is None and self._console_fd is not None:  # Only its parent learns its status.
            return re.search("Kernel panic|reboot: Restarting", read_console(self._console_fd)) is not None
        return bool(self.process.succeeded)

    def hang_up(self, why: str) -> None:
        guest_runs = self._line.guest_runs
        self.channel.close(why)
        self._open_channel()
        if guest_runs:
            self._line.mend()

    def close(self, why: str) -> None:
        self.channel.close(why)
        with suppress(OSError):
            self._handles.close()

    def _open_channel(self) -> None:
        self._line = VsockLine(partial(self._files.connect, _VSOCK))
        self.channel = Channel(self._line)

    def _listens(self) -> bool:
        with suppress(OSError), self._files.connect(_API):
            return True
        return False

    async def _snapshot(self) -> None:
        self._line.cut()
        await self._api.put("/snapshot/create", snapshot_type="Diff", snapshot_path=_STATE, mem_file_path=_DIFF)
        self._is_saved = True


@contextmanager
def _blaming_the_vmm() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VmmError(f"the VMM's device state cannot be reached: {error}") from None


def _drop_cached_blocks(pid: int) -> None:
    """It reads block devices through the page cache, where udev may have left what they held before they were bound."""
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if stat.S_ISBLK(path.stat().st_mode):
                with opened(path) as fd:
                    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


def _pages_with_data(fd: int, size_bytes: int) -> Integers:
    """A hole in a diff means unchanged, and written zeros mean zeros."""
    has_data, end = np.zeros(size_bytes // BLOCK_BYTES, np.bool_), 0
    while end < size_bytes:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                break
            raise
        end = max(os.lseek(fd, start, os.SEEK_HOLE), start + BLOCK_BYTES)
        has_data[start // BLOCK_BYTES : end // BLOCK_BYTES] = True
    return np.flatnonzero(has_data)
