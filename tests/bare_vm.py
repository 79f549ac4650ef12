"""A real guest with nothing but its VMM around it: no server, no actors, and plain files for disk and memory."""

import os
import tempfile
from contextlib import asynccontextmanager, closing
from pathlib import Path

import trio

from agentenv.files import opened
from agentenv.guest import wire
from agentenv.model import Machine
from agentenv.net.slot import create_slot
from agentenv.vmm import debian, qemu
from agentenv.vmm.console import open_console, read_console
from agentenv.vmm.driver import Hardware, MemoryFile
from agentenv.vmm.jail import Jail
from tests.prepared import base_disk, kit_path

MACHINE = Machine(cpus=1, memory_mib=512, disk_mib=2048)
IDENTITY = wire.Identity("bare", {}, "user", None)


class BareVm:
    def __init__(self, vmm, directory, console_fd):
        self.vmm = vmm
        self.channel = vmm.channel
        self.directory = directory
        self._console_fd = console_fd

    def console(self):
        return read_console(self._console_fd)

    async def capture(self, target):
        """Copy the whole guest into the directory `target`, for `bare_vm(target)`."""
        await self.channel.quiesce().answer()
        await self.vmm.stop()
        (target / "state").write_bytes(await self.vmm.save())
        with opened(f"/proc/{self.vmm.process.pid}/mem") as ram:
            (target / "memory").write_bytes(os.pread(ram, MACHINE.memory_mib << 20, self.vmm.ram_address))
        debian.run("cp", "--sparse=always", self.directory / "disk", target)
        await self.vmm.run()
        await self.channel.wake().answer()


@asynccontextmanager
async def bare_vm(captured=None, *, accelerator="tcg", cpu="host", seconds=90):
    """Boot a guest and wake it, or start a clone, which is greeted but left frozen."""
    with tempfile.TemporaryDirectory() as name, closing(create_slot()) as slot, closing(Jail(kit_path())) as jail:
        directory = Path(name)
        debian.run(
            "cp", "--sparse=always", captured / "disk" if captured else base_disk(MACHINE.disk_mib), directory / "disk"
        )
        (directory / "disk").chmod(0o666)
        console_fd = open_console()
        with (
            opened(directory / "disk") as disk_fd,
            opened(captured / "memory" if captured else os.devnull) as memory_fd,
        ):
            memory = MemoryFile(memory_fd, 0) if captured else None
            hardware = Hardware(MACHINE, accelerator, memory, [disk_fd], slot.net_fd, slot.tap_fd, cpu)
            pid = qemu.Qemu.spawn(jail, "bare", directory / "sockets", hardware, console_fd, boot=not captured)
        vm = BareVm(qemu.Qemu(pid, directory / "sockets"), directory, console_fd)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(vm.channel.run)
                with trio.fail_after(seconds):
                    await vm.vmm.attach()
                    if captured:
                        await vm.vmm.load_and_run((captured / "state").read_bytes())
                    else:
                        await vm.vmm.run()
                        await vm.channel.wait_for_boot()
                    await vm.channel.greet().answer()
                    if not captured:
                        await vm.channel.wake(IDENTITY).answer()
                yield vm
                nursery.cancel_scope.cancel()
        except BaseException as error:
            error.add_note(f"console:\n{vm.console()}")
            raise
        finally:
            vm.vmm.process.kill()
            with trio.CancelScope(shield=True):
                await vm.vmm.process.wait()
            vm.vmm.close("the test is over")
            os.close(console_fd)
