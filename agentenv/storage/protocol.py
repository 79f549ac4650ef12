"""What the server and the storage daemon say to each other.

A connection carries one request and one reply, each a line of JSON. Every request may be repeated.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Generic, Literal, Self, TypeVar

import msgspec

from agentenv import errors

VERSION = 1
SOCKET, LOCK = "daemon.sock", "daemon.lock"
REQUEST_BYTES_MAX = 1 << 20
DEVICE_BYTES_MAX = 2 << 40

DeviceName = Annotated[str, msgspec.Meta(min_length=1, max_length=255)]
LayerName = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_][A-Za-z0-9_.:-]*\Z", max_length=200)]
TransportName = Literal["fuse", "ublk"]
Trace = tuple[tuple[int, int], ...]  # Offsets and sizes, in the order of their first use.
Result = TypeVar("Result")


class Message(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION


class Create(Message, frozen=True, tag=True):
    device: DeviceName
    size_bytes: Annotated[int, msgspec.Meta(gt=0, le=DEVICE_BYTES_MAX, multiple_of=512)]
    layers: tuple[LayerName, ...]
    writable: bool
    upper_bytes_max: Annotated[int, msgspec.Meta(ge=0)] | None
    transport: TransportName = "fuse"


class Locate(Message, frozen=True, tag=True):
    """The result is null while the kernel is still making the device."""

    device: DeviceName


class Rebase(Message, frozen=True, tag=True):
    device: DeviceName
    layers: tuple[LayerName, ...]


class Seal(Message, frozen=True, tag=True):
    device: DeviceName
    layer: LayerName


class Remove(Message, frozen=True, tag=True):
    device: DeviceName


class StartTrace(Message, frozen=True, tag=True):
    device: DeviceName


class EndTrace(Message, frozen=True, tag=True):
    device: DeviceName


class ListDevices(Message, frozen=True, tag=True): ...


class Identify(Message, frozen=True, tag=True): ...


Request = Create | Locate | Rebase | Seal | Remove | StartTrace | EndTrace | ListDevices | Identify


class Location(msgspec.Struct, frozen=True):
    path: str
    writable: bool


class Removed(msgspec.Struct, frozen=True):
    cached_at: str | None  # The path that the device had, if the kernel may still cache its pages.


class Processes(msgspec.Struct, frozen=True):
    daemon: int
    keeper: int | None  # None for a moment if the keeper is killed.


class Failure(msgspec.Struct, frozen=True):
    kind: str  # A class in `agentenv.errors`.
    message: str

    @classmethod
    def of(cls, error: errors.AgentEnvError) -> Self:
        public = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        return cls(public.__name__, str(error))

    def as_error(self) -> errors.AgentEnvError:
        kind: type[errors.AgentEnvError] = getattr(errors, self.kind, errors.AgentEnvError)
        return kind(self.message)


class Reply(Message, Generic[Result], frozen=True):
    result: Result | None = None
    failure: Failure | None = None


def encode(message: Message) -> bytes:
    return msgspec.json.encode(message) + b"\n"


def devices_directory(home: Path) -> Path:
    return home / "devices"


@contextmanager
def socket_address(home: Path, name: str = SOCKET) -> Iterator[str]:
    """An address of one of the home's sockets that fits in 108 bytes, however long `home` is."""
    directory = os.open(devices_directory(home), os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{directory}/{name}"
    finally:
        os.close(directory)
