"""Debian's Podman and musl, as layers."""

from agentenv.vmm import debian
from tests.prepared import DEPS, building
from tests.registry import member, tar_of


def podman_tree():
    """A minimal Debian, with Debian's own /etc/profile and `modprobe`."""
    return debian.installed(
        DEPS, "podman", ["podman", "crun", "netavark", "nftables", "kmod"], "rm -r /usr/libexec/podman/quadlet"
    )


def musl_layer():
    """The library is also a program, which says its version."""
    library = debian.unpacked(DEPS, "musl", ["musl"]) / "usr/lib/x86_64-linux-musl/libc.so"
    return tar_of([member("lib/"), member("lib/ld-musl-x86_64.so.1", library.read_bytes(), mode=0o755)])


def download():
    with building("download"):
        podman_tree()
        musl_layer()
