"""What the benchmarks run on."""

import os
import platform

import psutil

from agentenv.storage.choice import StorageConfig, choose_transport
from agentenv.storage.objects import Directory
from agentenv.storage.repository import Repository
from agentenv.vmm.cpu import cpuinfo
from tests.prepared import prepared_store


def accelerator():
    """The one that a server chose here, and so the one for the references."""
    store = prepared_store()
    _, snapshots = Repository(Directory(store), store / "kits", shared=True).load({})
    return next(iter(snapshots.values())).accelerator


def describe():
    guests = {"kvm": "guests on KVM (`kvm`)", "tcg": "emulated guests (`tcg`)"}[accelerator()]
    return (
        f"{os.cpu_count()} cores of {cpuinfo('model name')} with {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"Linux {platform.release()} and Python {platform.python_version()}; "
        f"{guests}, with disks on `{choose_transport(StorageConfig())}`"
    )
