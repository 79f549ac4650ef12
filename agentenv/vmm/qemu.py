"""QEMU's `microvm` machine: its command line, and the few things we ask of a running one."""

import fcntl
import os
import re
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal

import msgspec
import trio

from agentenv.errors import Invalid
from agentenv.files import opened
from agentenv.guest import wire
from agentenv.model import Accelerator, Machine
from agentenv.vmm import kit
from agentenv.vmm.channel import Channel
from agentenv.vmm.jail import Jail
from agentenv.vmm.process import Process
from agentenv.vmm.qmp import Monitor, VmmError, VmmGone

CONSOLE_BYTES_MAX = 64 * 1024
STATE_BYTES_MAX = 4 * 1024 * 1024  # About 10 KB is usual.

_KERNEL_ARGUMENTS = [
    "console=ttyS0 quiet loglevel=3 panic=-1 reboot=t pci=off i8042.noaux i8042.nokbd no_timer_check tsc=reliable",
    # Not audit=0: with it the kernel would run modprobe for every audit socket that sudo opens.
    "cryptomgr.notests nowatchdog random.trust_cpu=on lsm=landlock",
    # The walls are around the VM. Inside it, these only cost time.
    "mitigations=off init_on_alloc=0 randomize_kstack_offset=off hardened_usercopy=off",
    # Pressure statistics are updated at every context switch, for each level of cgroups.
    "psi=0",
    # A huge page makes a clone copy, and a snapshot hold, 2 MiB for one touched byte.
    "transparent_hugepage=madvise",
]
_CPU = {
    "kvm": ["-accel", "kvm", "-cpu", "host"],
    # Offered "fast" string instructions, a guest copies byte by byte, which is the slowest thing to emulate.
    "tcg": ["-accel", "tcg,tb-size=128", "-cpu", "max,erms=off,fsrm=off,la57=off"],
}


class MemoryFile(msgspec.Struct, frozen=True):
    """An open, read-only image of guest memory that starts at `offset`."""

    fd: int
    offset: int


class Hardware(msgspec.Struct, frozen=True):
    """What a VMM is made of. The descriptors stay the caller's."""

    machine: Machine
    accelerator: Accelerator
    memory: MemoryFile | None  # With none it starts as zeros.
    disk_fds: Sequence[int]  # The root first.
    net_fd: int
    tap_fd: int


def choose_accelerator(wanted: Accelerator | Literal["auto"]) -> Accelerator:
    # /dev/kvm alone proves nothing: on some hosts without these CPU features it opens, and then hangs a stock guest.
    flags = re.search(r"^flags.* (vmx|svm)\b", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    has_kvm = flags is not None and os.path.exists("/dev/kvm")
    if wanted == "kvm" and not has_kvm:
        raise Invalid('machine.accelerator is "kvm", but this host lacks /dev/kvm or a CPU with vmx or svm')
    return "kvm" if has_kvm and wanted != "tcg" else "tcg"


def machine_arguments(
    machine: Machine, accelerator: Accelerator, disks: Sequence[str], tap: str, agent: str
) -> list[str]:
    """The virtual hardware. Saved device state fits only this exact set of devices, in this order."""
    # A capture must find on disk all that the guest's memory believes is there, so nothing may cache writes.
    # The storage daemon syncs when a snapshot commits; a guest's flush would only lengthen the stop.
    uncached = "cache.direct=on,cache.no-flush=on,discard=unmap,werror=report,rerror=report"
    drives = [
        argument
        for index, file in enumerate(disks)
        for argument in (
            "-drive", f"id=disk{index},if=none,format=raw,file.locking=off,file={file},{uncached}",
            "-device", f"virtio-blk-device,drive=disk{index},serial=disk{index},write-cache=off,config-wce=off",
        )
    ]  # fmt: skip
    return [
        "-M", "microvm,memory-backend=m,rtc=on,suppress-vmdesc=on", *_CPU[accelerator], "-smp", str(machine.cpus),
        "-m", f"{machine.memory_mib}M", "-nodefaults", "-no-user-config", "-no-reboot", "-display", "none",
        "-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny",
        "-global", "migration.send-configuration=off", "-global", "virtio-mmio.force-legacy=off",
        "-chardev", "stdio,id=console,signal=off", "-serial", "chardev:console",
        "-drive", f"id=tools,if=none,format=raw,file.locking=off,readonly=on,file={kit.TOOLS}",
        "-device", "virtio-blk-device,drive=tools",
        *drives,
        "-netdev", f"tap,id=net,{tap}", "-device", "virtio-net-device,netdev=net,mac=02:00:00:00:00:02",
        "-chardev", f"socket,id=agent,{agent},server=on,wait=off", "-device", "virtio-serial-device,max_ports=2",
        "-device", f"virtserialport,chardev=agent,name={wire.PORT_NAME}",
    ]  # fmt: skip


def boot_arguments() -> list[str]:
    # A guest that calibrates its clock on a busy host fails, and hangs. BogoMIPS is twice the TSC's rate in MHz.
    bogomips = re.search(r"^bogomips\s*: ([0-9.]+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    assert bogomips
    arguments = [*_KERNEL_ARGUMENTS, f"tsc_early_khz={round(float(bogomips[1]) * 500)}"]
    return ["-kernel", kit.KERNEL, "-initrd", kit.INITRD, "-append", " ".join(arguments)]


def spawn(jail: Jail, name: str, sockets: Path, hardware: Hardware, console_fd: int, *, boot: bool) -> int:
    """Start a stopped VMM, to boot or to load a state, that listens in the new directory `sockets`. Blocks briefly."""
    machine, memory = hardware.machine, hardware.memory
    sockets.mkdir(mode=0o700, parents=True)
    with opened(sockets) as directory, _listen(directory, "monitor") as monitor, _listen(directory, "agent") as agent:
        fds = [*hardware.disk_fds, hardware.tap_fd, monitor.fileno(), agent.fileno()]
        disks, tap = [f"/proc/self/fd/{fd}" for fd in hardware.disk_fds], f"fd={hardware.tap_fd}"
        command = [
            kit.QEMU, "-name", name, "-S",
            *machine_arguments(machine, hardware.accelerator, disks, tap, f"fd={agent.fileno()}"),
            "-chardev", f"socket,id=monitor,fd={monitor.fileno()},server=on,wait=off", "-mon", "monitor,mode=control",
        ]  # fmt: skip
        backend = f"id=m,size={machine.memory_mib}M,share=off"
        if memory:
            mapping = f"mem-path=/proc/self/fd/{memory.fd},offset={memory.offset},readonly=on,rom=off"
            command += ["-object", f"memory-backend-file,{backend},{mapping}"]
            fds.append(memory.fd)
        else:
            command += ["-object", f"memory-backend-ram,{backend}"]
        command += boot_arguments() if boot else ["-incoming", "defer"]
        return jail.spawn(command, net_fd=hardware.net_fd, output_fd=console_fd, fds=fds)


def open_console() -> int:
    """A file in memory for the VMM's and the kernel's messages, which cannot be made to grow."""
    fd = os.memfd_create("console", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, CONSOLE_BYTES_MAX)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
    return fd


def read_console(fd: int) -> str:
    return os.pread(fd, CONSOLE_BYTES_MAX, 0).rstrip(b"\0").decode(errors="replace").strip()


def _listen(directory_fd: int, name: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"/proc/self/fd/{directory_fd}/{name}")  # The real path may be too long for a socket's.
    listener.listen()
    return listener


def _connect(sockets: Path, name: str) -> trio.socket.SocketType:
    with opened(sockets) as directory, socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)  # The VMM need not have accepted yet: the backlog holds us.
        connection.connect(f"/proc/self/fd/{directory}/{name}")
        return trio.socket.from_stdlib_socket(connection.dup())


class Qemu:
    """Handles on one VMM. Closing them leaves it as it is."""

    def __init__(self, pid: int, sockets: Path) -> None:
        with ExitStack() as handles:
            try:
                self.process = Process(pid)
                handles.callback(self.process.close)
                self.monitor = Monitor(handles.enter_context(_connect(sockets, "monitor")))
                self._agent = handles.enter_context(_connect(sockets, "agent"))
            except (ProcessLookupError, FileNotFoundError, ConnectionRefusedError):
                raise VmmGone("the VMM has ended") from None
            self._state_fd = os.memfd_create("state")
            handles.callback(os.close, self._state_fd)
            self._handles = handles.pop_all()
        self._state_path = ""
        self.ram_address = 0
        self.channel = Channel(self._agent.dup())

    async def attach(self) -> None:
        """Wait until the VMM is ready for commands."""
        await self.monitor.execute("qmp_capabilities")
        address = ("human-monitor-command", {"command-line": "gpa2hva 0"})
        added, found = await self.monitor.execute("add-fd", address, fds=[self._state_fd])
        try:
            self._state_path = f"/proc/self/fd/{added['fd']}"
            self.ram_address = int(found.split()[-1], 16)
        except (TypeError, LookupError, ValueError, AttributeError):
            raise VmmError(f"the VMM did not say where its memory is: {found!r}") from None

    async def load_and_run(self, state: bytes) -> None:
        os.pwrite(self._state_fd, state, 0)
        # A `cont` that comes during the load takes effect after it.
        incoming = ("migrate-incoming", {"uri": f"file:{self._state_path}"})
        await self.monitor.execute(incoming, "cont", until_event="RESUME")

    async def run(self) -> None:
        await self.monitor.execute("cont")

    @property
    def continued_ns(self) -> int:
        """When the CPUs last began to run, by the host's clock."""
        return self.monitor.resumed_ns

    async def stop(self) -> None:
        """Returns once the CPUs stand and no disk request is in flight."""
        await self.monitor.execute("stop")

    async def save(self) -> bytes:
        """A stopped guest's device state, without its memory. The command needs no Xen."""
        # `live` would hand the disks over to a migration's target, and this guest may well run again.
        await self.monitor.execute(("xen-save-devices-state", {"filename": self._state_path, "live": False}))
        return os.pread(self._state_fd, STATE_BYTES_MAX, 0)

    async def guest_shut_down(self) -> bool:
        return await self.monitor.guest_shut_down()

    def hang_up(self, why: str) -> None:
        """Fail all that is using the channel of a quiet guest, and have a fresh one ready."""
        self.channel.close(why)
        self.channel = Channel(self._agent.dup())

    def close(self, why: str) -> None:
        self.channel.close(why)
        with suppress(OSError):
            self._handles.close()
