"""`aenv-server doctor`: what a server would use on this host, and how to mend what it lacks.

Each check calls what the server calls, in a scratch namespace or group where that would leave a trace.
"""

import os
import resource
import shutil
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from agentenv import linux
from agentenv.config import Config
from agentenv.errors import AgentEnvError
from agentenv.net import nftables
from agentenv.net.access import Access, Walls
from agentenv.net.firewall import slot_table
from agentenv.net.host import Host
from agentenv.net.policy import Policy
from agentenv.net.slot import create_slot, inside, new_namespace
from agentenv.storage import fuse_kernel
from agentenv.storage.choice import choose_transport, why_not_ublk
from agentenv.storage.database import free_bytes
from agentenv.vmm import cgroups, platform

CAN_RUN, CANNOT_RUN, CANNOT_TELL = 0, 1, 3  # Exit statuses. 2 is argparse's.
DESCRIPTORS_PER_SANDBOX = 16  # Its own, and a few connections to it.
SANDBOX_MIB = 64  # What a lightly used clone takes, to tell how many this host could hold.
ROOMY_DISK_GIB = 20
INOTIFY_WATCHES_MIN = 8192

_PROGRAMS = {
    "mke2fs": "e2fsprogs",
    "mmdebstrap": "mmdebstrap",
    "nft": "nftables",
    "nsenter": "util-linux",
    "prlimit": "util-linux",
    "tar": "tar",
    "unshare": "util-linux",
    "zstd": "zstd",
}
_IN_A_CONTAINER = "a container must be privileged"


class Finding(NamedTuple):
    grade: Literal["ok", "warn", "fail", "unknown"]
    text: str
    remedy: str = ""


class Check(NamedTuple):
    look: Callable[[Config], Finding]
    remedy: str = ""  # For when it raises.
    needs_root: bool = False


_NOT_ROOT = Finding("unknown", "only root can try it")


def run(config: Config) -> int:
    """Prints a line for each check as it ends, and returns the exit status."""
    grades = set()
    for name, check in CHECKS.items():
        finding = _find(check, config)
        grades.add(finding.grade)
        print(f"{finding.grade:<8}{name:<13}{finding.text}", flush=True)
        if finding.remedy:
            print(f"{'':<21}fix: {finding.remedy}")
    if "fail" in grades:
        print("\nThe server cannot run here until each `fail` is mended.")
        return CANNOT_RUN
    if "unknown" in grades:
        print("\nNothing is wrong so far. The server runs as root, so run this with sudo to check the rest.")
        return CANNOT_TELL
    print("\nThe server can run here" + (", but each `warn` has a price." if "warn" in grades else "."))
    return CAN_RUN


def _find(check: Check, config: Config) -> Finding:
    if check.needs_root and not _is_root():
        return _NOT_ROOT
    try:
        return check.look(config)
    except Exception as error:  # Whatever a strange host throws is a finding, and the other checks still matter.
        if isinstance(error, PermissionError) and not _is_root():
            return _NOT_ROOT
        said = str(error) if isinstance(error, AgentEnvError | OSError) else repr(error)
        return Finding("fail", " ".join(said.split()), check.remedy)


def _is_root() -> bool:
    return os.geteuid() == 0


def _accelerator(config: Config) -> Finding:
    store = config.home if config.oss else config.path(config.backend.posix_fs.snapshot_store)
    # Without a kit no guest is tried, and trying one needs root.
    kits = store / "kits" if _is_root() else Path(os.devnull)
    verdict = platform.examine(config.machine, kits)
    if verdict.accelerator is None:
        return Finding("fail", verdict.summary, verdict.remedy)
    if verdict.accelerator == "tcg":
        return Finding("warn", f"{verdict.summary}; that is about 10 times slower than KVM", verdict.remedy)
    if any(kits.glob("*/kit.json")):
        return Finding("ok", verdict.summary)
    return Finding("ok" if _is_root() else "unknown", f"{verdict.summary}, if a trial guest boots at the first start")


def _ublk(config: Config) -> Finding:
    if choose_transport(config.storage) == "ublk":
        return Finding("ok", "disks are served through ublk")
    if config.storage.transport == "fuse":
        return Finding("ok", "disks are served through FUSE, as storage.transport says")
    return Finding(
        "warn", f"disks are served through FUSE, since {why_not_ublk(config.storage)}", CHECKS["ublk"].remedy
    )


def _fuse(_: Config) -> Finding:
    connection, root, can_resend = fuse_kernel.mount()
    os.close(root)
    os.close(connection)
    if timeouts := fuse_kernel.request_timeouts():
        remedy = "sysctl -w " + " ".join(f"{name}=0" for name in timeouts)
        return Finding("warn", "if one request waits long for a registry or for room, all FUSE disks fail", remedy)
    return Finding("ok", "it mounts" + (", and the kernel can resend a dead daemon's requests" if can_resend else ""))


def _cgroups(_: Config) -> Finding:
    cgroups.Cgroups(f"aenv-doctor-{os.getpid()}").remove()
    return Finding("ok", f"version {cgroups.version()} limits each VM's CPU, memory and threads")


def _nftables(config: Config) -> Finding:
    walls = Walls(config.network)
    host = Host(config.home, config.network.internal.veth_cidr, walls)
    with ExitStack() as undo:
        undo.callback(os.close, scratch_host := new_namespace())
        undo.enter_context(inside(scratch_host))
        slot = undo.enter_context(closing(create_slot()))
        host.set_up()
        undo.enter_context(closing(nftables.Loader())).load(slot_table(Access(Policy(), walls), 0), slot.net_fd)
        host.connect(slot)
    return Finding("ok", "the host's rules and a sandbox's load, with a tap and a veth")


def _programs(_: Config) -> Finding:
    path = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"
    if missing := [program for program in _PROGRAMS if not shutil.which(program, path=path)]:
        packages = " ".join(sorted({_PROGRAMS[each] for each in missing}))
        return Finding("fail", f"missing: {', '.join(missing)}", f"apt-get install {packages}")
    return Finding("ok", ", ".join(_PROGRAMS))


def _descriptors(_: Config) -> Finding:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # The server raises its soft limit to this.
    sandboxes, fit_in_memory = limit // DESCRIPTORS_PER_SANDBOX, (psutil.virtual_memory().total >> 20) // SANDBOX_MIB
    text = f"this process may have {limit}, enough for about {sandboxes} running sandboxes"
    if sandboxes >= fit_in_memory:
        return Finding("ok", text)
    remedy = "start the server after `ulimit -Hn 1048576`; the systemd unit already sets that"
    return Finding("warn", f"{text}, while memory could hold {fit_in_memory}", remedy)


def _inotify(_: Config) -> Finding:
    """Guests have their own kernels and limits. On the host, udev and systemd watch each new device and cgroup."""
    instances, watches = (
        int(Path(f"/proc/sys/fs/inotify/max_user_{each}").read_text()) for each in ("instances", "watches")
    )
    text = f"a user may have {instances} instances and {watches} watches"
    remedy = "sysctl -w fs.inotify.max_user_instances=8192 fs.inotify.max_user_watches=524288"
    if (fd := linux.libc.inotify_init1(os.O_CLOEXEC)) < 0:
        return Finding("warn", f"{text}, and no instance is left", remedy)
    os.close(fd)
    if watches < INOTIFY_WATCHES_MIN:
        return Finding("warn", f"{text}, too few for udev and systemd to follow many VMs", remedy)
    return Finding("ok", f"{text}; the server itself needs none")


def _disk(config: Config) -> Finding:
    home = config.home
    there = _nearest(home)
    if not there.is_dir():
        return Finding("fail", f"{there} is not a directory", CHECKS["disk"].remedy)
    mounts = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    kind = next((mounts[each] for each in (there, *there.parents) if each in mounts), "an unknown file system")
    free = free_bytes(there)
    text = f"{home} has {free / 2**30:.1f} GiB free, on {kind}"
    if os.statvfs(there).f_flag & os.ST_RDONLY:
        return Finding("fail", f"{home} is on a read-only file system", CHECKS["disk"].remedy)
    if os.statvfs(_nearest(deps := config.path(config.deps_path))).f_flag & os.ST_NOEXEC:
        remedy = "mount it without that, or set deps_path (AENV_DEPS_PATH) to a directory elsewhere"
        return Finding("fail", f"{deps} is on a noexec mount, and set-up runs programs from there", remedy)
    if free >> 20 < config.snapshot.min_free_mb:
        return Finding("fail", f"{text}, which is less than snapshot.min_free_mb", CHECKS["disk"].remedy)
    if kind in ("tmpfs", "ramfs"):
        return Finding("warn", f"{text}, so a reboot loses paused sandboxes and templates", CHECKS["disk"].remedy)
    if free >> 30 < ROOMY_DISK_GIB:
        return Finding("warn", f"{text}, which images and snapshots soon fill", CHECKS["disk"].remedy)
    return Finding("ok", text)


def _nearest(path: Path) -> Path:
    """What there is of it so far."""
    return next(each for each in (path, *path.parents) if each.exists())


CHECKS = {
    "accelerator": Check(_accelerator),
    "ublk": Check(
        _ublk,
        "use Linux 6.5 or later with the module ublk_drv (Ubuntu: linux-modules-extra), and allow io_uring; "
        "for a container, see docs/storage.md",
        needs_root=True,
    ),
    "FUSE": Check(_fuse, f"run `modprobe fuse`; {_IN_A_CONTAINER}", needs_root=True),
    "cgroups": Check(_cgroups, "mount /sys/fs/cgroup writable, with cpu, memory and pids", needs_root=True),
    "nftables": Check(
        _nftables, f"install nftables, and run `modprobe -a nf_tables tun veth`; {_IN_A_CONTAINER}", True
    ),
    "programs": Check(_programs),
    "descriptors": Check(_descriptors),
    "inotify": Check(_inotify, "mount /proc, on a kernel with CONFIG_INOTIFY_USER"),
    "disk": Check(_disk, "free some space, or set home_path (AENV_HOME_PATH) to a directory on a larger disk"),
}
