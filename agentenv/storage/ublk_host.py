"""What one home's ublk devices leave on the host, all of which outlives its processes, and how that is removed.

The kernel marks each device with the home's number. A directory in /dev that only root may enter has a node for each
device that is ready: `ID.NODE` for the one that serves a device of the engine, and `ID.spare` for a spare.
"""

import hashlib
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from agentenv.storage import protocol, ublk_kernel, ublk_probe
from agentenv.storage.ublk_kernel import Control, controlling

COMMANDS_AT_ONCE_MAX = 16  # They mostly wait for the kernel's grace periods.

_UDEV = Path("/run/udev")
# Or udev would read what guests have written, and act on a RAID or LVM signature there. The rules of bcache, which
# Ubuntu installs, probe whatever blkid has not, and heed only the device mapper's flag.
_UDEV_RULE = (
    f'KERNEL=="ublkb{ublk_kernel.ID_PATTERN}", ENV{{UDEV_DISABLE_PERSISTENT_STORAGE_RULES_FLAG}}="1", '
    'ENV{DM_UDEV_DISABLE_OTHER_RULES_FLAG}="1", ENV{UDISKS_IGNORE}="1", ENV{SYSTEMD_READY}="0", OPTIONS:="nowatch"\n'
)


class Host:
    def __init__(self, home: Path) -> None:
        # Not by its path, which servers in two containers may share, nor by its content, which a copy of it would.
        lock = (protocol.devices_directory(home) / protocol.LOCK).stat()
        self.owner = int.from_bytes(hashlib.sha256(f"{lock.st_dev} {lock.st_ino}".encode()).digest()[:8])
        self.directory = Path(f"/dev/aenv-{self.owner:016x}")
        self._udev_rule = _UDEV / f"rules.d/10-{self.directory.name}.rules"

    def prepare(self) -> None:
        self.directory.mkdir(mode=0o700, exist_ok=True)
        if _UDEV.is_dir() and not (self._udev_rule.exists() and self._udev_rule.read_text() == _UDEV_RULE):
            self._udev_rule.parent.mkdir(exist_ok=True)
            self._udev_rule.write_text(_UDEV_RULE)
            ublk_probe.try_to_run("udevadm", "control", "--reload")  # By itself it looks only every 3 s.

    def owned(self) -> list[int]:
        if not (candidates := ublk_kernel.ids()):
            return []
        with controlling() as control:
            return [id_ for id_ in candidates if control.owner(id_) == self.owner]

    def path(self, id_: int, node: int | None) -> Path:
        return self.directory / f"{id_}.{node or 'spare'}"

    def bindings(self) -> dict[int, int]:
        """The engine's node for each id that has one."""
        names = (name.partition(".") for name in os.listdir(self.directory))
        return {int(id_): int(node) for id_, _, node in names if node.isdigit()}

    def open_requests(self, control: Control, id_: int) -> int:
        """Its character device. In a container, the kernel's own nodes do not appear."""
        path = self.directory / f"{id_}.requests"
        path.unlink(missing_ok=True)
        os.mknod(path, stat.S_IFCHR | 0o600, control.numbers(id_).character)
        try:
            return os.open(path, os.O_RDWR)
        finally:
            path.unlink()

    def add_spare(self, control: Control, id_: int, *, writable: bool) -> None:
        """Anyone may open the node who can reach it, which a jailed VMM can only through a descriptor it was given."""
        os.mknod(path := self.path(id_, None), stat.S_IFBLK, control.numbers(id_).block)
        path.chmod(0o666 if writable else 0o444)

    def revoke(self, id_: int | str) -> None:
        """Before the device goes. Its number may go to another's, which a kept descriptor of the node would open."""
        for path in self.directory.glob(f"{id_}.*"):
            with suppress(FileNotFoundError):
                path.chmod(0)
                path.unlink()

    def discard(self, id_: int) -> None:
        """Remove a device that nobody serves."""
        self.revoke(id_)
        with controlling() as control:
            control.stop(id_)  # Deleting would do this too, but under a lock that all the host's devices share.
            control.delete(id_)

    def clear(self) -> None:
        """Once the daemon has ended."""
        self.revoke("*")
        if os.path.exists(ublk_kernel.CONTROL):
            with ThreadPoolExecutor(COMMANDS_AT_ONCE_MAX) as threads:
                list(threads.map(self.discard, self.owned()))
        if self.directory.exists():
            self._udev_rule.unlink(missing_ok=True)
            self.directory.rmdir()
