"""Keeps a node's own layers a bounded cache of a shared repository."""

from contextlib import suppress
from pathlib import Path

from agentenv.actors.storage.device import served_layers
from agentenv.actors.storage.layer import Layers
from agentenv.model import LayerId
from agentenv.storage import remote
from agentenv.storage.client import Storage
from agentenv.storage.repository import Repository
from agentenv.tasks import in_thread


class Evictor:
    def __init__(self, layers: Layers, storage: Storage, repository: Repository, bytes_max: int) -> None:
        self._layers, self._storage, self._repository, self._bytes_max = layers, storage, repository, bytes_max

    async def evict(self) -> None:
        """Drop the least lately used layers that are idle and that the repository has, until all fit."""
        layers = self._layers
        served = served_layers(await self._storage.devices())
        found = await in_thread(_own_files, layers.directory)
        layers.used_at = {layer: at for layer, at in layers.used_at.items() if layer in found}
        in_use = layers.leases.held() | served
        excess = sum(size for size, _ in found.values()) - self._bytes_max
        for layer in sorted(found, key=lambda layer: layers.used_at.get(layer, found[layer][1])):
            if excess <= 0:
                break
            if layer not in in_use and await self._drop(layer):
                excess -= found[layer][0]

    async def _drop(self, layer: LayerId) -> bool:
        layers = self._layers
        if not await in_thread(self._is_spare, layer):
            return False
        async with layers.holdings.pinned([layer]):
            # No await between the last look at the leases and the loss of the name.
            if not await in_thread(self._is_spare, layer) or layer in layers.leases.held():
                return False
            with layers.lease((layer,)), suppress(FileNotFoundError):  # The lease's end calls the sweeper.
                layers.path(layer).rename(layers.path(f"{layer}.swept"))
        return True

    def _is_spare(self, layer: LayerId) -> bool:
        with suppress(FileNotFoundError):
            return not remote.is_remote(self._layers.path(layer)) and self._repository.has_layer(layer)
        return False


def _own_files(directory: Path) -> dict[LayerId, tuple[int, float]]:
    """The size and age of each finished layer whose removal would free space."""
    found = {}
    for path in directory.iterdir():
        with suppress(FileNotFoundError):
            if not path.suffix and (stat := path.stat()).st_nlink == 1:
                found[path.name] = stat.st_blocks * 512, stat.st_mtime
    return found
