"""Samples of how long things took."""

import math
import statistics
import time
from collections import defaultdict
from contextlib import contextmanager

SETTLE_SECONDS = 0.15  # Before each sample, so that it does not pay for the clean-up after the last.


class Samples(defaultdict):
    """Milliseconds by the name of what was timed."""

    def __init__(self, settle_seconds=SETTLE_SECONDS):
        super().__init__(list)
        self._settle_seconds = settle_seconds

    @contextmanager
    def timing(self, name):
        """Gives a function that also records the time so far, under another name."""
        time.sleep(self._settle_seconds)
        began = time.perf_counter()

        def lap(name):
            self[name].append((time.perf_counter() - began) * 1000)

        yield lap
        lap(name)

    def summary(self):
        return {
            name: {
                "median": round(statistics.median(values), 1),
                "p95": round(sorted(values)[math.ceil(0.95 * len(values)) - 1], 1),
                "rounds": len(values),
            }
            for name, values in self.items()
        }
