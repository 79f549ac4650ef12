"""Keeps QEMU from asking for huge pages on its guest's RAM, for which it has no option.

With that advice one fault on a mapped file reads 4 MiB, so a start reads several times what it needs. Where the storage
daemon has to serve or fetch all of that, a seccomp filter answers the call in the kernel's place.
"""

import mmap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from agentenv import linux

_SYS_MADVISE = 28
_SUCCEED = 0x00050000  # SECCOMP_RET_ERRNO, with 0.


def spawning(spawn: Callable[[], int], ram_bytes: int) -> int:
    """A filter stays with its thread and all that this starts, so the thread is one that is not used again."""

    def filtered() -> int:
        linux.filter_calls(_SYS_MADVISE, {1: ram_bytes, 2: mmap.MADV_HUGEPAGE}, _SUCCEED)
        return spawn()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(filtered).result()
