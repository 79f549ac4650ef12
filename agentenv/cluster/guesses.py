"""Where a gateway believes things are. A wrong belief costs one more hop, since nodes check."""

import random
from collections import OrderedDict
from collections.abc import Collection

from agentenv.cluster.links import Links
from agentenv.cluster.protocol import ListNodes, Place
from agentenv.cluster.rpc import Schedulers

GUESSES_MAX = 500_000


class Guesses:
    def __init__(self, schedulers: Schedulers) -> None:
        self.schedulers, self.links = schedulers, Links()
        self.places: dict[str, Place] = {}
        self._nodes: OrderedDict[str, str] = OrderedDict()  # By sandbox or volume, least lately used first.

    async def follow(self) -> None:
        before, self.places = self.places, {each.id: each for each in await self.schedulers.ask(ListNodes())}
        self.links.cut({each.endpoint for each in before.values()} - {each.endpoint for each in self.places.values()})

    def note(self, name: str, place: Place) -> None:
        self.places = self.places if place.id in self.places else self.places | {place.id: place}  # It has just joined.
        self._nodes[name] = place.id
        self._nodes.move_to_end(name)
        if len(self._nodes) > GUESSES_MAX:
            self._nodes.popitem(last=False)

    def node_for(self, name: str, avoid: Collection[str]) -> Place | None:
        if (known := self.places.get(self._nodes.get(name, ""))) and known.id not in avoid:
            return known
        others = [each for each in self.places.values() if each.id not in avoid]
        return random.choice([each for each in others if each.status == "ready"] or others) if others else None
