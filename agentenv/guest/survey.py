"""A survey of the files on the disks: just enough about each to tell whether it has changed."""

import errno
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from agentenv.guest import wire
from agentenv.guest.failures import Reply
from agentenv.guest.handles import Handle

_FILE_OVERHEAD_BYTES = 64


class Survey(Handle):
    """Each read keeps the agent busy until its batch is full, so this is for a guest that has nothing else to do."""

    def __init__(self, root: str) -> None:
        self._files = _walk(os.fsencode(os.path.realpath(root)))

    def read(self, size: int, reply: Reply) -> None:
        files = []
        for file in self._files:
            files.append(file)
            size -= _FILE_OVERHEAD_BYTES + len(file.path) + len(file.link_target)
            if size <= 0:
                break
        reply(wire.Surveyed(files))

    def close(self) -> None:
        pass


def _walk(root: bytes) -> Iterator[wire.FileState]:
    # Not even looked at: the server of a volume or of a FUSE mount would never answer.
    foreign = _foreign_mounts()
    if any((root + b"/").startswith(mount + b"/") for mount in foreign) or not os.path.lexists(root):
        return
    paths = [root]
    while paths:
        if (path := paths.pop()) in foreign:
            continue
        try:
            found = os.lstat(path)
        except OSError as error:
            if error.errno != errno.ENAMETOOLONG:
                raise
            continue
        mode = found.st_mode
        target = os.readlink(path) if stat.S_ISLNK(mode) else b""
        yield wire.FileState(
            path, mode, found.st_uid, found.st_gid, found.st_size, found.st_ino, found.st_ctime_ns, target
        )
        if stat.S_ISDIR(mode):
            prefix = path.rstrip(b"/") + b"/"
            paths += [prefix + name for name in os.listdir(path)]


def _foreign_mounts() -> set[bytes]:
    rows = map(bytes.split, Path("/proc/self/mounts").read_bytes().splitlines())
    escaped = {row[1] for row in rows if row[2] != b"ext4"} - {b"/"}
    return {re.sub(rb"\\([0-7]{3})", lambda digits: bytes([int(digits[1], 8)]), path) for path in escaped}
