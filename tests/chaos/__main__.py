"""Faults strike a real server while clients use it. The status is 1 if it broke a promise or leaked anything."""

import argparse
import os
import re
import secrets
import signal
import sys
import time
from collections import Counter
from pathlib import Path

os.environ["E2B_CONNECTION_RETRIES"] = "0"  # The SDK reads it when it is imported.

from agentenv import linux
from tests.chaos import cycles, plan
from tests.chaos.client import OPERATIONS
from tests.chaos.faults import FAULTS
from tests.chaos.rig import running_rig
from tests.chaos.storm import Storm
from tests.prepared import CACHE
from tests.running_server import enter_closed_network


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--faults", type=int, default=1000, metavar="COUNT")
    parser.add_argument("--cycles", type=int, default=2000, metavar="COUNT", help="of create and kill, with no faults")
    parser.add_argument("--kinds", nargs="+", choices=FAULTS, default=list(FAULTS), help="of faults")
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=list(OPERATIONS), help="to aim them at")
    parser.add_argument("--steps", default="", metavar="PATTERN", help="aim only at steps whose names match")
    parser.add_argument("--settings", nargs="+", choices=plan.SETTINGS, default=list(plan.SETTINGS))
    parser.add_argument("--only", nargs="+", metavar="PART", help="settings, stretches such as plain/3, or `cycles`")
    parser.add_argument("--without-syncs", action="store_true", help="break the pause, to see that this is noticed")
    parser.add_argument("--logs", type=Path, default=CACHE / "chaos", metavar="DIRECTORY", help="for the servers' logs")
    return parser.parse_args()


def say(line):
    print(time.strftime("%H:%M:%S"), line, flush=True)


def is_wanted(arguments, *names):
    return not arguments.only or bool(set(names) & set(arguments.only))


def shares(arguments):
    """How many faults each setting gets."""
    total = sum(plan.SETTINGS[name].share for name in arguments.settings)
    counts = {name: int(arguments.faults * plan.SETTINGS[name].share / total) for name in arguments.settings}
    counts[arguments.settings[0]] += arguments.faults - sum(counts.values())
    return counts


def run_faults(arguments, name, count):
    setting = plan.SETTINGS[name]
    kinds = [kind for kind in arguments.kinds if setting.shared or not FAULTS[kind].needs_shared_repository]
    log = arguments.logs / f"{name}.log"
    with running_rig(setting.config, log, shared=setting.shared, syncs=not arguments.without_syncs) as rig:
        storm = Storm(rig, say)
        steps = storm.survey([each for each in setting.surveyed if each in arguments.operations])
        steps = {step: operation for step, operation in steps.items() if re.search(arguments.steps, step)}
        say(f"{name}: {len(steps)} steps")
        for stretch, rounds in plan.stretches(f"{arguments.seed}/{name}", count, steps, kinds, arguments.operations):
            if is_wanted(arguments, name, stretch.partition("/")[2]):
                for each in rounds:
                    storm.play(each)
                storm.check_for_leaks(stretch)
        say(f"{name}: faults struck at {len(storm.steps_hit)} of {len(steps)} steps")
        storm.stop()
    return storm


def run_cycles(arguments):
    with running_rig(cycles.CONFIG, arguments.logs / "cycles.log") as rig:
        storm = Storm(rig, say)
        storm.attempt("cycles", cycles.cycle, rig, arguments.cycles, say)
        storm.check_for_leaks("cycles")
        storm.stop()
    return storm


def main():
    arguments = parse_arguments()
    arguments.logs = arguments.logs.resolve()
    arguments.logs.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    enter_closed_network()
    linux.unshare(linux.CLONE_NEWNS)  # So that no other process has the disks mounted, now or after this one's end.
    linux.mount("none", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
    say(f"seed {arguments.seed}; the servers' logs are in {arguments.logs}")
    storms = [
        run_faults(arguments, name, count)
        for name, count in shares(arguments).items()
        if count and any(part.partition("/")[0] == name for part in arguments.only or [name])
    ]
    if arguments.cycles and is_wanted(arguments, "cycles"):
        storms.append(run_cycles(arguments))
    tally = sum((storm.tally for storm in storms), Counter())
    violations = [each for storm in storms for each in storm.violations]
    say(", ".join(f"{name} {count}" for name, count in sorted(tally.items())))
    say(f"seed {arguments.seed}: {len(violations)} violations")
    for violation in violations:
        print(violation.partition("\n")[0])
    sys.exit(bool(violations))


if __name__ == "__main__":
    main()
