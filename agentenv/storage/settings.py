"""The operator's `[backend.oss]`, `[image.cache.remote_blocks]` and `[p2p]` sections."""

import re
import shlex
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

Gigabytes = Annotated[float, Meta(ge=0, le=10**9)]


class RemoteBlocksConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    max_size_gb: Gigabytes = 10


class P2pConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    enabled: bool = False
    listen_addr: str = "0.0.0.0:7070"
    peers: tuple[str, ...] = ()  # The same on every node, and so with this one too.
    fetch_timeout_ms: Annotated[int, Meta(gt=0, le=50_000)] = 5000

    def __post_init__(self) -> None:
        for address in (self.listen_addr, *self.peers):
            match = re.fullmatch(r"(?:[A-Za-z0-9._-]+|\[[0-9A-Fa-f:]+\]):([0-9]{1,5})", address)
            if not match or not 0 < int(match[1]) < 65536:
                raise ValueError(f"an address must be like 10.0.0.1:7070, not {address!r}")


class OssConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    endpoint: Annotated[str, Meta(pattern=r"(?i)^https?://[^/@\s]+/?$")]
    bucket: Annotated[str, Meta(pattern=r"^[A-Za-z0-9._-]+$")]
    region: Annotated[str, Meta(min_length=1)]
    prefix: str = ""
    credential_process: str = ""  # Beats the keys below.
    access_key_id: str = ""
    access_key_secret: str = ""
    security_token: str = ""
    addressing_style: Literal["virtual", "path"] | None = None
    cache_max_size_gb: Gigabytes | None = None  # If set, it bounds the one block cache too.

    def __post_init__(self) -> None:
        # With neither, the client would go looking for a cloud's metadata service.
        if not (shlex.split(self.credential_process) or (self.access_key_id and self.access_key_secret)):
            raise ValueError("set credential_process, or access_key_id and access_key_secret")

    def __repr__(self) -> str:
        return f"OssConfig({self.endpoint}, {self.bucket})"


class Sources(msgspec.Struct, frozen=True):
    """What the fetcher needs to know to reach remote layers."""

    oss: OssConfig | None = None
    remote_blocks: RemoteBlocksConfig = RemoteBlocksConfig()
    insecure_registries: tuple[str, ...] = ()
    docker_config: str = ""
    free_bytes_min: int = 0  # With less, the node refuses new sandboxes.
    version: Literal[1] = 1

    @property
    def cache_bytes_max(self) -> int:
        bounds = (self.remote_blocks.max_size_gb, self.oss.cache_max_size_gb if self.oss else None)
        return int(min(bound for bound in bounds if bound is not None) * 2**30)


class Login(msgspec.Struct, frozen=True):
    """A user's credentials for a registry."""

    username: str
    password: str
    version: Literal[1] = 1

    def __repr__(self) -> str:
        return "Login(...)"
