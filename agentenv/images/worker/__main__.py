"""Usage: OUTPUT_FD OUTPUT_BYTES_MAX GROUPS LOWER_LAYER...

With 0 groups it applies the tar stream on its input; otherwise it cuts the file system to that many. If it fails in an
expected way, it prints the error's class and message.
"""

import errno
import os
import resource
import sys
from pathlib import Path
from typing import Any

from agentenv import full_disk, linux
from agentenv.errors import AgentEnvError, Invalid, TooLarge
from agentenv.images.members import DAMAGE, Members
from agentenv.images.worker.disk import Disk
from agentenv.images.worker.ext4 import Ext4
from agentenv.images.worker.unpack import Unpacker
from agentenv.storage.layers import Layer

MEMORY_BYTES_MAX = 6 << 30
CPU_SECONDS_MAX = 3600
MEMBERS_MAX = 5_000_000
HEADER_BYTES_MAX = 1 << 20
BUFFER_BYTES = 1 << 20

_FIRST_UID = 0x6F00_0000  # Just below the VMMs'.


def confine(output_bytes_max: int) -> None:
    """From here on it has its descriptors and nothing else: no files, network, privileges or children."""
    linux.unshare(linux.CLONE_NEWNS | linux.CLONE_NEWNET | linux.CLONE_NEWIPC)
    linux.mount("none", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
    linux.mount("none", "/proc", "tmpfs", linux.MS_RDONLY)
    os.chroot("/proc")
    os.chdir("/")
    uid = _FIRST_UID + os.getpid()
    os.setgroups([])
    os.setgid(uid)
    os.setuid(uid)
    os.nice(5)
    for limit, value in (
        (resource.RLIMIT_AS, MEMORY_BYTES_MAX),
        (resource.RLIMIT_CPU, CPU_SECONDS_MAX),
        (resource.RLIMIT_FSIZE, output_bytes_max),
        (resource.RLIMIT_NPROC, 0),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(limit, (value, value))


def write_layer(output_fd: int, output_bytes_max: int, groups: int, lower: list[str]) -> None:
    layers = [Layer.open(Path(path)) for path in lower]
    confine(output_bytes_max)
    with open(output_fd, "wb", BUFFER_BYTES) as output, open(0, "rb", BUFFER_BYTES, closefd=False) as stream:
        disk = Disk(layers, output)
        fs = Ext4(disk)
        if groups:
            fs.keep_groups(groups)
        else:
            Unpacker(fs, Members(stream, count_max=MEMBERS_MAX, header_bytes_max=HEADER_BYTES_MAX)).run()
        fs.flush()
        disk.seal()


def fail(error: BaseException | None) -> None:
    match error:
        case OSError(errno=errno.EFBIG):
            error = TooLarge("unpacked, the image is over this server's limit, [image] max_size_gb")
        case _ if full_disk.is_cause_of(error):
            error = full_disk.refusal()
        case MemoryError():
            error = TooLarge(f"its names and attributes need over {MEMORY_BYTES_MAX >> 30} GiB of memory")
        case _ if isinstance(error, DAMAGE):
            error = Invalid(f"it is a damaged tar archive: {error!r}")
        case AgentEnvError():
            pass
        case _:
            error = AgentEnvError(f"the converter failed: {error!r}")
    print(type(error).__name__, str(error)[:2000], flush=True)
    os._exit(1)


def _fail_in_callback(unraisable: Any) -> None:
    fail(unraisable.exc_value)


if __name__ == "__main__":
    sys.unraisablehook = _fail_in_callback
    try:
        write_layer(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
    except Exception as error:
        fail(error)
    os._exit(0)  # Freeing millions of objects one by one would take seconds.
