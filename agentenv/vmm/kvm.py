"""Whether KVM can run our guest. /dev/kvm alone proves nothing: on some hosts it opens, and then a guest hangs."""

import os
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

from agentenv.net.slot import new_namespace
from agentenv.vmm import qemu
from agentenv.vmm.console import open_console, read_console
from agentenv.vmm.cpu import cpuinfo
from agentenv.vmm.jail import Jail
from agentenv.vmm.process import Process

TRIAL_SECONDS_MAX = 60  # Hardware needs about one. The rest is for a busy or nested host.
_KILL_SECONDS_MAX = 5
_DEVICE = Path("/dev/kvm")
_PASSED = Path("/run/agentenv-kvm-passed")  # Gone when the host reboots, as is whatever made it true.
_BOOTED = "VFS: Unable to mount root fs"  # The last words of a kernel that has started and was given no disk.


class Obstacle(NamedTuple):
    cause: str
    remedy: str


def obstacle(kit: Path | None) -> Obstacle | None:
    """With a kit, its kernel is tried too, once for each boot of the host. Blocks, for a bounded time."""
    if not {"vmx", "svm"} & set(cpuinfo("flags").split()):
        remedy = "switch on VT-x or AMD-V in the firmware, or nested virtualization if this host is a VM"
        return Obstacle("the CPU has neither vmx nor svm", remedy)
    if not _DEVICE.exists():
        return Obstacle(f"there is no {_DEVICE}", "run `modprobe kvm_intel` or `modprobe kvm_amd`, or pass it in")
    if kit is None or _PASSED.exists():
        return None
    if failure := try_kernel(kit):
        return Obstacle(failure, "see `dmesg`; another hypervisor may hold the CPU, or a container may deny the device")
    with suppress(OSError):
        _PASSED.touch()
    return None


def try_kernel(kit: Path, seconds: float = TRIAL_SECONDS_MAX) -> str | None:
    """Boot the kit's kernel in a jail, and say what went wrong."""
    with ExitStack() as handles:
        jail = handles.enter_context(closing(Jail(kit, qemu.Qemu.devices)))
        handles.callback(os.close, net_fd := new_namespace())
        handles.callback(os.close, console_fd := open_console())
        pid = jail.spawn(qemu.trial_command(), net_fd=net_fd, output_fd=console_fd, fds=())
        process = handles.enter_context(closing(Process(pid)))
        if not process.ends_within(seconds):
            process.kill()
            process.ends_within(_KILL_SECONDS_MAX)
            return f"a guest on {_DEVICE} did not boot within {seconds:g} s"
        said = read_console(console_fd)
    return None if _BOOTED in said else f"a guest on {_DEVICE} did not boot: {said[-300:]}"
