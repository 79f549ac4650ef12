"""Samples of how long things took."""

import math
import statistics
import time
from collections import defaultdict
from contextlib import contextmanager

SETTLE_SECONDS = 0.15  # Before each sample, so that it does not pay for the clean-up after the last.


class Samples(defaultdict):
    """Milliseconds by the name of what was timed."""

    def __init__(self):
        super().__init__(list)

    @contextmanager
    def timing(self, name):
        """Gives a function that also records the time so far, under another name."""
        time.sleep(SETTLE_SECONDS)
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


def at_most(case, ours, bound, rule, kind="must"):
    """A row of a suite's targets."""
    return {
        "case": case,
        "kind": kind,
        "ours": round(ours, 2),
        "bound": round(bound, 2),
        "rule": rule,
        "met": ours <= bound,
    }
