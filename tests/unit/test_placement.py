"""The scheduler's strategies."""

from collections import Counter

import pytest

from agentenv.cluster.placement import PLACED_MIB, Placer
from agentenv.cluster.protocol import Member, Place


def member(name, available_mib=10_000, templates=(), status="ready"):
    return Member(place=Place(name, "", status), home=name, available_mib=available_mib, templates=templates)


def placer(strategy, *members):
    made = Placer(strategy)
    made.update(members)
    return made


@pytest.mark.parametrize("strategy", ["round_robin", "random", "weighted"])
def test_only_ready_nodes_that_are_not_avoided_are_picked(strategy):
    others = [member(status, status=status, templates=("app",)) for status in ("starting", "closed", "draining")]
    made = placer(strategy, member("a"), member("b"), member("c", templates=("app",)), *others)
    assert {made.pick("app", ["c"]).id for _ in range(100)} == {"a", "b"}
    assert made.pick("app", ["a", "b", "c"]) is None


def test_a_holder_of_the_layers_wins_until_another_has_twice_its_memory():
    crowd = [member(f"n{index}", 19_000) for index in range(1000)]
    assert placer("weighted", *crowd, member("holder", 10_000, ("app",))).pick("App:v2", ()).id == "holder"
    assert placer("weighted", *crowd, member("holder", 9_000, ("app",))).pick("app", ()).id != "holder"


def test_a_burst_is_spread_by_memory_before_any_node_reports_again():
    members = member("large", 30 * PLACED_MIB), member("small", 10 * PLACED_MIB)
    made, picked = placer("weighted", *members), Counter()
    for _ in range(40):
        picked[made.pick("", ()).id] += 1
        made.update(members)
    assert picked == {"large": 30, "small": 10}
    made.update([members[0], member("small", 10 * PLACED_MIB)])
    assert made.pick("", ()).id == "small"
