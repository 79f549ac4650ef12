"""What a run of the benchmarks makes of its samples."""

import pkgutil
from importlib import import_module

import benches
from benches import features, report
from benches.features.cases import CASES
from benches.targets import at_least, at_most, beside, under


def test_every_suite_can_be_imported():
    for module in pkgutil.iter_modules(benches.__path__):
        if module.name != "__main__":
            import_module(f"benches.{module.name}")


def test_only_a_strict_bound_is_missed_by_its_own_value():
    assert [holds("case", 3, 3, "rule")["met"] for holds in (at_most, under, at_least)] == [True, False, True]


def test_a_gap_and_growth_beyond_the_jobs_are_flagged():
    medians = {"SDK": (10, 100), "HTTP": (10, 100), "CLI": (200, 250), "Gateway": (5, 100)}
    samples = {
        ("fork", CASES["forks"], name, size): [ms]
        for name, both in medians.items()
        for size, ms in zip((1, 10), both, strict=True)
    }
    result = features.summarise(samples) | {"seconds": 1}
    assert [each["kind"] for each in result["targets"]] == ["gap", "growth"]
    assert "| 10; 100 | 10; 100 | **200**; 250 | 5; **100** |" in report.section("features", result)


def test_the_last_list_has_each_miss_loss_and_failure_and_nothing_else():
    failures = []
    with report.noting(failures, "a part"):
        raise ExceptionGroup("group", [ValueError("two\nlines")])
    targets = [under("slow", 2, 1, "1 ms"), under("fast", 0, 1, "1 ms"), beside("gVisor", "size", 2000, 1000)]
    listed = report.shortfalls({"one": {"targets": targets}, "other": {"failures": failures}})
    assert listed.splitlines()[4:] == [
        "| failed | `other` | a part: ValueError: two lines |  |  |  |",
        "| lost | `one` | size | 2,000 | ≤ 1,000 | gVisor |",
        "| missed (must) | `one` | slow | 2 | < 1 | 1 ms |",
    ]
