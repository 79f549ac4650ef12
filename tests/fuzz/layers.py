"""Fuzz the tar, ZFile, LSMT and descriptor parsers. Needs atheris.

python -m tests.fuzz.layers -max_total_time=60 -timeout=5 -rss_limit_mb=512
"""

import sys
from contextlib import suppress

import atheris

with atheris.instrument_imports(include=["agentenv.storage"]):
    from agentenv.errors import Damaged
    from agentenv.storage import descriptor, zfile
    from agentenv.storage.fetching import Blob, InRegistry

from tests.fuzz.mutation import mutated
from tests.layer_formats import in_tar, in_zfile, small_layer, stored_data

LAYER = small_layer()
DESCRIPTOR = descriptor.encode(Blob(InRegistry("host", "name"), f"sha256:{'0' * 64}", 1)).rstrip(b"\0")
EXTREMES = [b"\0" * 8, b"\xff" * 8, b"\xff" * 7 + b"\x7f", b"\xff\xff\xff\x7f", b"\x01", b"\x80"]


def overwritten(sample, choices, places):
    """Fields are found by position, so most damage keeps the length, and lands near one of `places`."""
    sample = bytearray(sample)
    for _ in range(choices.ConsumeIntInRange(0, 2)):
        start = (choices.PickValueInList(places) + choices.ConsumeIntInRange(0, 160)) % len(sample)
        new = choices.PickValueInList(EXTREMES) if choices.ConsumeBool() else choices.ConsumeBytes(2)
        sample[start : start + len(new)] = new
    return mutated(bytes(sample), choices) if choices.ConsumeIntInRange(0, 9) == 9 else bytes(sample)


def with_checksums(archive):
    archive = bytearray(archive)
    for start in (0, 1024):
        if archive[start + 257 : start + 262] == b"ustar":
            archive[start + 148 : start + 156] = b" " * 8
            archive[start + 148 : start + 156] = b"%06o\0 " % sum(archive[start : start + 512])
    return bytes(archive)


def check(data):
    choices = atheris.FuzzedDataProvider(data)
    codec, wrapper = choices.ConsumeIntInRange(0, 3), choices.ConsumeIntInRange(0, 2)
    blob = overwritten(LAYER, choices, [0, 10240, -4096])
    if codec and blob:
        blob = b"".join(zfile.encode([blob])) if codec == 3 else in_zfile(blob, codec=codec)
        blob = overwritten(blob, choices, [0, 512, 672, -672, -512])
    if wrapper:
        blob = with_checksums(overwritten(in_tar(blob, pax=wrapper == 2), choices, [0, 120, 512, 1024, 1144]))
    with suppress(Damaged):
        stored_data(blob)
    with suppress(Damaged):
        descriptor.decode(mutated(DESCRIPTOR, choices))


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
