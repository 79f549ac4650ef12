"""The operator's `[build]` section."""

from typing import Annotated

import msgspec

Positive = Annotated[int, msgspec.Meta(ge=1)]
Seconds = Annotated[float, msgspec.Meta(gt=0, le=10**9)]


class BuildConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    running_max: Positive = 4  # Builds that have a VM at once. Others wait their turn.
    unfinished_per_team_max: Positive = 256
    timeout_secs: Seconds = 3600
    ready_timeout_secs: Seconds = 600
    start_wait_secs: Seconds = 20  # What a start command gets if there is no ready command.
    allow_internet: bool = True
    superseded_kept: Annotated[int, msgspec.Meta(ge=0)] = 2  # For each template: builds whose tags have moved on.
    history_max: Positive = 2000
    history_secs: Seconds = 7 * 86400
    cache_mib_max: Annotated[int, msgspec.Meta(ge=0)] = 20 * 1024
    cache_secs: Seconds = 14 * 86400
    upload_mib_max: Positive = 10 * 1024
    uploads_per_team_mib_max: Positive = 20 * 1024
    upload_secs: Seconds = 86400
