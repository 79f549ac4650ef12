"""What can be asked of an image, and the disk that comes of it."""

import msgspec

from agentenv.images.credentials import Credentials
from agentenv.model import Context, Stack


class WantedDrive(msgspec.Struct, frozen=True):
    id: str
    image: str
    mount_path: str
    sub_path: str
    read_only: bool
    size_mib: int | None
    credentials: Credentials | None


class Wanted(msgspec.Struct, frozen=True):
    """A machine that runs an image. What is left out is the server's default."""

    image: str
    cpus: int | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None
    credentials: Credentials | None = None
    drives: tuple[WantedDrive, ...] = ()


class ImageDisk(msgspec.Struct, frozen=True):
    digest: str
    stack: Stack
    disk_mib: int
    context: Context
    reference: str = ""  # In full, with its registry.
