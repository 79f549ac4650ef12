"""A real ext4 in a file in memory, which can fill up, stall, and lose power."""

import errno
import fcntl
import os
import struct
import subprocess
from contextlib import contextmanager, suppress

from agentenv.files import opened
from tests.running_server import eventually

_FIFREEZE, _FITHAW = 0xC0045877, 0xC0045878
_EXT4_IOC_SHUTDOWN, _NOLOGFLUSH = 0x8004587D, 2
# Nothing reaches the device unasked: not on a timer, and not because a rename replaces a file.
_OPTIONS = "loop,commit=3600,noauto_da_alloc,noatime"


class Disk:
    def __init__(self, path, image):
        self.path, self._image = path, image

    def mount(self):
        subprocess.run(["mount", "-o", _OPTIONS, self._image, self.path], check=True)

    def unmount(self):
        """It stays busy until the last process that used it has been taken apart."""
        eventually(lambda: subprocess.run(["umount", "--quiet", self.path], capture_output=True).returncode == 0, 60)
        eventually(lambda: not subprocess.check_output(["losetup", "--associated", self._image]), 60)

    def lose_power(self):
        """Neither the page cache nor the journal's open transaction is written. Then mount it anew."""
        self._control(_EXT4_IOC_SHUTDOWN, _NOLOGFLUSH)

    def stall(self):
        """Every write waits until `carry_on`."""
        self._control(_FIFREEZE)

    def carry_on(self):
        self._control(_FITHAW)

    def fill(self):
        with opened(self.path / "filler", os.O_CREAT | os.O_WRONLY) as fd:
            for step in (256 << 20, 1 << 20, 4096):
                try:
                    while True:
                        os.posix_fallocate(fd, os.fstat(fd).st_size, step)
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise

    def make_room(self):
        with opened(self.path / "filler", os.O_WRONLY) as fd:
            os.ftruncate(fd, 0)
            os.fsync(fd)  # Freed blocks can be used only after a commit.

    def _control(self, request, argument=0):
        with opened(self.path) as fd:
            fcntl.ioctl(fd, request, struct.pack("I", argument))


@contextmanager
def new_disk(path, size_mib):
    with open(os.memfd_create("disk"), "wb") as file:
        file.truncate(size_mib << 20)
        image = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        subprocess.run(["mkfs.ext4", "-q", "-m0", "-E", "lazy_itable_init=0,nodiscard", image], check=True)
        path.mkdir()
        disk = Disk(path, image)
        disk.mount()
        try:
            yield disk
        finally:
            with suppress(OSError):
                disk.carry_on()
            subprocess.run(["umount", "--lazy", path], check=False)
