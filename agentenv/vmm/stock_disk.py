"""A stock template's disk as a layer. It is kept, since a new kit or accelerator needs a new boot but no new disk."""

import tempfile
from pathlib import Path

from agentenv.files import sync
from agentenv.storage import layers
from agentenv.vmm import base_image


def disk_layer(tree: Path, size_mib: int) -> Path:
    """Made beside its tree at the first call. Blocks."""
    layer = tree.with_name(f"{tree.name}-{size_mib}-{base_image.JOURNAL_MIB}.layer")
    if not layer.exists():
        with tempfile.TemporaryDirectory(dir=tree.parent, suffix=".tmp") as scratch:
            image, made = Path(scratch, "image"), Path(scratch, "layer")
            base_image.make_disk(tree, image, size_mib)
            layers.import_raw(image, made)
            sync(made)
            made.rename(layer)
    return layer.resolve()
