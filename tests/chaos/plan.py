"""Turns a seed into rounds."""

from random import Random
from typing import NamedTuple

from tests.chaos.client import OPERATIONS
from tests.chaos.faults import FAULTS
from tests.chaos.storm import Round
from tests.shared_repository import NO_POOLS

STRETCH_ROUNDS = 40  # A stretch starts with no sandboxes and ends with a check for leaks, so it can be replayed alone.
STEPPED_SHARE = 0.75

_THAWLESS = "orchestrator.frozen_secs = 0\n"  # Every resume is a restore.


class Setting(NamedTuple):
    config: str
    share: float  # Of a run's faults.
    surveyed: tuple[str, ...]  # The operations at whose steps faults strike.
    shared: bool = False


SETTINGS = {
    "plain": Setting(
        _THAWLESS + NO_POOLS,
        0.6,
        (
            "pause",
            "resume",
            "snapshot",
            "restore",
            "fork",
            "forget",
            "kill",
            "expire",
            "spill",
            "checkpoint",
            "rollback",
        ),
    ),
    "pooled": Setting("pool = { low_watermark = 1, high_watermark = 1 }\n", 0.15, ("create", "resume")),
    "shared": Setting(
        f"snapshot = {{ sync_secs = 2, local_cache_max_gb = 0 }}\n{_THAWLESS}{NO_POOLS}",
        0.25,
        ("upload", "resume", "snapshot", "restore"),
        shared=True,
    ),
}


def stretches(name, count, steps, faults, operations):
    """`count` rounds. Every step gets one fault before any gets a second, and so on until each has had them all."""
    random = Random(name)
    places = random.sample(sorted(steps), len(steps))
    # So that a short run has every kind, those that have fewer chances go first.
    kinds = sorted(random.sample(faults, len(faults)), key=lambda kind: not FAULTS[kind].needs_shared_repository)
    exact = [kind for kind in kinds if FAULTS[kind].is_instant] or kinds
    rounds = [
        (exact[(index + turn) % len(exact)], steps[step], step)
        for turn in range(len(exact))
        for index, step in enumerate(places)
    ][: round(count * STEPPED_SHARE)]
    weights = [OPERATIONS[each] for each in operations]
    kinds.sort(key=lambda kind: FAULTS[kind].is_instant)
    for index in range(count - len(rounds)):
        rounds.append((kinds[index % len(kinds)], random.choices(operations, weights)[0]))
    random.shuffle(rounds)
    for number, start in enumerate(range(0, count, STRETCH_ROUNDS)):
        # A restart would hide what other faults had leaked inside the server, so those come last.
        stretch = sorted(rounds[start : start + STRETCH_ROUNDS], key=lambda each: not FAULTS[each[0]].ends_the_server)
        yield f"{name}/{number}", [Round(f"{name}/{number}/{index}", *each) for index, each in enumerate(stretch)]
