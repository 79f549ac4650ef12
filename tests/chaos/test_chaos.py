"""Short runs of `make chaos`. Each has a process to itself, for its namespaces."""

import subprocess
import sys

import pytest

from tests.chaos.faults import FAULTS
from tests.prepared import ROOT

pytestmark = pytest.mark.timeout(900)


def chaos(options):
    command = [sys.executable, "-m", "tests.chaos", "--seed", "1", *options.split()]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            output = process.stdout.read()
        except BaseException:
            process.terminate()  # It cleans up.
            raise
    print(output)
    return process.returncode, output


def test_every_kind_of_fault_is_survived_and_nothing_is_leaked():
    status, output = chaos("--faults 36 --cycles 10")
    assert status == 0
    assert [kind for kind in FAULTS if f": {kind} " not in output] == []


def test_a_power_loss_really_discards_what_was_not_synced():
    status, output = chaos("--without-syncs --faults 2 --cycles 0 --settings plain --kinds power --operations resume")
    assert status == 1
    assert "is damaged" in output


def test_an_actor_that_is_killed_while_it_commits_loses_no_sandbox():
    aim = r"--kinds actor --operations pause resume spill rollback --steps \bstore"
    status, output = chaos(f"--faults 8 --cycles 0 --settings plain {aim}")
    assert (status, " store+" in output) == (0, True)
