"""The kit: the VMM's jail root, holding the guest kernel, an initrd and the tools drive with the agent.

A kit is named by its content and never changes. A snapshot names its kit, so an upgrade strands none.
"""

import hashlib
import lzma
import shutil
import tempfile
from pathlib import Path

import msgspec
import structlog

import agentenv
from agentenv.errors import Conflict, Damaged
from agentenv.files import creating, link_or_copy
from agentenv.guest import wire
from agentenv.guest.tools import BUSYBOX, MODPROBE, SHELL
from agentenv.guest.tools import TOOLS as TOOLS_IN_GUEST
from agentenv.vmm import debian
from agentenv.vmm.debian import run

# Of `qemu.machine_arguments`. To change those, raise this and keep the old arguments for the kits that have it.
HARDWARE_VERSION = 1

# Paths inside the jail.
QEMU = "/usr/bin/qemu-system-x86_64"
FIRECRACKER = "/firecracker"  # Only in the kits that are made for it.
KERNEL, INITRD, TOOLS = "/vmlinux", "/initrd", "/tools.ext4"

_VMM_PACKAGES = ["qemu-system-x86"]
_KERNEL_PACKAGES = ["linux-image-cloud-amd64"]
_TOOLS_PACKAGES = ["python3-minimal", "libpython3-stdlib", "python3-msgspec", "busybox-static", "e2fsprogs", "kmod"]
_BOOT_MODULES = ["virtio_mmio", "virtio_blk", "failover", "net_failover", "virtio_net"]
_FIRECRACKER_MODULES = ["vsock", "vmw_vsock_virtio_transport_common", "vmw_vsock_virtio_transport", "virtio_balloon"]
_UNUSED = shutil.ignore_patterns("doc", "man", "locale", "qemu-system-i386", "*-microvm", "dev", "var")
_INIT = f"""#!/busybox sh
set -e
/busybox mkdir -p /dev /tools
/busybox mount -t devtmpfs dev /dev
for module in {" ".join(_BOOT_MODULES)}; do /busybox insmod /$module.ko; done
[ "$agent_port" != vsock ] || for module in {" ".join(_FIRECRACKER_MODULES)}; do /busybox insmod /$module.ko; done
/busybox mount -t ext4 -o ro /dev/vda /tools
/busybox mount --move /dev /tools/dev
exec /busybox switch_root /tools /usr/bin/python3 -I -m agentenv.guest
"""
# The kernel runs this in the user's root, so it names its own loader, libraries and settings.
_MODPROBE = f"""#!{TOOLS_IN_GUEST}{BUSYBOX} sh
libraries={TOOLS_IN_GUEST}/usr/lib/x86_64-linux-gnu
exec $libraries/ld-linux-x86-64.so.2 --library-path $libraries --argv0 modprobe {TOOLS_IN_GUEST}/usr/bin/kmod \\
    --dirname {TOOLS_IN_GUEST} --config /dev/null "$@"
"""
_SOURCE = Path(agentenv.__file__).parent

log = structlog.get_logger()


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    version: int = 1
    wire_version: int
    hardware_version: int
    kernel: str


def require_supported(kit: Path) -> None:
    """A snapshot holds a running guest, which works only with the devices and the protocol that it had."""
    try:
        found = msgspec.json.decode((kit / "kit.json").read_bytes(), type=Manifest)
    except (OSError, msgspec.DecodeError) as error:
        raise Damaged(f"the kit {kit.name} is missing from the repository, or damaged: {error}") from None
    if (found.version, found.wire_version, found.hardware_version) != (1, wire.VERSION, HARDWARE_VERSION):
        raise Conflict(f"the snapshot's kit {kit.name} is from a newer release; upgrade, or connect with memory=false")


def recipe(firecracker: Path | None = None) -> str:
    """A digest of what this release puts into a kit."""
    digest = hashlib.sha256()
    for source in (Path(__file__), *_agent_sources(), *filter(None, [firecracker])):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def ensure_kit(kits: Path, deps: Path, firecracker: Path | None = None) -> str:
    """Return the id of this release's kit, building it first if `kits` lacks it. Blocks."""
    current = kits / f"for-{recipe(firecracker)}"
    if not current.exists():
        kits.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=kits, suffix=".tmp") as workspace:
            if firecracker:
                root, kit_id = _with_firecracker(Path(workspace), kits / ensure_kit(kits, deps), firecracker)
            else:
                root = _assemble(Path(workspace), deps)
                kit_id = _content_digest(root)
            if not (kits / kit_id).exists():
                root.rename(kits / kit_id)
        run("sync", "--file-system", kits)
        with creating(current) as link:
            link.symlink_to(kit_id)
    return current.readlink().name


def download(deps: Path) -> tuple[Path, Path, Path]:
    return (
        debian.unpacked(deps, "vmm", _VMM_PACKAGES),
        debian.unpacked(deps, "kernel", _KERNEL_PACKAGES),
        debian.unpacked(deps, "tools", _TOOLS_PACKAGES),
    )


def _agent_sources() -> list[Path]:
    return [_SOURCE / "__init__.py", _SOURCE / "linux.py", *sorted((_SOURCE / "guest").glob("*.py"))]


def _assemble(workspace: Path, deps: Path) -> Path:
    vmm, kernel, tools = download(deps)
    log.info("building the kit")
    (modules,) = (kernel / "usr/lib/modules").iterdir()

    root = _linked_tree(vmm, workspace / "root", mount_points=["dev", "proc"])
    (root / KERNEL[1:]).write_bytes(_elf_of(kernel / "boot" / f"vmlinuz-{modules.name}"))
    (root / INITRD[1:]).write_bytes(_initrd(workspace / "initrd", tools, modules))
    _make_tools_drive(workspace / "tools", tools, modules, root / TOOLS[1:])
    (root / "kit.json").write_bytes(
        msgspec.json.encode(Manifest(wire_version=wire.VERSION, hardware_version=HARDWARE_VERSION, kernel=modules.name))
    )
    for name in (KERNEL, INITRD, TOOLS):
        (root / name[1:]).chmod(0o444)
    return root


def _with_firecracker(workspace: Path, plain: Path, binary: Path) -> tuple[Path, str]:
    """The same files and one more. QEMU stays, since it is what tries KVM out."""
    root, content = workspace / "root", binary.read_bytes()
    shutil.copytree(plain, root, symlinks=True, copy_function=link_or_copy)
    (root / FIRECRACKER[1:]).write_bytes(content)
    (root / FIRECRACKER[1:]).chmod(0o555)
    return root, hashlib.sha256(plain.name.encode() + content).hexdigest()[:32]


def _linked_tree(source: Path, target: Path, mount_points: list[str]) -> Path:
    shutil.copytree(source, target, symlinks=True, ignore=_UNUSED, copy_function=link_or_copy)
    target.chmod(0o755)
    for name in mount_points:
        (target / name).mkdir()
    return target


def _elf_of(bzimage: Path) -> bytes:
    """The kernel inside a bzImage. QEMU starts it directly, which saves the guest unpacking it."""
    image = bzimage.read_bytes()
    # The x86 boot protocol: setup sectors at 0x1F1, then the payload's offset and length at 0x248.
    start = (image[0x1F1] + 1) * 512 + int.from_bytes(image[0x248:0x24C], "little")
    length = int.from_bytes(image[0x24C:0x250], "little") - 4  # The unpacked size trails the stream.
    return run("zstd", "--decompress", "--stdout", stdin=image[start : start + length])


def _initrd(tree: Path, tools: Path, modules: Path) -> bytes:
    tree.mkdir()
    shutil.copy(tools / "usr/bin/busybox", tree)
    for name in (*_BOOT_MODULES, *_FIRECRACKER_MODULES):
        (packed,) = modules.rglob(f"{name}.ko.xz")
        (tree / f"{name}.ko").write_bytes(lzma.decompress(packed.read_bytes()))
    (tree / "init").write_text(_INIT)
    (tree / "init").chmod(0o755)
    names = "\n".join(path.name for path in tree.iterdir())
    return run(tree / "busybox", "cpio", "-o", "-H", "newc", stdin=names.encode(), cwd=tree)


def _make_tools_drive(tree: Path, tools: Path, modules: Path, drive: Path) -> None:
    _linked_tree(tools, tree, mount_points=["dev", "proc", "sys", "mnt"])
    shutil.copytree(modules, tree / "usr/lib/modules" / modules.name, symlinks=True, copy_function=link_or_copy)
    run("chroot", tree, "/usr/sbin/depmod", modules.name)
    shell, modprobe = tree / SHELL[1:], tree / MODPROBE[1:]
    shell.parent.mkdir(parents=True)
    shell.hardlink_to(tree / BUSYBOX[1:])
    modprobe.write_text(_MODPROBE)
    for path in (shell.parent.parent, shell.parent, modprobe):
        path.chmod(0o755)
    for source in _agent_sources():
        target = tree / "usr/lib/python3/dist-packages/agentenv" / source.relative_to(_SOURCE)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)
    # Importing the agent here compiles just the modules it needs, which would take a guest seconds.
    importer = "import pkgutil, runpy, agentenv.guest as g\nfor m in pkgutil.iter_modules(g.__path__):\n"
    importer += " m.name == '__main__' or __import__('agentenv.guest.' + m.name)"
    run("chroot", tree, "/usr/bin/python3", "-I", "-c", importer)
    size_kib = int(run("du", "-sk", tree).split()[0]) * 5 // 4 + 8192
    run("mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", "-b", "4096", "-d", tree, drive, f"{size_kib}k")


def _content_digest(root: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(root.rglob("*")):
        digest.update(bytes(path.relative_to(root)) + b"\0")
        if path.is_symlink():
            digest.update(bytes(path.readlink()))
        elif path.is_file():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]
