"""The POSIX snapshot repository: the truth about templates and named snapshots. Every call blocks.

    layers/<id>                    sealed layers and device states
    snapshots/<id>/snapshot.json   written after its layers
    templates/<id>.json            written after its snapshots
    kits/<id>/                     the kits that snapshots name

So whatever can be found is whole, and what a crash leaves half done is referred to by nothing.
"""

from pathlib import Path
from typing import TypeVar

import msgspec

from agentenv import files
from agentenv.errors import Damaged
from agentenv.model import LayerId, Snapshot, Template

T = TypeVar("T")


class Repository:
    def __init__(self, root: Path) -> None:
        self.kits = root / "kits"
        self.layers = root / "layers"
        self._snapshots = root / "snapshots"
        self._templates = root / "templates"
        for directory in (self.kits, self.layers, self._snapshots, self._templates):
            directory.mkdir(parents=True, exist_ok=True)
        files.sync(root)

    def put_layer(self, source: Path) -> None:
        target = self.layers / source.name
        if not target.exists():
            with files.creating(target) as scratch:
                files.link_or_copy(source, scratch)
                files.sync(scratch)
        files.sync(self.layers)

    def get_layer(self, layer: LayerId, target: Path) -> None:
        if not (self.layers / layer).exists():
            raise Damaged(f"layer {layer} is neither on this node nor in the repository")
        with files.creating(target) as scratch:
            files.link_or_copy(self.layers / layer, scratch)
            files.sync(scratch)

    def put_snapshot(self, snapshot: Snapshot) -> None:
        _write(self._snapshots / snapshot.id / "snapshot.json", snapshot)
        files.sync(self._snapshots)

    def put_template(self, template: Template) -> None:
        _write(self._templates / f"{template.id}.json", template)

    def delete_template(self, template_id: str) -> None:
        (self._templates / f"{template_id}.json").unlink(missing_ok=True)
        files.sync(self._templates)

    def delete_snapshot(self, snapshot_id: str) -> None:
        files.remove(self._snapshots / snapshot_id)

    def load(self) -> tuple[dict[str, Template], dict[str, Snapshot]]:
        """All templates and the snapshots that they name. Snapshots that none names are removed."""
        templates = [_read(path, Template) for path in self._templates.glob("*.json")]
        named = {snapshot_id for template in templates for snapshot_id in template.tags.values()}
        snapshots = {name: _read(self._snapshots / name / "snapshot.json", Snapshot) for name in named}
        for directory in self._snapshots.iterdir():
            if directory.name not in named:
                self.delete_snapshot(directory.name)
        return {template.id: template for template in templates}, snapshots


def _write(path: Path, record: msgspec.Struct) -> None:
    files.write_durably(path, msgspec.json.format(msgspec.json.encode(record)) + b"\n")


def _read(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (FileNotFoundError, msgspec.DecodeError) as error:
        raise Damaged(f"cannot read {path}, which is damaged or from a newer release: {error}") from None
