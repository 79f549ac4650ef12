"""A sandbox that rewrites one file and is paused, again and again: its space, its pauses and its resumes."""

import statistics
import time

from e2b import Sandbox

from agentenv.storage.layers import stored_bytes
from benches.repository import LONG_SECONDS, bytes_in, progress
from benches.targets import at_most
from benches.timing import Samples
from tests.running_server import eventually, running_server

FROZEN_SECONDS = 1
SWEEP_SECONDS = 1
ROUNDS_MIN = 5
SIZES_TAKEN = 5
SPARE_MIB = 24  # What each of its two stacks may keep of overwritten data, and its latest captures.


def live_bytes(server, sandbox):
    """What its disk and its memory hold above their bottom layers, which are the template's."""
    snapshot = server.record(sandbox).snapshot
    stacks = (snapshot.disk[1:], snapshot.memory[1:])
    return sum(stored_bytes(*(server.home / "layers" / layer for layer in stack)) for stack in stacks)


def after_pauses(rounds, pauses, sizes_taken=SIZES_TAKEN):
    """Every pause is captured and synced. Only the resumes that are timed wait until the frozen VM is gone.

    The live data is mostly the guest's journal. On disk it grows for one lap of that, which is 1,365 of these syncs.
    In memory it grows for five: each lap leaves other blocks of it in the guest's page cache.
    """
    samples, sizes = Samples(), {}
    with running_server(f"[orchestrator]\nfrozen_secs = {FROZEN_SECONDS}\n") as server:
        server.wait_for_pools()
        before = bytes_in(server.home / "layers")
        sandbox = Sandbox.create(timeout=LONG_SECONDS)
        for number in range(1, pauses + rounds + 1):
            sandbox.commands.run("head -c 64K /dev/urandom > rewritten; sync rewritten")
            began = time.perf_counter()
            sandbox.pause()
            samples["pause"].append((time.perf_counter() - began) * 1000)
            if number % (pauses // sizes_taken) == 0:
                time.sleep(FROZEN_SECONDS + SWEEP_SECONDS)
                stored, live = bytes_in(server.home / "layers") - before, live_bytes(server, sandbox)
                sizes[number] = stored / 2**20, live / 2**20
                progress(f"{number} pauses: {stored >> 20} MiB, and {live >> 20} of live data")
            if number <= rounds or number > pauses:
                eventually(lambda: not server.record(sandbox).vm)
                with samples.timing("first" if number <= rounds else "last"):
                    sandbox.connect(timeout=LONG_SECONDS)
                    sandbox.commands.run("true")
            else:
                sandbox.connect(timeout=LONG_SECONDS)
        waits = server.log.count("a capture waits")
    first_ms, last_ms = (statistics.median(samples[each]) for each in ("first", "last"))
    figures = {
        "median pause, ms": statistics.median(samples["pause"]),
        "slowest pause, ms": max(samples["pause"]),
        "resume and a command after the first pauses, ms": first_ms,
    }
    targets = [
        at_most(f"resume and a command after {pauses} pauses, ms", last_ms, 1.5 * first_ms, "1.5 x after the first"),
        at_most("pauses that waited for a merge", waits, 0, "none"),
    ]
    for number, (stored_mib, live_mib) in sizes.items():
        figures[f"live data after {number} pauses, MiB"] = live_mib
        bound, rule = 3 * live_mib + SPARE_MIB, f"3 x its live data + {SPARE_MIB}, with a merge in hand"
        targets.append(at_most(f"layers after {number} pauses, MiB", stored_mib, bound, rule))
    return {"figures": figures, "targets": targets}


def measure(rounds=5, pauses=2000):
    return after_pauses(max(rounds, ROUNDS_MIN), pauses)
