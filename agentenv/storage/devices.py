"""The daemon's devices, kept on disk so that the next daemon carries on wherever this one is killed.

A device's files start with its node id: `NODE.device` is its record, `NODE.GENERATION.data` and `.log` its upper.
A change appends a whole record as a line, and the last complete line counts. That is several times cheaper than
replacing the file, which makes ext4 write it out, so that is done only once it is large.
"""

import logging
import os
import secrets
from pathlib import Path

import msgspec
from msgspec.structs import replace

from agentenv import errors
from agentenv.files import creating
from agentenv.storage import protocol
from agentenv.storage.image import Image
from agentenv.storage.stacks import Stacks
from agentenv.storage.trace import Recording
from agentenv.storage.upper import log_path
from agentenv.storage.waiting_writes import WaitingWrites

RECORD_VERSION = 1
RECORD_FILE_BYTES_MAX = 1 << 20

log = logging.getLogger(__name__)


class Record(msgspec.Struct, frozen=True):
    name: str
    size_bytes: int
    layers: tuple[str, ...]
    writable: bool
    upper_bytes_max: int | None
    generation: int = 0  # The number of seals so far.
    version: int = RECORD_VERSION
    transport: protocol.TransportName = "fuse"


class Device:
    def __init__(self, directory: Path, stacks: Stacks, node: int, record: Record) -> None:
        self.node = node
        self.record = record
        self._directory = directory
        self._stacks = stacks
        self._image: Image | None = None
        self.has_failed = False
        self.recording: Recording | None = None

    def image(self) -> Image:
        """Opened at first use, so that a restart is quick and a damaged device harms no other."""
        if self._image is None:
            record = self.record
            upper = self._upper_path(record.generation)
            self._image = Image(self._stacks, record.size_bytes, record.layers, upper, record.upper_bytes_max)
        return self._image

    def rebase(self, layers: tuple[str, ...]) -> None:
        if layers == self.record.layers:
            return
        if not self.record.writable:
            raise errors.Conflict(f"device {self.record.name} is read-only and its pages are cached; make a new one")
        record = replace(self.record, layers=layers)
        self.image().rebase(layers, lambda: self.save(record))
        self.record = record

    def seal(self, layer: str) -> None:
        if layer in self.record.layers:
            return
        record = replace(self.record, layers=(*self.record.layers, layer), generation=self.record.generation + 1)
        if self.image().seal(layer, self._upper_path(record.generation), lambda: self.save(record)):
            self.record = record

    def recover_seal(self) -> None:
        """A seal is recorded first and takes effect when its file is moved. If that is still here, it never did."""
        sealed = self._upper_path(self.record.generation - 1)
        if sealed.exists():
            self.record = replace(self.record, layers=self.record.layers[:-1], generation=self.record.generation - 1)
        else:
            log_path(sealed).unlink(missing_ok=True)

    def save(self, record: Record) -> None:
        line = b"\n" + msgspec.json.encode(record)  # The newline ends whatever a full disk cut short.
        with open(self._record_path(), "ab") as file:
            if file.tell() + len(line) <= RECORD_FILE_BYTES_MAX:
                file.write(line)
                return
        with creating(self._record_path()) as fresh:
            fresh.write_bytes(line)

    def remove(self) -> None:
        upper = self._upper_path(self.record.generation)
        record = self._record_path()
        for path in (record, record.with_suffix(".device.tmp"), upper, log_path(upper), upper.with_suffix(".tmp")):
            _unlink(path, self._stacks)
        if self._image:
            self._image.close()

    def _record_path(self) -> Path:
        return self._directory / f"{self.node}.device"

    def _upper_path(self, generation: int) -> Path:
        return self._directory / f"{self.node}.{generation}.data"


class Devices:
    def __init__(self, directory: Path, stacks: Stacks) -> None:
        """Load the devices in `directory`, and delete what an interrupted create or remove left there."""
        self.by_node: dict[int, Device] = {}
        self.by_name: dict[str, Device] = {}
        self.waiting_writes = WaitingWrites()
        self._directory = directory
        self._stacks = stacks
        foreign = set()
        for path in directory.glob("*.device"):
            try:
                record = _load(path)
            except errors.Damaged as error:
                log.error("%s", error)
                foreign.add(int(path.stem))
                continue
            if record:
                device = Device(directory, stacks, int(path.stem), record)
                device.recover_seal()
                self._add(device)
        for path in directory.iterdir():
            node = path.name.partition(".")[0]
            if node.isdigit() and int(node) not in self.by_node and int(node) not in foreign:
                _unlink(path, stacks)

    def create(self, request: protocol.Create) -> None:
        if request.device in self.by_name:
            return
        # The kernel caches pages by node id, so none may ever come back. Chance does that with no counter to keep.
        node = 1 << 62 | secrets.randbits(62)
        record = Record(request.device, request.size_bytes, request.layers, request.writable, request.upper_bytes_max)
        record = replace(record, transport=request.transport)
        device = Device(self._directory, self._stacks, node, record)
        try:
            device.image()
            device.save(record)
        except BaseException:
            device.remove()
            raise
        self._add(device)

    def get(self, name: str) -> Device:
        if name not in self.by_name:
            raise errors.NotFound(f"storage device {name} does not exist")
        return self.by_name[name]

    def remove(self, name: str) -> Device | None:
        if device := self.by_name.get(name):
            device.remove()
            self.waiting_writes.abandon(device.node)
            del self.by_name[name], self.by_node[device.node]
        return device

    def _add(self, device: Device) -> None:
        self.by_node[device.node] = self.by_name[device.record.name] = device


def _load(path: Path) -> Record | None:
    for line in reversed(path.read_bytes().split(b"\n")):
        try:
            fields = msgspec.json.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError):
            continue  # Cut short, and so never acknowledged.
        try:
            record = msgspec.convert(fields, Record)
        except msgspec.ValidationError as error:
            raise errors.Damaged(f"device record {path.name} cannot be read: {error}") from None
        if record.version != RECORD_VERSION:
            raise errors.Damaged(f"device record {path.name} has the unknown version {record.version}")
        return record
    return None


def _unlink(path: Path, stacks: Stacks) -> None:
    """Freeing a large file is slow and happens at its last close, so hold it open and have it closed elsewhere."""
    try:
        fd = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return
    try:
        path.unlink()
    finally:
        stacks.close(fd)
