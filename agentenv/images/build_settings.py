"""The operator's `[build]` section."""

import msgspec


class BuildConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass
