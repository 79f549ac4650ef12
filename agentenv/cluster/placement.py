"""Picks the node for a new sandbox. No I/O happens here, and the cost does not grow with the fleet."""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from agentenv.cluster.protocol import Member, Place
from agentenv.cluster_settings import Strategy

SAMPLED = 4  # Of the holders, and of all. Were the best of all taken, every scheduler would crowd the same node.
HOLDER_WEIGHT = 2  # A node that has the layers wins until another has this many times its free memory.
PLACED_MIB = 128  # What a sandbox is taken to use until its node reports again.


class Placer:
    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self._turn = 0
        self._ready: list[Member] = []
        self._holders: dict[str, list[Member]] = {}
        self._placed = Counter[str]()

    def update(self, members: Iterable[Member]) -> None:
        before = {each.place.id: each for each in self._ready}
        self._ready = [each for each in members if each.place.status == "ready"]
        self._placed = Counter(
            {m.place.id: self._placed[m.place.id] for m in self._ready if before.get(m.place.id) is m}
        )
        self._holders = defaultdict(list)
        for member in self._ready if self._strategy == "weighted" else ():
            for template in member.templates:
                self._holders[template].append(member)

    def pick(self, template: str, avoid: Collection[str]) -> Place | None:
        ready, holders = self._ready, self._holders.get(template.lower().partition(":")[0], [])
        if avoid:
            ready, holders = ([each for each in some if each.place.id not in avoid] for some in (ready, holders))
        if not ready:
            return None
        if self._strategy == "random":
            return random.choice(ready).place
        if self._strategy == "round_robin":
            self._turn += 1
            return ready[self._turn % len(ready)].place
        weighted = [(HOLDER_WEIGHT, each) for each in _sample(holders)] + [(1, each) for each in _sample(ready)]
        _, best = max(weighted, key=lambda pair: pair[0] * self._available_mib(pair[1]))
        self._placed[best.place.id] += 1
        return best.place

    def _available_mib(self, member: Member) -> int:
        return member.available_mib - PLACED_MIB * self._placed[member.place.id]


def _sample(members: list[Member]) -> list[Member]:
    return random.sample(members, min(SAMPLED, len(members)))
