"""What this host runs guests on, and whose snapshots it can continue."""

from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import msgspec
import structlog
from msgspec.structs import replace

from agentenv.errors import AgentEnvError, Conflict, Invalid
from agentenv.model import Accelerator, Cpu, CpuModel, Snapshot, VmmName
from agentenv.vmm import cpu, kvm
from agentenv.vmm.driver import Vmm
from agentenv.vmm.firecracker import Firecracker
from agentenv.vmm.qemu import Qemu

DRIVERS: dict[VmmName, type[Vmm]] = {"qemu": Qemu, "firecracker": Firecracker}

log = structlog.get_logger()


class Wishes(Protocol):
    """The operator's, from `[machine]`."""

    @property
    def accelerator(self) -> Accelerator | Literal["auto"]: ...
    @property
    def cpu_baseline(self) -> CpuModel: ...
    @property
    def vmm(self) -> VmmName: ...


class Verdict(NamedTuple):
    accelerator: Accelerator | None  # None if the wishes cannot be met.
    summary: str
    remedy: str = ""


class Platform(msgspec.Struct, frozen=True):
    """What a guest that boots here gets. One that continues from a snapshot keeps the kit, VMM and CPU that it had."""

    kit: str
    vmm: VmmName
    accelerator: Accelerator
    cpu: Cpu
    host_cpu: Cpu

    @property
    def key(self) -> tuple[object, ...]:
        """Equal on hosts whose new guests are alike. The kit stands for its VMM."""
        return (self.kit, self.accelerator) if self.accelerator == "tcg" else (self.kit, self.accelerator, self.cpu)

    def is_own(self, snapshot: Snapshot) -> bool:
        """Whether its guest is as one that boots here."""
        return (snapshot.kit, snapshot.accelerator, snapshot.cpu) == (self.kit, self.accelerator, self.cpu)

    def obstacle(self, snapshot: Snapshot) -> str | None:
        """Why its memory is of no use here, to follow "the snapshot"."""
        if snapshot.accelerator != self.accelerator:
            return f"was made with {snapshot.accelerator}, and this host runs {self.accelerator}"
        if snapshot.vmm == "firecracker" and self.accelerator != "kvm":
            return "was made with Firecracker, which needs kvm"
        return cpu.shortfall(self.host_cpu, snapshot.cpu)

    def take_on(self, snapshot: Snapshot) -> Snapshot:
        """The snapshot as it is once its guest runs here. Raises Conflict if it cannot."""
        if not snapshot.memory:  # A disk alone boots on whatever this host has.
            return replace(
                snapshot, kit=self.kit, vmm=self.vmm, accelerator=self.accelerator, cpu=self.cpu, mounted=None
            )
        if obstacle := self.obstacle(snapshot):
            raise Conflict(f"the snapshot {obstacle}; only its disk can be used here, with memory=false")
        if self.accelerator == "kvm" and snapshot.cpu.model == "host":  # Programs that start now may use all of it.
            return replace(snapshot, cpu=self.host_cpu)
        return snapshot


def choose_platform(wishes: Wishes, kits: Path, kit: str) -> Platform:
    """Blocks. Raises Invalid if the host cannot do as the operator wishes."""
    verdict = _judge(wishes, kits / kit)
    if verdict.accelerator is None:
        raise Invalid(f"{verdict.summary}; {verdict.remedy}")
    if verdict.remedy:
        log.info(verdict.summary, remedy=verdict.remedy)
    host = cpu.host_cpu()
    seen = cpu.as_model(host, wishes.cpu_baseline) if verdict.accelerator == "kvm" else Cpu()
    return Platform(kit, wishes.vmm, verdict.accelerator, seen, host)


def examine(wishes: Wishes, kits: Path) -> Verdict:
    """What a server would choose, going by any kit that `kits` has. Blocks, for a bounded time."""
    try:
        return _judge(wishes, next((found.parent.resolve() for found in kits.glob("*/kit.json")), None))
    except (OSError, AgentEnvError) as error:
        return Verdict(None, f"KVM could not be tried: {error}", "run this as root")


def _judge(wishes: Wishes, kit: Path | None) -> Verdict:
    baseline, on_firecracker = wishes.cpu_baseline, wishes.vmm == "firecracker"
    if on_firecracker and wishes.accelerator == "tcg":
        return Verdict(None, "Firecracker cannot emulate", 'set machine.vmm to "qemu" or machine.accelerator to "kvm"')
    if on_firecracker and baseline != "host":
        return Verdict(None, "machine.cpu_baseline works only with QEMU", 'set it to "host", or machine.vmm to "qemu"')
    if wishes.accelerator == "tcg":
        return Verdict("tcg", "QEMU emulates, as machine.accelerator says")
    if obstacle := kvm.obstacle(kit):
        if on_firecracker or wishes.accelerator == "kvm":
            wish = 'machine.vmm is "firecracker", which needs KVM' if on_firecracker else 'machine.accelerator is "kvm"'
            return Verdict(None, f"{wish}, but {obstacle.cause}", obstacle.remedy)
        return Verdict("tcg", f"QEMU emulates, since {obstacle.cause}", obstacle.remedy)
    host = cpu.host_cpu()
    if shortfall := cpu.shortfall(host, cpu.as_model(host, baseline)):
        return Verdict(None, f'machine.cpu_baseline "{baseline}" {shortfall}', "choose a lower one")
    return Verdict("kvm", f"{'Firecracker' if on_firecracker else 'QEMU'} runs on KVM, with the {baseline} CPU")
