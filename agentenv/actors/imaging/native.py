"""Images whose layers are already overlaybd's. They need no conversion, so they are read from a registry on demand."""

from functools import partial
from pathlib import Path

import trio

from agentenv.actors.imaging.cache import Use
from agentenv.actors.node import Node
from agentenv.errors import Damaged, Invalid, TooLarge
from agentenv.images import oci, registry
from agentenv.images.credentials import Credentials
from agentenv.model import Stack, new_id
from agentenv.storage import remote
from agentenv.storage.fetching import Blob, InRegistry
from agentenv.storage.layers import stored_bytes, virtual_bytes
from agentenv.storage.protocol import DEVICE_BYTES_MAX
from agentenv.storage.settings import Login
from agentenv.tasks import in_thread

_PREFIX = "containerd.io/snapshot/overlaybd/"


async def native_layers(source: registry.Repository, image: oci.Image) -> list[oci.Descriptor]:
    """The layers that hold its disk, or none if it is an ordinary image."""
    content = await source.document(oci.Descriptor(image.digest, 0, oci.IMAGE_MANIFEST))
    layers = oci.decode(content, oci.Manifest, "the image's manifest").layers or ()
    with_data = [each for each in layers if _note(each, "acceleration-layer") != "yes"]
    native = [each for each in with_data if _is_native(each)]
    if native and len(native) < len(with_data):
        raise Invalid("the image mixes overlaybd layers with ordinary ones")
    return native


def _note(layer: oci.Descriptor, name: str) -> str:
    return (layer.annotations or {}).get(_PREFIX + name, "")


def _is_native(layer: oci.Descriptor) -> bool:
    if "turbo" in _note(layer, "version") or "fastoci" in _note(layer, "version"):
        raise Invalid("turboOCI images are not supported; use the image that this one was made from")
    return _note(layer, "blob-digest") == layer.digest or bool({"overlaybd", "zfile"} & {*layer.media_type.split(".")})


async def native_disk(
    node: Node,
    use: Use,
    source: registry.Repository,
    layers: list[oci.Descriptor],
    credentials: Credentials | None,
    disk_mib: int | None,
) -> tuple[Stack, int]:
    """The stack, and the size of its file system, which cannot be chosen."""
    place = InRegistry(source.reference.registry, source.reference.repository)
    stack: Stack = ()
    for layer in layers:
        blob = Blob(place, layer.digest, layer.size)
        # A caller's credentials are not kept, so what needs them is fetched now.
        write = partial(_download, node, blob, credentials) if credentials else partial(_link, blob)
        key = f"native/{'whole' if credentials else 'lazy'}/{place.registry}/{place.repository}@{layer.digest}"
        try:
            stack += (await use.layer(key, write)).layers
        except Damaged as error:
            raise Invalid(f"layer {layer.digest}: {error}") from None
    size_bytes = max([await in_thread(virtual_bytes, path) for path in node.layers.paths(stack)])
    size_mib = -(-size_bytes // 2**20)
    if not 64 <= size_mib <= DEVICE_BYTES_MAX >> 20 or disk_mib not in (None, size_mib):
        raise Invalid(f"this overlaybd image has a disk of {size_mib} MiB, which cannot be used or resized as asked")
    return stack, size_mib


async def _link(blob: Blob, target: Path) -> None:
    await in_thread(remote.link, blob, target)


async def _download(node: Node, blob: Blob, credentials: Credentials, target: Path) -> None:
    assert isinstance(blob.place, InRegistry)
    place = InRegistry(blob.place.registry, blob.place.repository, login=new_id())
    try:
        await node.storage.set_login(place.login, Login(credentials.username, credentials.password))
        await in_thread(remote.link, Blob(place, blob.digest, blob.size), target)
        if (size := blob.size + await in_thread(stored_bytes, target)) > node.config.image.bytes_max:
            raise TooLarge(f"layer {blob.digest} is larger than image.max_size_gb")
        node.check_room(size)
        await in_thread(remote.download, target)
    finally:
        with trio.CancelScope(shield=True):
            await node.storage.set_login(place.login, None)
