"""The VMMs that this host can run, and servers that use them."""

import os
from pathlib import Path

import pytest

from agentenv.vmm import kvm
from tests.prepared import ROOT, prepared_store
from tests.running_server import running_server

FIRECRACKER = os.environ.get("AENV_TEST_FIRECRACKER")

_NO_KVM = kvm.obstacle(None)
needs_kvm = pytest.mark.skipif(bool(_NO_KVM), reason=f"needs KVM, but {_NO_KVM and _NO_KVM.cause}: run it in the lab")
needs_firecracker = pytest.mark.skipif(
    not (FIRECRACKER and Path(FIRECRACKER).exists()), reason="AENV_TEST_FIRECRACKER does not name a Firecracker binary"
)
EVERY_VMM = ["qemu", pytest.param("firecracker", marks=[needs_kvm, needs_firecracker])]


def server_on(vmm, config=""):
    """QEMU emulates unless the host has KVM."""
    if vmm == "qemu":
        return running_server(config)
    machine = f'[machine]\nvmm = "firecracker"\nfirecracker_path = "{FIRECRACKER}"\n'
    store = prepared_store("firecracker", machine, [Path(FIRECRACKER), ROOT / "agentenv/vmm/firecracker.py"])
    return running_server(machine + config, store)
