"""QEMU's `microvm` machine: its command line, and the few things we ask of a running one."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import trio

from agentenv.files import opened
from agentenv.guest import wire
from agentenv.model import Accelerator, CpuModel, Machine
from agentenv.net.slot import GUEST_MAC
from agentenv.storage.lsmt import Integers
from agentenv.storage.memory import Ram, written_pages
from agentenv.vmm import cpu, kit, small_pages
from agentenv.vmm.channel import Channel
from agentenv.vmm.driver import KERNEL_ARGUMENTS, STATE_BYTES_MAX, Hardware, Vmm, VmmError, VmmGone
from agentenv.vmm.jail import Jail
from agentenv.vmm.process import Process
from agentenv.vmm.qmp import Monitor

_KERNEL_ARGUMENTS = [*KERNEL_ARGUMENTS, "reboot=t pci=off i8042.nokbd"]
_SECCOMP = ["-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"]
# KSM would let one guest probe another's memory, and the limit on a core's size does not hold for one that is piped.
_PRIVATE_MEMORY = ["-M", "mem-merge=off,dump-guest-core=off"]
# Or each restored guest would announce its address, which its one neighbour has pinned. Only for a boot: a saved state
# may have the feature. With `announce-rounds=0` instead, QEMU 10.0 crashes when the guest resets the device.
_NO_ANNOUNCING = ["-global", "virtio-net-device.guest_announce=off"]


def _cpu_arguments(accelerator: Accelerator, model: CpuModel) -> list[str]:
    if accelerator == "tcg":
        # Offered "fast" string instructions, a guest copies byte by byte, which is the slowest thing to emulate.
        return ["-accel", "tcg,tb-size=128", "-cpu", "max,erms=off,fsrm=off,la57=off"]
    if model == "host":
        return ["-accel", "kvm", "-cpu", "host"]
    # With `enforce`, QEMU refuses to start where KVM would leave a feature out.
    features = ",".join(f"{feature}=on" for feature in cpu.BASELINES[model])
    return ["-accel", "kvm", "-cpu", f"qemu64-v1,{features},enforce"]


def machine_arguments(
    machine: Machine, accelerator: Accelerator, disks: Sequence[str], tap: str, agent: str, model: CpuModel = "host"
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
        "-M", "microvm,memory-backend=m,rtc=on,suppress-vmdesc=on", *_cpu_arguments(accelerator, model),
        "-smp", str(machine.cpus), "-m", f"{machine.memory_mib}M",
        "-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", *_SECCOMP,
        "-global", "migration.send-configuration=off", "-global", "virtio-mmio.force-legacy=off",
        "-chardev", "stdio,id=console,signal=off", "-serial", "chardev:console",
        "-drive", f"id=tools,if=none,format=raw,file.locking=off,readonly=on,file={kit.TOOLS}",
        "-device", "virtio-blk-device,drive=tools",
        *drives,
        "-netdev", f"tap,id=net,{tap}", "-device", f"virtio-net-device,netdev=net,mac={GUEST_MAC}",
        "-chardev", f"socket,id=agent,{agent},server=on,wait=off", "-device", "virtio-serial-device,max_ports=2",
        "-device", f"virtserialport,chardev=agent,name={wire.PORT_NAME}",
    ]  # fmt: skip


def boot_arguments(accelerator: Accelerator) -> list[str]:
    arguments = list(_KERNEL_ARGUMENTS)
    if accelerator == "tcg":  # KVM tells a guest its clock's rate. One that measures it on a busy host hangs.
        arguments.append(f"tsc_early_khz={round(float(cpu.cpuinfo('bogomips')) * 500)}")  # BogoMIPS is twice the MHz.
    return [*_NO_ANNOUNCING, "-kernel", kit.KERNEL, "-initrd", kit.INITRD, "-append", " ".join(arguments)]


def trial_command() -> list[str]:
    """A VMM on KVM with no devices, which ends once its kernel has started and has found no root."""
    return [
        kit.QEMU, "-M", "microvm,rtc=on", *_cpu_arguments("kvm", "host"), "-m", "128M",
        "-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", *_SECCOMP, "-serial", "stdio",
        "-kernel", kit.KERNEL, "-append", " ".join(_KERNEL_ARGUMENTS),
    ]  # fmt: skip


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


class Qemu(Vmm):
    takes_layers = True

    @staticmethod
    def spawn(jail: Jail, name: str, sockets: Path, hardware: Hardware, console_fd: int, *, boot: bool) -> int:
        machine, memory = hardware.machine, hardware.memory
        sockets.mkdir(mode=0o700, parents=True)
        with opened(sockets) as folder, _listen(folder, "monitor") as monitor, _listen(folder, "agent") as agent:
            fds = [*hardware.disk_fds, hardware.tap_fd, monitor.fileno(), agent.fileno()]
            disks, tap = [f"/proc/self/fd/{fd}" for fd in hardware.disk_fds], f"fd={hardware.tap_fd}"
            command = [
                kit.QEMU, "-name", name, "-S", *_PRIVATE_MEMORY,
                *machine_arguments(machine, hardware.accelerator, disks, tap, f"fd={agent.fileno()}", hardware.cpu),
                "-chardev", f"socket,id=monitor,fd={monitor.fileno()},server=on,wait=off",
                "-mon", "monitor,mode=control",
            ]  # fmt: skip
            backend = f"id=m,size={machine.memory_mib}M,share=off"
            if memory:
                mapping = f"mem-path=/proc/self/fd/{memory.fd},offset={memory.offset},readonly=on,rom=off"
                command += ["-object", f"memory-backend-file,{backend},{mapping}"]
                fds.append(memory.fd)
            else:
                command += ["-object", f"memory-backend-ram,{backend}"]
            command += boot_arguments(hardware.accelerator) if boot else ["-incoming", "defer"]
            spawn = partial(jail.spawn, command, net_fd=hardware.net_fd, output_fd=console_fd, fds=fds)
            return small_pages.spawning(spawn, machine.memory_mib << 20) if memory and memory.is_served else spawn()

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
        await self.monitor.execute("qmp_capabilities")
        address = ("human-monitor-command", {"command-line": "gpa2hva 0"})
        added, found = await self.monitor.execute("add-fd", address, fds=[self._state_fd])
        try:
            self._state_path = f"/proc/self/fd/{added['fd']}"
            self.ram_address = int(found.split()[-1], 16)
        except (TypeError, LookupError, ValueError, AttributeError):
            raise VmmError(f"the VMM did not say where its memory is: {found!r}") from None

    async def boot(self, machine: Machine, disks: int) -> None:
        await self.run()

    async def load_and_run(self, state: bytes) -> None:
        os.pwrite(self._state_fd, state, 0)
        # A `cont` that comes during the load takes effect after it.
        incoming = ("migrate-incoming", {"uri": f"file:{self._state_path}"})
        await self.monitor.execute(incoming, "cont", until_event="RESUME")

    async def run(self) -> None:
        await self.monitor.execute("cont")

    @property
    def continued_ns(self) -> int:
        return self.monitor.resumed_ns  # The guest's clock stands while it is stopped.

    async def stop(self) -> None:
        await self.monitor.execute("stop")

    async def save(self) -> bytes:
        # It needs no Xen. `live` would hand the disks over to a migration's target, and this guest may well run again.
        await self.monitor.execute(("xen-save-devices-state", {"filename": self._state_path, "live": False}))
        return os.pread(self._state_fd, STATE_BYTES_MAX, 0)

    @contextmanager
    def written(self, size_bytes: int) -> Iterator[tuple[Ram, Integers]]:
        ram = self.ram(size_bytes)
        yield ram, written_pages(ram)

    def ram(self, size_bytes: int) -> Ram:
        return Ram(self.process.pid, self.ram_address, size_bytes)

    async def guest_shut_down(self) -> bool:
        return await self.monitor.guest_shut_down()

    def hang_up(self, why: str) -> None:
        self.channel.close(why)
        self.channel = Channel(self._agent.dup())

    def close(self, why: str) -> None:
        self.channel.close(why)
        with suppress(OSError):
            self._handles.close()
