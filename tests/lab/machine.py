"""The lab's hardware and what it is shown of the outside. As a program, this becomes its QEMU."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from agentenv import linux
from agentenv.config import MachineConfig
from agentenv.files import creating, link_or_copy
from agentenv.vmm import base_image, debian, kit
from agentenv.vmm.stock_disk import disk_layer
from tests.lab.messages import CHECKOUT_TAG, OUTSIDE, PORTS, SYSTEM_TAG
from tests.prepared import CACHE, DEPS, ROOT, building, kit_path

STATE = CACHE / "lab"
CPUS = int(os.environ.get("LAB_CPUS", "2"))
MEMORY_MIB = int(os.environ.get("LAB_MEMORY_MIB", "4096"))
DISK_GIB = 64  # Sparse.
_KERNEL_ARGUMENTS = (
    "console=ttyS0 quiet panic=-1 no_timer_check tsc=reliable cryptomgr.notests nowatchdog mitigations=off norandmaps "
    f"init_on_alloc=0 rootfstype=virtiofs root={SYSTEM_TAG} ro init=/init"
)


def download():
    with building("download"):
        return debian.unpacked(DEPS, "lab", ["virtiofsd"])


def passed_variables():
    return {name: value for name, value in os.environ.items() if name.startswith("AENV_TEST_")}


def _modules(kernel):
    """A tree for `modprobe --dirname`."""
    (source,) = (kernel / "usr/lib/modules").iterdir()
    tree = STATE / f"modules-{source.name}"
    if not tree.exists():
        with creating(tree) as scratch:
            shutil.copytree(source, scratch / "lib/modules" / source.name, symlinks=True, copy_function=link_or_copy)
            (scratch / "usr").symlink_to(".")
            debian.run(*debian.program(kernel, "/usr/sbin/depmod"), "--basedir", scratch, source.name)
    return tree


def often_linked():
    """The kit and the base template's disk, which every store and home links to."""
    return kit_path(), disk_layer(base_image.base_tree(DEPS), MachineConfig().disk_size_mib)


def remove_disks():
    for disk in STATE.glob("disk*"):
        disk.unlink()


def _disk():
    """It starts with what the lab would be slow to copy. So a new kit, which outdates its stores, gets a new disk."""
    built, layer = often_linked()
    disk = STATE / f"disk-{built.name}"
    if not disk.exists():
        remove_disks()
        with creating(disk) as scratch, tempfile.TemporaryDirectory(dir=STATE) as tree:
            shutil.copytree(built, Path(tree, "cache/kits", built.name), symlinks=True, copy_function=link_or_copy)
            Path(tree, "cache/deps").mkdir()
            link_or_copy(layer, Path(tree, "cache/deps", layer.name))
            os.chmod(tree, 0o755)
            debian.run(
                "mke2fs", "-q", "-t", "ext4", "-E", "assume_storage_prezeroed=1", "-d", tree, scratch, f"{DISK_GIB}g"
            )
    return disk


def _make_system(shares, kernel):
    """A read-only tree with just these directories of the outside, each at its own path."""
    system = STATE / "shown"
    system.mkdir(exist_ok=True)
    linux.mount("system", str(system), "tmpfs", options="mode=755")
    for name in ("dev", "mnt"):
        (system / name).mkdir()
    for link in (Path(name) for name in ("/bin", "/sbin", "/lib", "/lib64") if os.path.islink(name)):
        (system / link.name).symlink_to(link.readlink())
    start = [sys.executable, "-B", "-m", "tests.lab.init", *shares]
    modprobe = [*debian.program(Path(f"{OUTSIDE}{kernel}"), "/usr/sbin/modprobe"), "--config=/dev/null"]
    for name, command in (("init", start), ("modprobe", [*modprobe, f"--dirname={OUTSIDE}{_modules(kernel)}"])):
        first = f"cd {shlex.quote(str(ROOT))}\n" if name == "init" else ""
        last = "" if name == "init" else ' "$@"'
        (system / name).write_text(f"#!/bin/sh\n{first}exec {shlex.join(command)}{last}\n")
        (system / name).chmod(0o755)
    for share in shares:
        (target := system / share[1:]).mkdir(parents=True, exist_ok=True)
        linux.mount(share, str(target), flags=linux.MS_BIND)
        linux.mount("none", str(target), flags=linux.MS_REMOUNT | linux.MS_BIND | linux.MS_RDONLY)
    return system


def _serve(tag, directory, *options):
    """Start a file server, which ends with QEMU. Returns QEMU's arguments for it."""
    Path(tag).unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(tag)
        listener.listen()
        server = [
            *debian.program(download(), "/usr/libexec/virtiofsd"),
            f"--fd={listener.fileno()}",
            "--log-level=warn",
        ]
        server += [f"--shared-dir={directory}", "--sandbox=chroot", "--inode-file-handles=prefer", *options]
        subprocess.Popen(server, pass_fds=[listener.fileno()])
    return ["-chardev", f"socket,id={tag},path={tag}", "-device", f"vhost-user-fs-pci,chardev={tag},tag={tag}"]


def main():
    vmm, kernel, _ = (tree.resolve() for tree in kit.download(DEPS))
    kernel = Path(os.environ.get("LAB_KERNEL", kernel)).resolve()
    wanted = ["/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64", sys.base_prefix, sys.prefix, ROOT, DEPS, kernel]
    wanted += [path if os.path.isdir(path) else os.path.dirname(path) for path in passed_variables().values()]
    shares = sorted({os.path.realpath(path) for path in wanted if os.path.isdir(path)})
    linux.unshare(linux.CLONE_NEWNS | linux.CLONE_NEWNET)
    linux.mount("none", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
    os.chdir(STATE)  # A socket's whole path may be too long.
    image, *_ = *kernel.glob("boot/vmlinuz-*"), *kernel.glob("usr/lib/modules/*/vmlinuz")
    command = [
        *debian.program(vmm, kit.QEMU), "-L", vmm / "usr/share/qemu", "-L", vmm / "usr/share/seabios",
        "-M", "q35,memory-backend=m", "-object", f"memory-backend-memfd,id=m,size={MEMORY_MIB}M,share=on",
        # Offered "fast" string instructions, a guest copies byte by byte, which is the slowest thing to emulate.
        "-accel", "tcg,tb-size=512", "-cpu", "max,erms=off,fsrm=off,la57=off", "-smp", CPUS, "-m", f"{MEMORY_MIB}M",
        "-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio",
        "-kernel", image, "-append", f"{_KERNEL_ARGUMENTS} tsc_early_khz={_tsc_khz()}",
        "-drive", f"id=disk,if=none,format=raw,cache=unsafe,discard=unmap,file={_disk().name}",
        "-device", "nvme,drive=disk,serial=lab", "-device", "virtio-serial-pci",
        *_serve(SYSTEM_TAG, _make_system(shares, kernel), "--cache=always", "--no-announce-submounts"),
        *_serve(CHECKOUT_TAG, ROOT, "--cache=auto"),
    ]  # fmt: skip
    for number in range(1, PORTS + 1):
        command += ["-chardev", f"socket,id=port{number},path=port{number},server=on,wait=off"]
        command += ["-device", f"virtserialport,chardev=port{number},nr={number}"]
    os.execv(command[0], [str(word) for word in command])


def _tsc_khz():
    """A kernel that calibrates its clock on a busy host fails. BogoMIPS is twice the TSC's rate in MHz."""
    return round(float(Path("/proc/cpuinfo").read_text().partition("bogomips")[2].split()[1]) * 500)


if __name__ == "__main__":
    main()
