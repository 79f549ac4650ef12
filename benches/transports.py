"""The six block cases through ublk and through FUSE, on one daemon and one layer, and the time to get a device.

It needs ublk. Without that on the host: `python -m tests.lab python -m benches.transports`, where only ratios count.
"""

import json
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benches import blocks
from tests.prepared import CACHE
from tests.remote_layers import Node, new_content, running_node

OPEN = "create and open"
ROUNDS = 3


def measure(rounds):
    samples = defaultdict(list)
    with (
        tempfile.TemporaryDirectory(dir=CACHE) as home,
        running_node(Path(home)) as fuse,
        blocks.aio_context() as context,
    ):
        stack = [fuse.layer_of(new_content(blocks.DEVICE_BYTES))]
        subjects = {"FUSE": blocks.Ours(fuse, stack), "ublk": blocks.Ours(Node(Path(home), "ublk"), stack)}
        for _ in range(rounds):
            for cases in blocks.BY_DEVICE:
                for name, subject in subjects.items():
                    began = time.perf_counter()
                    with subject.device(writable=True) as path:
                        samples[OPEN, name].append(time.perf_counter() - began)
                        for case in cases:
                            subject.evict()
                            samples[case, name].append(blocks.run_case(path, case, context))
    median = {key: statistics.median(values) for key, values in samples.items()}
    ratios = {case: median[case, "FUSE"] / median[case, "ublk"] for case in (*blocks.CASES, OPEN)}
    return {"figures": {f"{case}, ublk's speed over FUSE's": round(ratio, 2) for case, ratio in ratios.items()}}


if __name__ == "__main__":
    print(json.dumps(measure(ROUNDS)["figures"], indent=2))
