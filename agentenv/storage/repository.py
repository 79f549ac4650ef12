"""The snapshot repository: the truth about templates, and about the paused sandboxes that nodes offer each other.

Every call blocks. Whatever is named is written before its name, so all that can be found is whole, and what a crash
leaves half done is named by nothing. docs/repository.md lists the keys.
"""

import hashlib
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Generic, Literal, NamedTuple, TypeVar

import msgspec

from agentenv import files
from agentenv.errors import AgentEnvError, Busy, Damaged, Invalid, NotFound
from agentenv.model import LayerId, Sandbox, Snapshot, Template, new_id
from agentenv.storage import layers, remote
from agentenv.storage.fetching import Blob, InRegistry
from agentenv.storage.objects import Directory, Objects

SWAPS_MAX = 20

T = TypeVar("T")


class Address(msgspec.Struct, frozen=True, kw_only=True):
    """Where a layer's content is."""

    version: Literal[1] = 1
    digest: str
    size: int
    is_layer: bool = True  # A device state is stored as it is.
    registry: InRegistry | None = None  # Otherwise it is in `blobs/`.

    @property
    def name(self) -> str:
        return self.digest.removeprefix("sha256:")


class Custody(msgspec.Struct, frozen=True, kw_only=True):
    """Who has a sandbox that was once offered. It changes only by a conditional write."""

    version: Literal[1] = 1
    node: str
    offer: Sandbox | None = None  # While this is set, any node may take it. Otherwise it is `node`'s.
    nonce: str = msgspec.field(default_factory=new_id)  # An ETag is a hash, and none may ever come back.


class Changed(Busy):
    """Another node wrote first."""


class Known(NamedTuple, Generic[T]):
    stamp: str
    version: str
    record: T


class Repository:
    def __init__(self, objects: Objects, kits: Path, *, shared: bool) -> None:
        self.objects, self.kits, self.shared = objects, kits, shared
        self._templates: dict[str, Known[Template]] = {}
        self._keys: dict[str, str] = {}  # Of templates, by id.

    def read(self, key: str, kind: type[T]) -> T | None:
        stored = self.objects.get(key)
        return _decode(key, stored.content, kind) if stored else None

    def write(self, key: str, record: msgspec.Struct) -> None:
        self.objects.put(key, _encode(record))

    def read_all(self, folder: str, kind: type[T], known: dict[str, Known[T]]) -> dict[str, Known[T]]:
        """By key. Only what differs from `known` is read again."""
        found = {}
        for key, listed in self.objects.list(folder).items():
            if key in known and known[key].stamp == listed.stamp:
                found[key] = known[key]
            elif key.endswith(".json") and (stored := self.objects.get(key)):
                found[key] = Known(listed.stamp, stored.version, _decode(key, stored.content, kind))
        return found

    def check_conditional_writes(self) -> None:
        """Some stores accept the conditions and ignore them. Two nodes could then resume the same pause."""
        objects, key = self.objects, f"scratch/{new_id()}"
        objects.put(key, b"first")
        first = objects.get(key)
        works = first and not objects.swap(key, b"second", None) and objects.swap(key, b"third", first.version)
        works = works and first and not objects.swap(key, b"fourth", first.version)
        objects.delete(key)
        if not works:
            raise Invalid("the repository's store does not honour If-Match and If-None-Match on writes, as it must")

    # Layers

    def has_layer(self, layer: LayerId) -> bool:
        return self.objects.exists(f"layers/{layer}") or self.objects.exists(f"addresses/{layer}.json")

    def link_layer(self, source: Path) -> bool:
        """Publish the file as it is, unless it should be packed: that is, if it has to travel to other nodes."""
        objects = self.objects
        if not isinstance(objects, Directory) or remote.is_remote(source):
            return False
        if self.shared and objects.root.stat().st_dev != source.stat().st_dev:
            return False
        objects.upload(f"layers/{source.name}", source)
        return True

    def put_packed(self, layer: LayerId, address: Address, packed: Path) -> None:
        if not address.registry and not self.objects.exists(f"blobs/{address.name}"):
            self.objects.upload(f"blobs/{address.name}", packed)
        self.write(f"addresses/{layer}.json", address)

    def get_layer(self, target: Path) -> None:
        """Of a packed layer only the index is fetched."""
        address = self.read(f"addresses/{target.name}.json", Address)
        if address and address.is_layer:
            place = address.registry or self.objects.place(f"blobs/{address.name}")
            remote.link(Blob(place, address.digest, address.size), target)
            return files.sync(target)
        key = f"blobs/{address.name}" if address else f"layers/{target.name}"
        if not self.objects.exists(key):
            raise Damaged(f"layer {target.name} is neither on this node nor in the repository")
        with files.creating(target) as scratch:
            self.objects.download(key, scratch)
            if address and _digest(scratch) != address.digest:
                raise Damaged(f"{key} in the repository does not match its digest")
            return files.sync(scratch)

    # Kits. A directory has them unpacked, and they run from there.

    def put_kit(self, recipe: str, kit: str) -> None:
        """The first for a recipe is the one that every node of that release uses."""
        with tempfile.NamedTemporaryFile(dir=self.kits) as archive:
            _tar("--create", "--file", archive.name, "--directory", self.kits / kit, ".")
            self.objects.upload(f"kits/{kit}.tar.zst", Path(archive.name))
        self.objects.swap(f"kits/for-{recipe}", kit.encode(), None)

    def kit_for(self, recipe: str) -> str | None:
        stored = self.objects.get(f"kits/for-{recipe}")
        return stored.content.decode() if stored else None

    def get_kit(self, kit: str) -> None:
        if (self.kits / kit).is_dir():
            return
        if not self.objects.exists(key := f"kits/{kit}.tar.zst"):
            raise NotFound(f"the kit {kit} is missing from the repository")
        with files.creating(self.kits / kit) as scratch:
            scratch.mkdir()
            self.objects.download(key, archive := scratch / "archive")
            _tar("--extract", "--file", archive, "--directory", scratch)
            archive.unlink()
            subprocess.run(["sync", "--file-system", scratch], check=True)

    # Templates. Only the catalog calls these, one at a time.

    def load(self, known: dict[str, Snapshot]) -> tuple[dict[str, Template], dict[str, Snapshot]]:
        """All templates and the snapshots that they name."""
        for _ in range(SWAPS_MAX):
            self._templates = self.read_all("templates", Template, self._templates)
            self._keys = {each.record.id: key for key, each in self._templates.items()}
            templates = {each.record.id: each.record for each in self._templates.values() if each.record.tags}
            named = {snapshot for template in templates.values() for snapshot in template.tags.values()}
            found = {name: known.get(name) or self.read(snapshot_key(name), Snapshot) for name in named}
            if not (missing := [name for name, snapshot in found.items() if not snapshot]):
                return templates, {name: snapshot for name, snapshot in found.items() if snapshot}
        raise Damaged(f"the repository lacks {snapshot_key(missing[0])}, which a template names")

    def put_template(self, template: Template) -> None:
        """With no tags it is deleted. Raises Changed unless it is as `load` last saw it."""
        # Keyed by name, so that two nodes cannot both make the same one.
        by_name = hashlib.sha256(f"{template.team}/{template.name}".encode()).hexdigest()[:32]
        key = self._keys.get(template.id) or f"templates/{by_name if template.name else template.id}.json"
        if not self.shared:
            self._keys[template.id] = key
            return self.write(key, template) if template.tags else self.objects.delete(key)
        known, content = self._templates.get(key), _encode(template)
        if not self.objects.swap(key, content, known.version if known else None):
            stored = self.objects.get(key)
            if not stored or stored.content != content:
                raise Changed("other nodes keep changing this template; retry")
        if not template.tags and not template.name:  # A name may come again, and a delete has no condition.
            self.objects.delete(key)
        return None

    # Sandboxes

    def change_custody(self, sandbox_id: str, change: Callable[[Custody | None], Custody | None]) -> Custody | None:
        """Write what `change` makes of the latest, unless that is None. Returns how it then stands."""
        key = custody_key(sandbox_id)
        for _ in range(SWAPS_MAX):
            stored = self.objects.get(key)
            old = _decode(key, stored.content, Custody) if stored else None
            if (new := change(old)) is None:
                return old
            if self.objects.swap(key, _encode(new), stored.version if stored else None):
                return new
        raise Changed(f"other nodes keep taking sandbox {sandbox_id!r}; retry")


def snapshot_key(snapshot_id: str) -> str:
    return f"snapshots/{snapshot_id}/snapshot.json"


def custody_key(sandbox_id: str) -> str:
    return f"sandboxes/{sandbox_id}.json"


def pack(source: Path, target: Path) -> Address:
    """Make the blob of a layer or a device state, unless a registry has it."""
    if (blob := remote.blob_of(source)) and isinstance(blob.place, InRegistry):
        return Address(digest=blob.digest, size=blob.size, registry=blob.place)
    try:
        layers.read_trailer(source)
    except Damaged:
        files.link_or_copy(source, target)
        return Address(digest=_digest(target), size=target.stat().st_size, is_layer=False)
    digest, size = remote.pack(source, target)
    return Address(digest=digest, size=size)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def _tar(*arguments: str | Path) -> None:
    done = subprocess.run(["tar", "--zstd", "--numeric-owner", *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise AgentEnvError(f"cannot pack or unpack a kit: {done.stderr[-500:]}")


def _encode(record: msgspec.Struct) -> bytes:
    return msgspec.json.format(msgspec.json.encode(record)) + b"\n"


def _decode(key: str, content: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(content, type=kind)
    except msgspec.DecodeError as error:
        raise Damaged(f"{key} in the repository is damaged or from a newer release: {error}") from None
