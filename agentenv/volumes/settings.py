"""The `[volumes]` section of the config."""

from typing import Annotated

from msgspec import Meta, Struct


class VolumesConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    size_mib: Annotated[int, Meta(ge=16, le=1 << 23)] = 10240
    per_team_max: Annotated[int, Meta(ge=0)] = 1000
    host_reserve_mib: Annotated[int, Meta(ge=0)] = 1024
