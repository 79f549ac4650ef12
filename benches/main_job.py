"""Create, run, fork, pause and resume through the stock SDK, beside gVisor, stock QEMU and the bare method."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import trio
from e2b import Sandbox

from benches import gvisor, host, plain_qemu
from benches.report import number
from benches.targets import at_most, beside
from benches.timing import SETTLE_SECONDS, Samples
from benches.workload import COMMAND, FORKS, HELD_MIB, HOLD_MEMORY, RESULT, THINKING_SECONDS, TOUCH_MEMORY
from tests.running_server import eventually, running_server

NOTHING_READY = """
orchestrator.frozen_secs = 0
pool = { network.enabled = false, vmm.enabled = false, warm.enabled = false }
"""
FORK = f"fork {FORKS} of {HELD_MIB} MiB"
RESTED = f"a fork's first command, after {THINKING_SECONDS} s of thinking"

PEERS = {"gvisor": "gVisor", "stock": "stock QEMU"}
REFERENCES = {"bare": "bare method"} | PEERS
# Our case, and what each reference calls the nearest that it has.
CASES = {
    "create until result, warm pool": ("later command", "create until result", "restore until result"),
    "create until result, nothing pooled": ("restore until result", "create until result", "restore until result"),
    "create until running, nothing pooled": ("restore until running", None, "restore until running"),
    "durable pause": ("durable pause",) * 3,
    "resume until result, still frozen": ("later command", "resume until result", "restore until result"),
    "resume until result, from disk": ("restore until result", "resume until result", "restore until result"),
    f"{FORK} until all run": (f"{FORK} until all run",) * 3,
    f"{FORK} until all have a result": (f"{FORK} until all have a result",) * 3,
    RESTED: ("later command", "later command", None),
    "later command": ("later command",) * 3,
}
# Our case, then each bound: its kind, a factor, the reference's case, and milliseconds on top.
TARGETS = [
    ("create until result, warm pool", "must", 1, "bare: later command", 40),
    ("create until result, warm pool", "goal", 0.5, "gvisor: create until result", 0),
    ("create until result, nothing pooled", "must", 1.2, "bare: restore until result", 0),
    ("create until result, nothing pooled", "goal", 0.5, "stock: restore until running", 0),
    ("resume until result, from disk", "must", 1.2, "bare: restore until result", 0),
    ("resume until result, from disk", "goal", 0.5, "stock: restore until running", 0),
    ("durable pause", "must", 1, "bare: durable pause", 20),
    ("durable pause", "goal", 0.5, "gvisor: durable pause", 0),
    ("durable pause", "goal", 0.25, "stock: durable pause", 0),
    ("resume until result, still frozen", "must", 1, "bare: later command", 30),
    ("resume until result, still frozen", "goal", 0.5, "gvisor: resume until result", 0),
    (f"{FORK} until all have a result", "must", 1.2, f"bare: {FORK} until all have a result", 0),
    (f"{FORK} until all run", "goal", 0.25, f"stock: {FORK} until all run", 0),
    ("later command", "must", 1, "bare: later command", 10),
    ("later command", "goal", 0.5, "gvisor: later command", 0),
]

download = gvisor.download


def command(sandbox):
    assert sandbox.commands.run(COMMAND).stdout == RESULT


def with_pools(server, samples, rounds):
    for _ in range(rounds):
        server.wait_for_pools()
        with samples.timing("create until result, warm pool"):
            sandbox = Sandbox.create()
            command(sandbox)
        server.wait_for_pools()
        command(sandbox)
        with samples.timing("later command"):
            command(sandbox)
        with samples.timing("durable pause"):
            sandbox.pause()
        with samples.timing("resume until result, still frozen"):
            command(sandbox.connect())
        (child,) = sandbox.fork()
        time.sleep(THINKING_SECONDS - SETTLE_SECONDS)
        with samples.timing(RESTED):
            command(child)
        server.kill_sandboxes()


def with_nothing_ready(server, samples, rounds):
    for _ in range(rounds):
        with samples.timing("create until result, nothing pooled") as lap:
            sandbox = Sandbox.create()
            lap("create until running, nothing pooled")
            command(sandbox)
        sandbox.pause()
        eventually(lambda: not server.record(sandbox).vm)  # noqa: B023
        with samples.timing("resume until result, from disk"):
            command(sandbox.connect())
        sandbox.kill()


def forks(server, samples, rounds):
    """Returns what the last round's children hold of guest memory, once each has read all of it."""
    with ThreadPoolExecutor(FORKS) as threads:
        for left in reversed(range(rounds)):
            parent = Sandbox.create()  # A new one each time, since a second fork would have less to save.
            parent.commands.run(HOLD_MEMORY + TOUCH_MEMORY)
            server.wait_for_pools()
            with samples.timing(f"{FORK} until all have a result") as lap:
                children = parent.fork(count=FORKS)
                lap(f"{FORK} until all run")
                list(threads.map(command, children))
            if not left:
                list(threads.map(lambda child: child.commands.run(TOUCH_MEMORY, timeout=600), children))
                held = [guest_memory_mib(server.vmm_of(child)) for child in children]
            server.kill_sandboxes()
    return {
        f"{FORK}: guest memory that the children share, MiB": round(sum(pss - own for pss, own in held)),
        f"{FORK}: private guest memory of a child, MiB": round(max(own for _, own in held)),
    }


def guest_memory_mib(pid):
    """The proportional and the private size of a VMM's mapping of guest memory."""
    mapping = Path(f"/proc/{pid}/smaps").read_text().partition("/layers/")[2]
    return [int(re.search(rf"^{field}: +(\d+)", mapping, re.MULTILINE)[1]) / 1024 for field in ("Pss", "Anonymous")]


def measure(rounds):
    samples, fork_rounds = Samples(), (rounds + 1) // 2
    with running_server() as server:
        with_pools(server, samples, rounds)
        figures = forks(server, samples, fork_rounds)
    with running_server(NOTHING_READY) as server:
        with_nothing_ready(server, samples, rounds)
    trio.run(plain_qemu.measure, samples, rounds, fork_rounds, host.accelerator())
    gvisor.measure(samples, rounds)
    return summarise(samples.summary()) | {"figures": figures}


def summarise(times):
    targets, rows, medians = [], [], {}
    for case, kind, factor, reference, extra in TARGETS:
        rule = f"{reference} + {extra} ms" if extra else f"{factor} x {reference}"
        bound = factor * times[reference]["median"] + extra
        targets.append(at_most(f"{case}, ms", times[case]["median"], bound, rule, kind))
    for case, nearest in CASES.items():
        keys = {name: f"{key}: {theirs}" for (key, name), theirs in zip(REFERENCES.items(), nearest, strict=True)}
        row = {name: times.get(key) for name, key in ({"AgentENV": case} | keys).items()}
        cells = [f"{number(each['median'])} ({number(each['p95'])})" if each else "" for each in row.values()]
        rows.append([case, *cells, times[case]["rounds"]])
        ms = medians[case] = {name: each["median"] for name, each in row.items() if each}
        targets += [beside(peer, f"{case}, ms", ms["AgentENV"], ms[peer]) for peer in PEERS.values() if peer in ms]
    caption = "Medians in milliseconds, with the 95th percentile in brackets. A reference shows its nearest case."
    table = [["Case", "AgentENV", *REFERENCES.values(), "Rounds"], *rows]
    return {"tables": {caption: table}, "targets": targets, "medians": medians}
