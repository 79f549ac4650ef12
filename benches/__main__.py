"""Run the benchmarks in a network namespace with no way out. Print tables, and write the same as JSON."""

import argparse
import json
import os
import platform
import re
from pathlib import Path

from benches import (
    api,
    blocks,
    builds,
    cli,
    cluster,
    density,
    episodes,
    gvisor,
    images,
    main_job,
    network,
    repository,
    snapshots,
    traffic,
    trajectories,
    watching,
)
from tests import registry, s3
from tests.cluster import programs
from tests.prepared import ROOT, download
from tests.running_server import enter_closed_network

SUITES = {
    "main": main_job,
    "api": api,
    "traffic": traffic,
    "network": network,
    "images": images,
    "builds": builds,
    "trajectories": trajectories,
    "blocks": blocks,
    "density": density,
    "snapshots": snapshots,
    "episodes": episodes,
    "cli": cli,
    "cluster": cluster,
    "watching": watching,
    "repository": repository,
}


def table(heading, rows):
    rows = [heading, ["---"] * len(heading), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(*("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows), "", sep="\n", flush=True)


def show(name, result):
    print(f"## {name}", *([f"Accelerator: {result['accelerator']}"] if "accelerator" in result else []), "", sep="\n")
    if times := result.get("times"):
        table(["Case", "Median, ms", "p95, ms", "Rounds"], [[case, *each.values()] for case, each in times.items()])
    if targets := result.get("targets"):
        table(["Case", "Kind", "Ours, ms", "Bound, ms", "Rule", "Met"], [each.values() for each in targets])
    table(["Figure", "Value"], [(name, round(value, 2)) for name, value in result["figures"].items()])


def main():
    parser = argparse.ArgumentParser(prog="python -m benches", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"any of {', '.join(SUITES)}; by default all but the last, which is long",
    )
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--json", type=Path, default=ROOT / "benches/results/latest.json")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {', '.join(unknown)}")
    download()
    registry.download()
    s3.download()
    programs.download()
    gvisor.download()
    blocks.download()
    enter_closed_network()

    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    results = {
        "host": f"{os.cpu_count()} cores of {cpu}, Linux {platform.release()}, Python {platform.python_version()}"
    }
    print(results["host"], end="\n\n")
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    for name in arguments.suites or [name for name in SUITES if name != "repository"]:
        results[name] = SUITES[name].measure(arguments.rounds)
        show(name, results[name])
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


main()
