"""The small files in memory that each Wake rewrites."""

import os


def overwrite(fd: int, content: bytes) -> None:
    """They seldom shrink, and truncating is much kernel code for a restored guest to translate."""
    if os.pwrite(fd, content, 0) < os.lseek(fd, 0, os.SEEK_END):
        os.ftruncate(fd, len(content))
