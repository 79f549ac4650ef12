"""A file in memory for a VMM's and its guest kernel's messages, which cannot be made to grow."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from agentenv.files import opened

CONSOLE_BYTES_MAX = 64 * 1024


def open_console() -> int:
    fd = os.memfd_create("console", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, CONSOLE_BYTES_MAX)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
    return fd


def adopt_console(pid: int) -> int | None:
    """The output of a VMM that is running, unless it has put something else there."""
    with suppress(OSError), opened(Path(f"/proc/{pid}/fd/1"), os.O_RDONLY | os.O_NONBLOCK) as fd:
        if fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_GROW:
            return os.dup(fd)
    return None


def read_console(fd: int) -> str:
    return os.pread(fd, CONSOLE_BYTES_MAX, 0).rstrip(b"\0").decode(errors="replace").strip()
