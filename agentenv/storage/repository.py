"""The snapshot repository: the truth about templates, and about the paused sandboxes that nodes offer each other.

Every call blocks. Whatever is named is written before its name, so all that can be found is whole, and what a crash
leaves half done is named by nothing. docs/repository.md lists the keys.
"""

import hashlib
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import msgspec

from agentenv import files
from agentenv.errors import Busy, Damaged, Invalid
from agentenv.model import LayerId, Sandbox, Snapshot, Template, new_id
from agentenv.storage import remote
from agentenv.storage.descriptor import home_of
from agentenv.storage.fetching import Blob, InRegistry
from agentenv.storage.objects import Directory, Objects
from agentenv.storage.packing import Packed

SWAPS_MAX = 20
IDENTITY_KEY = "repository.json"

# What `snapshot.json` has of a snapshot. The rest is how to launch its VM, and is in `launch.json`.
_CONTENT_FIELDS = {"id", "parent", "created_at", "context", "disk", "drives", "memory", "device_state"}
_SPLIT_VERSION = 2  # Of a `snapshot.json` that has a `launch.json`. Version 1 holds both.

T = TypeVar("T")


class Identity(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    id: str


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
        return decode(key, stored.content, kind) if stored else None

    def write(self, key: str, record: msgspec.Struct) -> None:
        self.objects.put(key, encode(record))

    def read_all(self, folder: str, kind: type[T], known: dict[str, Known[T]]) -> dict[str, Known[T]]:
        """By key. Only what differs from `known` is read again."""
        found = {}
        for key, listed in self.objects.list(folder).items():
            if key in known and known[key].stamp == listed.stamp:
                found[key] = known[key]
            elif key.endswith(".json") and (stored := self.objects.get(key)):
                found[key] = Known(listed.stamp, stored.version, decode(key, stored.content, kind))
        return found

    def identify(self) -> str:
        """Name the repository if it has no name yet. From now on its disappearing is an outage, not a deletion."""
        identity, content = self.read_or_create(IDENTITY_KEY, Identity(id=new_id()))
        self.objects.anchor(IDENTITY_KEY, content)
        return identity.id

    def read_or_create(self, key: str, record: T) -> tuple[T, bytes]:
        """The record of whichever node was first, and its stored form."""
        for _ in range(SWAPS_MAX):  # S3 may refuse a write for another's that is still under way, or that fails.
            if stored := self.objects.get(key):
                return decode(key, stored.content, type(record)), stored.content
            self.objects.swap(key, encode(record), None)
        raise Damaged(f"the repository does not keep {key}")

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

    def put_packed(self, layer: LayerId, packed: Packed) -> None:
        address = Address(digest=packed.digest, size=packed.size, is_layer=packed.is_layer)
        if not self.objects.exists(key := f"blobs/{packed.name}"):
            if packed.copy:
                self.objects.upload(key, packed.copy)
            else:
                with closing(packed.pieces()) as pieces:
                    self.objects.upload_pieces(key, pieces, packed.size)
        self.objects.put(f"chunks/{packed.name}", packed.chunk_digests)
        self.write(f"addresses/{layer}.json", address)

    def refer_to_registry(self, source: Path) -> bool:
        """Publish only the layer's address, if a registry has it."""
        if not ((blob := remote.blob_of(source)) and isinstance(blob.place, InRegistry)):
            return False
        self.write(f"addresses/{source.name}.json", Address(digest=blob.digest, size=blob.size, registry=blob.place))
        return True

    def get_layer(self, target: Path) -> None:
        """Of a packed layer only the index is fetched."""
        address, key = self.read(f"addresses/{target.name}.json", Address), f"layers/{target.name}"
        if not address and not self.objects.exists(key):
            raise Damaged(f"layer {target.name} is neither on this node nor in the repository")
        if address and address.is_layer:
            remote.link(self._blob(address), target)
            return files.sync(target)
        with files.creating(target) as scratch:
            if address:
                scratch.write_bytes(remote.read_state(home_of(target), self._blob(address)))
            else:
                self.objects.download(key, scratch)
            return files.sync(scratch)

    def _blob(self, address: Address) -> Blob:
        return Blob(address.registry or self.objects.place(f"blobs/{address.name}"), address.digest, address.size)

    # Snapshots

    def put_snapshot(self, snapshot: Snapshot) -> None:
        fields = msgspec.to_builtins(snapshot)
        content = {name: value for name, value in fields.items() if name in _CONTENT_FIELDS}
        launch = {name: value for name, value in fields.items() if name not in _CONTENT_FIELDS}
        self.objects.put(_launch_key(snapshot.id), encode(launch))
        self.objects.put(snapshot_key(snapshot.id), encode({"version": _SPLIT_VERSION} | content))

    def get_snapshot(self, snapshot_id: str) -> Snapshot | None:
        fields = self.read(snapshot_key(snapshot_id), dict[str, Any])
        if fields and fields.get("version") == _SPLIT_VERSION:
            launch = self.read(_launch_key(snapshot_id), dict[str, Any])
            fields = None if launch is None else fields | launch
        return None if fields is None else decode(snapshot_key(snapshot_id), msgspec.json.encode(fields), Snapshot)

    def delete_snapshot(self, snapshot_id: str) -> None:
        for key in (snapshot_key(snapshot_id), _launch_key(snapshot_id)):
            self.objects.delete(key)

    # Templates. Only the catalog calls these, one at a time.

    def load(self, known: dict[str, Snapshot]) -> tuple[dict[str, Template], dict[str, Snapshot]]:
        """All templates and the snapshots that they name."""
        for _ in range(SWAPS_MAX):
            self._templates = self.read_all("templates", Template, self._templates)
            self._keys = {each.record.id: key for key, each in self._templates.items()}
            templates = {each.record.id: each.record for each in self._templates.values() if each.record.tags}
            named = {snapshot for template in templates.values() for snapshot in template.tags.values()}
            found = {name: known.get(name) or self.get_snapshot(name) for name in named}
            if not (missing := [name for name, snapshot in found.items() if not snapshot]):
                return templates, {name: snapshot for name, snapshot in found.items() if snapshot}
        raise Damaged(f"the repository lacks {snapshot_key(missing[0])} or its launch.json, which a template names")

    def put_template(self, template: Template) -> None:
        """With no tags it is deleted. Raises Changed unless it is as `load` last saw it."""
        # Keyed by name, so that two nodes cannot both make the same one.
        by_name = hashlib.sha256(f"{template.team}/{template.name}".encode()).hexdigest()[:32]
        key = self._keys.get(template.id) or f"templates/{by_name if template.name else template.id}.json"
        if not self.shared:
            self._keys[template.id] = key
            return self.write(key, template) if template.tags else self.objects.delete(key)
        known, content = self._templates.get(key), encode(template)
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
            old = decode(key, stored.content, Custody) if stored else None
            if (new := change(old)) is None:
                return old
            if self.objects.swap(key, encode(new), stored.version if stored else None):
                return new
        raise Changed(f"other nodes keep taking sandbox {sandbox_id!r}; retry")


def snapshot_key(snapshot_id: str) -> str:
    return f"snapshots/{snapshot_id}/snapshot.json"


def custody_key(sandbox_id: str) -> str:
    return f"sandboxes/{sandbox_id}.json"


def _launch_key(snapshot_id: str) -> str:
    return f"snapshots/{snapshot_id}/launch.json"


def encode(record: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(record)) + b"\n"


def decode(key: str, content: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(content, type=kind)
    except msgspec.DecodeError as error:
        raise Damaged(f"{key} in the repository is damaged or from a newer release: {error}") from None
