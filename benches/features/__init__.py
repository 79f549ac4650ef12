"""Every feature through every interface that offers it, small and ten times larger.

The gateway's column is plain HTTP to a fleet of one node, whose repository is a shared directory. There a pause or a
snapshot also waits for its upload.
"""

import statistics
import tempfile
import time
import traceback
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from e2b import Sandbox

from agentenv.vmm import interpreter_image
from benches import report
from benches.features.cases import AT_ONCE, CASES, LARGER, Stage
from benches.features.interfaces import LIFE_SECONDS, Cli, Http, Sdk
from benches.targets import at_most, under
from benches.timing import Samples
from benches.workload import CLI_LIST_MS_MAX
from tests import prepared
from tests.cluster import programs
from tests.cluster.fleet import running_fleet
from tests.running_server import running_server
from tests.shared_repository import seeded_directory

SETTLE_SECONDS = 0.03
SECONDS_PER_CELL = 0.5  # A size gets no further round once each interface has had this long, on average.
# What is flagged: more than this times the job's growth, or than this times plain HTTP's time and an allowance.
GROWTH_TOLERANCE, GAP_TOLERANCE = 1.2, 1.5
ALLOWANCES_MS = {"SDK": 10, "CLI": 150, "Gateway": 10}
COLUMNS = ("SDK", "HTTP", "CLI", "Gateway")

INTERPRETER = "[templates]\ncode_interpreter = true\n"
CONFIG = f"{INTERPRETER}[pool]\nhigh_watermark = 2\n"  # A pool that grew would favour the later turns.


def download():
    with prepared.building("download"):
        interpreter_image.tree(prepared.DEPS)
    store()
    try:
        programs.download()
    except Exception:  # Only the gateway's column needs them, and it will say so.
        traceback.print_exc()


def store():
    return prepared.prepared_store("interpreter", INTERPRETER, interpreter_image.sources())


@contextmanager
def single_node(directory):
    with running_server(CONFIG, store()) as server:
        yield server, server, [Http(server), Sdk(), Cli(server, directory)]


@contextmanager
def fleet_of_one(_):
    with seeded_directory(store()) as shared, running_fleet(1, 1, 1, CONFIG, 30, shared) as fleet:
        yield fleet, fleet.nodes[0], [Http(fleet, "Gateway")]


def turns(case, interfaces, rounds, node, samples):
    """The interfaces take turns, so that a busy host slows them alike."""

    def timed(via, size, row):
        node.wait_for_pools()
        return samples.timing((row, case, via.name, size))

    offering = [each for each in interfaces if hasattr(each, case.needs)]
    for size in case.sizes:
        if size in case.sizes[: case.rehearsals]:
            yield offering[0], size, lambda _: nullcontext()
        enough_at = time.monotonic() + SECONDS_PER_CELL * len(offering)
        for _ in range(rounds):
            yield from ((via, size, partial(timed, via, size)) for via in offering)
            if time.monotonic() > enough_at:
                break


def measure(rounds, names=CASES):
    samples, failures = Samples(SETTLE_SECONDS), []
    for site in (single_node, fleet_of_one):
        with (
            report.noting(failures, site.__name__),
            tempfile.TemporaryDirectory(dir=prepared.CACHE) as directory,
            site(Path(directory).resolve()) as (server, node, interfaces),
        ):
            stage = Stage(server, Sandbox.create(timeout=LIFE_SECONDS), Path(directory).resolve())
            for name in names:
                with report.noting(failures, f"{name} on a {site.__name__}"):
                    CASES[name].play(stage, turns(CASES[name], interfaces, rounds, node, samples))
                for each in Sandbox.list().next_items():
                    if each.sandbox_id != stage.sandbox.sandbox_id:
                        Sandbox.kill(each.sandbox_id)
    return summarise(samples) | {"failures": failures}


def summarise(samples):
    rows, targets = [], []
    for row, case in dict.fromkeys(key[:2] for key in samples):
        cells = {key[2:]: values for key, values in samples.items() if key[0] == row}
        medians = {key: statistics.median(values) for key, values in cells.items()}
        flagged = set()
        for key, target in bounds(row, case, medians):
            if not target["met"]:
                flagged.add(key)
                targets.append(target)
        texts = {key: ("**{}**" if key in flagged else "{}").format(report.number(ms)) for key, ms in medians.items()}
        columns = ["; ".join(texts[name, size] for size in case.sizes if (name, size) in texts) for name in COLUMNS]
        rows.append([row, "{:,}; {:,} {}".format(*case.sizes, case.unit), *columns, min(map(len, cells.values()))])
        if row == "list" and (ms := medians.get(("CLI", case.sizes[0]))):
            targets.append(under("`aenv ls`, ms", ms, CLI_LIST_MS_MAX, "from its start to its exit"))
    caption = "Medians in milliseconds, small and then ten times larger. Bold marks a gap, or growth beyond the job's."
    return {"tables": {caption: [["Feature", "Sizes", *COLUMNS, "Fewest rounds"], *rows]}, "targets": targets}


def bounds(row, case, medians):
    """Each with the cell that it is about."""
    for (name, size), ms in medians.items():
        label = f"{row} ({case.unit}: {size:,}), {name}, ms"
        if size > case.sizes[0]:
            growth = GROWTH_TOLERANCE * LARGER
            yield (
                (name, size),
                at_most(label, ms, growth * medians[name, case.sizes[0]], f"{growth:g} x small", "growth"),
            )
        if name in ALLOWANCES_MS and ("HTTP", size) in medians:
            programs_run = size if name == "CLI" and case.unit == AT_ONCE else 1
            allowance = ALLOWANCES_MS[name] * programs_run
            bound, rule = GAP_TOLERANCE * medians["HTTP", size] + allowance, f"{GAP_TOLERANCE} x HTTP + {allowance} ms"
            yield (name, size), at_most(label, ms, bound, rule, "gap")
