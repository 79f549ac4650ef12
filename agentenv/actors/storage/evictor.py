"""Keeps a node's own layers a bounded cache of a shared repository."""

from contextlib import suppress
from pathlib import Path

from agentenv.actors.records import Records
from agentenv.actors.storage.device import served_layers
from agentenv.actors.storage.layer import Layers
from agentenv.actors.storage.sweeper import unname
from agentenv.model import LayerId
from agentenv.storage import remote
from agentenv.storage.client import Storage
from agentenv.storage.repository import Repository
from agentenv.tasks import in_thread


class Evictor:
    def __init__(
        self, records: Records, layers: Layers, storage: Storage, repository: Repository, bytes_max: int
    ) -> None:
        self._records, self._layers, self._storage = records, layers, storage
        self._repository, self._bytes_max = repository, bytes_max

    async def evict(self) -> None:
        """Drop the least lately used idle layers that the repository has, until all fit and the disk has room."""
        layers = self._layers
        served = served_layers(await self._storage.devices())
        found = await in_thread(_own_files, layers.directory)
        layers.used_at = {layer: at for layer, at in layers.used_at.items() if layer in found}
        in_use = self._in_use() | served
        excess = max(sum(size for size, _ in found.values()) - self._bytes_max, layers.room.missing_bytes())
        for layer in sorted(found, key=lambda layer: layers.used_at.get(layer, found[layer][1])):
            if excess <= 0:
                break
            if layer not in in_use and await self._drop(layer):
                excess -= found[layer][0]
        if excess > 0 and layers.room.missing_bytes() > 0:
            await self._storage.shrink_cache()

    def _in_use(self) -> set[LayerId]:
        """No lease names a VM's layers while its actor restarts, and its next capture reads them without a fetch."""
        with_vm = (each for each in self._records.running.values() if each.vm)
        return self._layers.leases.held().union(*(each.snapshot.layers for each in with_vm))

    async def _drop(self, layer: LayerId) -> bool:
        layers = self._layers
        if not await in_thread(self._is_spare, layer):
            return False
        async with layers.holdings.pinned([layer]):
            # No await between the last look at the leases and the loss of the name.
            if not await in_thread(self._is_spare, layer) or layer in self._in_use():
                return False
            with layers.lease((layer,)):  # Its end calls the sweeper.
                unname(layers.path(layer))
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
