"""From an image to a stack of layers, by way of the cache."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import trio

from agentenv.actors.imaging.cache import Use
from agentenv.actors.storage.layer import Layers
from agentenv.errors import Invalid, TooLarge
from agentenv.images import conversion, geometry, oci
from agentenv.images.geometry import GROUP_BYTES, GROUPS_MAX
from agentenv.images.settings import ImageConfig
from agentenv.model import LayerId, Stack
from agentenv.storage.layers import merge, virtual_bytes
from agentenv.tasks import in_thread

SHARED_DEPTH_MAX = 16  # Layers above are merged, which leaves a sandbox room for captures before it must merge.
FREE_MIB_MIN = 1024  # On a disk whose size nobody chose.
PROGRESS_SECONDS = 2
TEAMS_AT_FULL_SPEED = 3

Progress = Callable[[str], None]


class ImageLayers:
    def __init__(self, layers: Layers, config: ImageConfig, default_disk_mib: int) -> None:
        self._layers, self._config, self._default_disk_mib = layers, config, default_disk_mib
        self._working = trio.CapacityLimiter(config.max_parallel_layers * TEAMS_AT_FULL_SPEED)
        self._shares = WeakValueDictionary[str, trio.CapacityLimiter]()

    @asynccontextmanager
    async def _slot(self, team: str) -> AsyncIterator[None]:
        """A team whose registry is slow fills only its own share."""
        async with self._shares.setdefault(team, trio.CapacityLimiter(self._config.max_parallel_layers)), self._working:
            yield

    async def convert(self, use: Use, source: oci.Source, image: oci.Image, progress: Progress) -> Stack:
        """The image's files, on a file system that has no size yet."""
        stack = (await use.layer(f"empty/{geometry.FORMAT}", conversion.make_empty)).layers
        room = self._config.bytes_max
        for number, layer in enumerate(image.layers, 1):
            label = f"layer {number} of {len(image.layers)}"
            try:
                top = await self._apply(use, source, layer, stack, room, partial(_labelled, progress, label))
            except (Invalid, TooLarge) as error:
                raise type(error)(f"{label}: {error}") from None
            stack += (top,)
            room = max(0, room - self._layers.path(top).stat().st_size)
        if len(stack) <= SHARED_DEPTH_MAX + 1:
            return stack

        async def merge_top(target: Path) -> None:
            async with self._slot(use.team):
                progress(f"merging the top {len(stack) - SHARED_DEPTH_MAX} layers")
                paths = self._layers.paths(stack[SHARED_DEPTH_MAX:])
                await in_thread(merge, paths, target)

        return stack[:SHARED_DEPTH_MAX] + (await use.layer(f"{stack[-1]}/merged", merge_top)).layers

    async def sized(self, use: Use, stack: Stack, disk_mib: int | None) -> tuple[Stack, int]:
        """A disk of what `convert` gave, and its size."""
        needed_mib = await in_thread(virtual_bytes, self._layers.path(stack[-1])) >> 20
        disk_mib = disk_mib or max(self._default_disk_mib, -(-(needed_mib + FREE_MIB_MIN) // 1024) * 1024)
        if not needed_mib <= disk_mib <= GROUPS_MAX * GROUP_BYTES >> 20:
            sizes = f"{needed_mib} to {GROUPS_MAX * GROUP_BYTES >> 20} MiB"
            raise Invalid(f"this image needs a disk of {sizes}, not {disk_mib}")
        groups = min((disk_mib << 20) // GROUP_BYTES, GROUPS_MAX - 1)
        cut = partial(conversion.cut, groups, self._layers.paths(stack))
        return stack + (await use.layer(f"{stack[-1]}/groups/{groups}", cut)).layers, disk_mib

    async def _apply(
        self, use: Use, source: oci.Source, layer: oci.Layer, lower: Stack, room: int, progress: Progress
    ) -> LayerId:
        outcome = "cached"

        async def convert(target: Path) -> None:
            nonlocal outcome
            async with self._slot(use.team):
                paths = self._layers.paths(lower)
                await conversion.convert(_read(source, layer, progress), layer, paths, target, room)
            outcome = "converted"

        key, origin = f"{lower[-1]}/{layer.diff_id}", source.origin(layer)
        entry = await use.layer(key, convert, origin)
        # Anyone can write another team's diff id into a config. So a new source must show that it has the content.
        if not await source.grants(layer, entry.origins):
            async with self._slot(use.team):
                await conversion.verify(_read(source, layer, progress), layer, self._config.bytes_max)
            outcome = "verified"
        if origin not in entry.origins:
            await use.note_origin(key, origin)
        progress(outcome)
        return entry.layers[0]


def _labelled(progress: Progress, label: str, text: str) -> None:
    progress(f"{label}: {text}")


async def _read(source: oci.Source, layer: oci.Layer, progress: Progress) -> AsyncGenerator[bytes, None]:
    done, next_report = 0, trio.current_time()
    async with aclosing(source.read(layer)) as chunks:
        async for chunk in chunks:
            if trio.current_time() >= next_report:
                progress(f"{done >> 20} of {-(-layer.size // 2**20)} MiB")
                next_report = trio.current_time() + PROGRESS_SECONDS
            done += len(chunk)
            yield chunk
