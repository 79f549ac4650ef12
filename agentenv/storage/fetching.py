"""Where a remote layer is, and how to ask the fetcher for it.

A connection carries one request, as a line of JSON, and one reply. The fetcher tries once: askers repeat.
"""

import hashlib
import socket
import struct
import time
from pathlib import Path
from typing import Annotated

import msgspec

from agentenv import errors
from agentenv.storage import protocol
from agentenv.storage.protocol import Failure, Message

SOCKET = "fetcher.sock"
WAIT_SECONDS_MAX = 60  # For a call that blocks. A device waits for ever.
RETRY_SECONDS_MIN = 0.05
RETRY_SECONDS_MAX = 4
REQUEST_BYTES_MAX = 8 << 20
STORED_READ_BYTES_MAX = 8 << 20

_REPLY = struct.Struct("<?I")  # Whether it is a failure, and the size of what follows.

Count = Annotated[int, msgspec.Meta(ge=0)]


class InFile(msgspec.Struct, frozen=True, tag="file"):
    path: Annotated[str, msgspec.Meta(pattern=r"\A/")]
    offset: Count = 0  # For a member of an archive.


class InStore(msgspec.Struct, frozen=True, tag="oss"):
    key: str  # Under the configured prefix.


class InRegistry(msgspec.Struct, frozen=True, tag="registry"):
    registry: str
    repository: str
    login: str = ""  # The name given to `Storage.set_login`. With none, the operator's Docker file is used.


class Blob(msgspec.Struct, frozen=True):
    place: InFile | InStore | InRegistry
    digest: Annotated[str, msgspec.Meta(pattern=r"\Asha256:[a-f0-9]{64}\Z")]
    size: Count

    def cache_key(self) -> str:
        """Ranges cannot be checked against a digest, so one place or login is never believed about another's blob."""
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:40]


class Measure(Message, frozen=True, tag=True):
    """The size of the LSMT file in the blob, in decimal."""

    blob: Blob


class Load(Message, frozen=True, tag=True):
    """A chunk of that file, which is cached on the way."""

    blob: Blob
    chunk: Count


class ReadStored(Message, frozen=True, tag=True):
    """A range of the blob as it is stored, past the cache."""

    blob: Blob
    offset: Count
    size: Annotated[int, msgspec.Meta(gt=0, le=STORED_READ_BYTES_MAX)]


class Prefetch(Message, frozen=True, tag=True):
    """Load chunks in the background, in this order. Each is a blob's place in `blobs`, and a chunk of it."""

    blobs: tuple[Blob, ...]
    chunks: tuple[tuple[Count, Count], ...]


class Meet(Message, frozen=True, tag=True):
    """Serve these peers and fetch through them, until no such request has come for a while."""

    listen_addr: str
    peers: tuple[str, ...]
    secret: bytes
    repository: str | None  # Its directory, or None for the object store.
    timeout_seconds: float

    def __repr__(self) -> str:
        return f"Meet({self.listen_addr})"

    def place(self, key: str) -> InFile | InStore:
        return InFile(f"{self.repository}/{key}") if self.repository else InStore(key)


Request = Measure | Load | ReadStored | Prefetch | Meet


def sources_path(home: Path) -> Path:
    return protocol.devices_directory(home) / "sources.json"


def login_path(home: Path, name: str) -> Path:
    return protocol.devices_directory(home) / "logins" / hashlib.sha256(name.encode()).hexdigest()


def encode_reply(outcome: bytes | errors.AgentEnvError) -> bytes:
    if isinstance(outcome, bytes):
        return _REPLY.pack(False, len(outcome)) + outcome
    failure = msgspec.json.encode(Failure.of(outcome))
    return _REPLY.pack(True, len(failure)) + failure


def decode_reply(reply: bytes) -> bytes:
    """Take all that came before the fetcher hung up, and give the result or raise the failure."""
    failed, size = _REPLY.unpack_from(reply) if len(reply) >= _REPLY.size else (False, 0)
    if len(reply) != _REPLY.size + size:
        raise errors.Unavailable("the fetcher ended before it had answered")
    if failed:
        raise msgspec.json.decode(reply[_REPLY.size :], type=Failure).as_error()
    return reply[_REPLY.size :]


def retry_seconds(failures: int) -> float:
    return min(RETRY_SECONDS_MIN * (1 << min(failures, 16)), RETRY_SECONDS_MAX)


def send(connection: socket.socket, home: Path, request: Request) -> None:
    with protocol.socket_address(home, SOCKET) as address:
        connection.connect(address)
    connection.sendall(protocol.encode(request))


def ask(home: Path, request: Request) -> bytes:
    """Blocks, and repeats the request through an outage of up to WAIT_SECONDS_MAX."""
    deadline, failures = time.monotonic() + WAIT_SECONDS_MAX, 0
    while True:
        try:
            return decode_reply(_exchange(home, request))
        except errors.Unavailable:
            if time.monotonic() + retry_seconds(failures) > deadline:
                raise
        time.sleep(retry_seconds(failures))
        failures += 1


def _exchange(home: Path, request: Request) -> bytes:
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(WAIT_SECONDS_MAX)
            send(connection, home, request)
            return b"".join(iter(lambda: connection.recv(1 << 20), b""))
    except (FileNotFoundError, ConnectionRefusedError):
        raise errors.AgentEnvError(f"a remote layer needs the storage daemon of {home}, which does not run") from None
    except OSError as error:
        raise errors.Unavailable(f"the fetcher does not answer: {error}") from None
