"""Run the benchmarks, each in a network namespace with no way out. Print Markdown, and keep it with JSON and a plot."""

import argparse
import json
import signal
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path

from benches import host, plot, report
from tests import prepared
from tests.running_server import enter_closed_network

# Each suite with its rounds. It is a module here with `measure(rounds)`, and `download()` if it needs the network.
QUICK = {"main": 6, "features": 3, "snapshots": 6, "blocks": 3, "api": 1, "episodes": 1}
LONG = {
    "second_snapshot": 3,
    "traffic": 3,
    "network": 5,
    "builds": 3,
    "images": 1,
    "trajectories": 8,
    "one_file": 10,
    "cluster": 20,
    "repository": 5,
    "pauses": 1,
    "density": 1,
}
ROUNDS = QUICK | LONG | {"transports": 3}  # That one needs ublk.
GROUPS = {"quick": QUICK, "long": LONG}
SUITE_SECONDS_MAX = 900
CLEAN_UP_SECONDS_MAX = 120


def give_up(*_):
    raise TimeoutError(f"the suite took over {SUITE_SECONDS_MAX} s")


def measure(suite, rounds):
    module = import_module(f"benches.{'main_job' if suite == 'main' else suite}")
    if hasattr(module, "download"):
        module.download()
    enter_closed_network()
    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, SUITE_SECONDS_MAX, CLEAN_UP_SECONDS_MAX)
    return module.measure(rounds)


def run(suite, rounds):
    """In a process of its own, so that none inherits another's state or its failure."""
    began = time.monotonic()
    try:
        with ProcessPoolExecutor(1, get_context("fork")) as process:
            result = process.submit(measure, suite, rounds).result()
    except Exception as error:
        traceback.print_exc()
        result = {"failures": [report.failure(error)]}
    return result | {"seconds": round(time.monotonic() - began)}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benches", description=__doc__)
    groups = "; ".join(f"`{name}` is {', '.join(suites)}" for name, suites in GROUPS.items())
    parser.add_argument("suites", nargs="*", default=["quick"], metavar="SUITE", help=f"by default `quick`. {groups}")
    parser.add_argument("--rounds", type=int, help="in place of each suite's own number")
    results = prepared.ROOT / "benches/results" / time.strftime("%Y%m%d-%H%M%S")
    parser.add_argument("--output", type=Path, default=results, help="a directory; by default one in benches/results")
    arguments = parser.parse_args()
    arguments.suites = [suite for name in arguments.suites for suite in GROUPS.get(name, [name])]
    if unknown := set(arguments.suites) - set(ROUNDS):
        parser.error(f"there is no suite {', '.join(unknown)}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main():
    def say(text):
        print(text, end="\n\n", flush=True)
        said.append(text)
        (output / "report.md").write_text("\n\n".join(said) + "\n")

    arguments = parse_arguments()
    prepared.download()
    output, machine, results, said = arguments.output, host.describe(), {}, []
    output.mkdir(parents=True, exist_ok=True)
    say(f"# Benchmarks\n\nOn {machine}.")
    try:
        for suite in arguments.suites:
            results[suite] = run(suite, arguments.rounds or ROUNDS[suite])
            kept = json.dumps({"host": machine, "suites": results}, indent=2, default=float)  # For numpy's numbers.
            (output / "results.json").write_text(kept + "\n")
            say(report.section(suite, results[suite]))
    finally:
        say(report.shortfalls(results))
    if medians := results.get("main", {}).get("medians"):
        plot.draw(medians, machine, output / "main.svg")
    failed = [suite for suite, result in results.items() if result.get("failures")]
    print(f"That is in {output}", file=sys.stderr)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


main()
