"""Debian's fio."""

from agentenv.vmm import debian
from tests.prepared import DEPS, building


def download():
    with building("download"):
        return debian.unpacked(DEPS, "fio", ["fio"])


def command(**options):
    loader, option, libraries, fio = debian.program(download(), "/usr/bin/fio")
    return [
        loader,
        option,
        f"{libraries}:{libraries}/ceph",
        fio,
        *(f"--{key}={value}" for key, value in options.items()),
    ]
