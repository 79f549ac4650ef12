"""The shape of every image's file system, which lets one conversion serve all disk sizes.

It is made as large as a disk can be, and filled from the front. Its block groups are self-contained, and an unused one
has nothing written in it. So a disk of any size is the same layers, and a last small one that cuts off spare groups.
"""

from agentenv.storage.protocol import DEVICE_BYTES_MAX

FORMAT = 1  # Layers that were converted under another number are not used.
GROUP_BYTES = 128 << 20
GROUPS_MAX = DEVICE_BYTES_MAX // GROUP_BYTES

FEATURES = (
    "none,has_journal,ext_attr,dir_index,filetype,extent,sparse_super,sparse_super2,large_file,huge_file,uninit_bg,"
    "dir_nlink,extra_isize"
)
