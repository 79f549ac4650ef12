"""The operator's `[image]` section."""

import msgspec


class ImageConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    metadata_key: str = ""  # A create whose metadata has this key starts from the image that it names.
