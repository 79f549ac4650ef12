"""The operator's `[image]` section."""

from typing import Annotated

import msgspec
from msgspec import Meta

from agentenv.storage.settings import RemoteBlocksConfig


class ResolverConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    default_image: str = "ubuntu:24.04"
    search_registries: tuple[str, ...] = ("docker.io", "ghcr.io")
    allowed_registries: tuple[str, ...] | None = None
    insecure_registries: tuple[str, ...] = ()
    docker_config: str = ""  # By default where Docker keeps it.


class CacheConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    capacity_gb: Annotated[float, Meta(ge=0, le=10**9)] = 100
    remote_blocks: RemoteBlocksConfig = RemoteBlocksConfig()


class ImageConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    metadata_key: str = ""  # A create whose metadata has this key starts from the image that it names.
    max_size_gb: Annotated[float, Meta(gt=0, le=1024)] = 128
    max_parallel_layers: Annotated[int, Meta(ge=1, le=16)] = 4
    resolver: ResolverConfig = ResolverConfig()
    cache: CacheConfig = CacheConfig()

    @property
    def bytes_max(self) -> int:
        return int(self.max_size_gb * 2**30)
