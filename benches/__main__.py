"""Run the benchmarks in a network namespace with no way out. Print tables, and write the same as JSON and as a plot."""

import argparse
import json
import os
import platform
import re
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path

from benches import blocks, gvisor, plot
from tests.downloads import download_all
from tests.prepared import ROOT
from tests.running_server import enter_closed_network

# Each is a module here, with `measure(rounds)`.
QUICK = ["main", "episodes", "api", "cli", "traffic", "network", "builds", "blocks", "repository", "cluster"]
LONG = ["snapshots", "density", "trajectories", "images", "watching"]
IN_THE_LAB = ["transports"]
QUICK_ROUNDS, FULL_ROUNDS = 5, 20


def table(heading, rows):
    rows = [heading, ["---"] * len(heading), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(*("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows), "", sep="\n", flush=True)


def show(name, result):
    accelerator = f", on {result['accelerator']}" if "accelerator" in result else ""
    print(f"## {name} ({result['seconds']} s{accelerator})\n")
    if times := result.get("times"):
        table(["Case", "Median, ms", "p95, ms", "Rounds"], [[case, *each.values()] for case, each in times.items()])
    if targets := result.get("targets"):
        table(["Case", "Kind", "Ours", "Bound", "Rule", "Met"], [each.values() for each in targets])
    if figures := result.get("figures"):
        table(["Figure", "Value"], [(name, round(value, 2)) for name, value in figures.items()])


def measure(suite, rounds):
    return import_module(f"benches.{'main_job' if suite == 'main' else suite}").measure(rounds)


def main():
    suites = QUICK + LONG + IN_THE_LAB
    parser = argparse.ArgumentParser(prog="python -m benches", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(suites)}")
    parser.add_argument("--full", action="store_true", help=f"{FULL_ROUNDS} rounds, and by default the long suites too")
    parser.add_argument("--rounds", type=int, help=f"by default {QUICK_ROUNDS}")
    parser.add_argument("--json", type=Path, default=ROOT / "benches/results/latest.json")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(suites):
        parser.error(f"there is no suite {', '.join(unknown)}")
    for download in (download_all, gvisor.download, blocks.download):
        download()
    enter_closed_network()

    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    host = f"{os.cpu_count()} cores of {cpu}, Linux {platform.release()}, Python {platform.python_version()}"
    print(host, end="\n\n")
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    results, failed = {"host": host}, []
    for name in arguments.suites or QUICK + LONG * arguments.full:
        began, rounds = time.monotonic(), arguments.rounds or (FULL_ROUNDS if arguments.full else QUICK_ROUNDS)
        try:
            with ProcessPoolExecutor(1, get_context("fork")) as process:  # So that none inherits another's state.
                result = process.submit(measure, name, rounds).result()
        except Exception:  # The other suites are still worth having.
            traceback.print_exc()
            failed.append(name)
            continue
        results[name] = result | {"seconds": round(time.monotonic() - began)}
        show(name, results[name])
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    if "main" in results:
        plot.draw(results, arguments.json.with_suffix(".svg"))
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


main()
