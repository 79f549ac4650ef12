"""The shape of every image's file system, which lets one conversion serve all disk sizes.

It is made as large as a disk can be, and filled from the front. Its block groups are self-contained, and an unused one
has nothing written in it. So a disk of any size is the same layers, and a last small one that cuts off spare groups.
"""

import os
from pathlib import Path

from agentenv.storage import layers
from agentenv.storage.protocol import DEVICE_BYTES_MAX
from agentenv.vmm import debian

FORMAT = 1  # Layers that were converted under another number are not used.
GROUP_BYTES = 128 << 20
GROUPS_MAX = DEVICE_BYTES_MAX // GROUP_BYTES

_FEATURES = (
    "none,has_journal,ext_attr,dir_index,filetype,extent,sparse_super,sparse_super2,large_file,huge_file,uninit_bg,"
    "dir_nlink,extra_isize"
)


def make_empty(target: Path) -> None:
    """Write the bottom layer of all images. Blocks."""
    fd = os.memfd_create("empty-ext4")
    try:
        os.ftruncate(fd, DEVICE_BYTES_MAX)
        path = Path(f"/proc/{os.getpid()}/fd/{fd}")
        debian.run(
            "mke2fs", "-q", "-O", _FEATURES, "-b", "4096", "-I", "256", "-i", "16384", "-m", "0",
            "-J", "size=32,location=1024", "-E", "assume_storage_prezeroed=1,num_backup_sb=0,nodiscard", path,
        )  # fmt: skip
        os.ftruncate(fd, GROUP_BYTES)  # Beyond is only the bitmap of the last group, which is never used.
        layers.import_raw(path, target)
    finally:
        os.close(fd)
