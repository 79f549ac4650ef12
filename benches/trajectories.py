"""What checkpoints cost the next command, and a tree search against replaying each branch from the start."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from e2b import Sandbox

from agentenv.trajectories import Trajectory, checkpoints
from benches.targets import beside, under
from benches.timing import SETTLE_SECONDS, Samples
from benches.workload import THINKING_SECONDS
from examples import tree_search as task
from tests.running_server import running_server

SLOWDOWN_MAX = 1.1
ROUNDS_PER_SEARCH = 20  # And for each diff of all files.
COMMAND = "echo step >> log"
WITH, WITHOUT = (f"command after {THINKING_SECONDS} s of thinking, {each} checkpoints" for each in ("with", "without"))
# Replaying costs the set-up again for each branch, so the outcome depends on its length.
SET_UPS = {
    "short set-up": (),
    "set-up with a build": ("cp -r /usr/lib/python3*/asyncio ../built && python3 -m compileall -qf ../built",),
}


def time_commands(samples, rounds):
    """The two sandboxes take turns, so that both meet the same host. Returns the size of each step."""
    with Sandbox.create(timeout=3600) as plain, Sandbox.create(timeout=3600, metadata=checkpoints()) as stepping:
        for sandbox in (plain, stepping, plain, stepping):  # The first ones pay for translating code.
            sandbox.commands.run(COMMAND)
        for _ in range(rounds):
            for name, sandbox in ((WITHOUT, plain), (WITH, stepping)):
                sandbox.commands.run(COMMAND)
                time.sleep(THINKING_SECONDS - SETTLE_SECONDS)
                with samples.timing(name):
                    sandbox.commands.run(COMMAND)
                began = time.perf_counter()
                sandbox.commands.run(COMMAND)
                samples[f"command with no thinking, {name.rpartition(', ')[2]}"].append(
                    1000 * (time.perf_counter() - began)
                )
                time.sleep(SETTLE_SECONDS)
        return [step.size_bytes for step in Trajectory(stepping).tree().steps.values() if step.number > 2]


def time_operations(samples, rounds):
    with Sandbox.create(timeout=3600, metadata=checkpoints()) as sandbox:
        task.set_up(sandbox)
        trajectory = Trajectory(sandbox)
        step = trajectory.tree().head
        for number in range(rounds):
            with samples.timing("rollback, and a first command") as lap:
                trajectory.rollback(step)
                lap("rollback")
                sandbox.commands.run(COMMAND)
            trajectory.tree()
            with samples.timing("fork of an earlier step, and a first command"):
                (fork,) = trajectory.fork(step)
                fork.commands.run(COMMAND)
            fork.kill()
            with samples.timing("replay up to that step, and a first command"):
                task.set_up(fresh := Sandbox.create())
                fresh.commands.run(COMMAND)
            fresh.kill()
            with samples.timing("grade with `true`"):
                assert trajectory.grade("true").passed
            for path in ("/home", "/") if number % ROUNDS_PER_SEARCH == 0 else ("/home",):
                with samples.timing(f"diff of {path}"):
                    assert len(trajectory.diff(step, path=path).changes) == 1


def search_by_forks(more):
    with Sandbox.create(timeout=3600, metadata=checkpoints()) as sandbox:
        task.set_up(sandbox, more)
        return max(task.search(Trajectory(sandbox)).values())


def replay(more, earlier, command):
    """Its sandbox is never used again, so the tests can run in it."""
    with Sandbox.create(timeout=3600) as sandbox:
        task.set_up(sandbox, more)
        for each in (*earlier, command):
            task.run(sandbox, each)
        sandbox.files.write(f"{task.REPOSITORY}/hidden.py", task.HIDDEN_TESTS)
        return int(task.run(sandbox, task.TEST) or 0)


def search_by_replay(more):
    chosen = []
    for level in range(len(task.BUGS)):
        commands = task.propose(level)
        with ThreadPoolExecutor(len(commands)) as threads:
            scores = list(threads.map(partial(replay, more, chosen), commands))
        chosen.append(commands[scores.index(max(scores))])
    return max(scores)


def measure(rounds):
    samples = Samples()
    with running_server() as server:
        server.wait_for_pools()
        sizes = time_commands(samples, rounds)
        time_operations(samples, max(1, rounds // 4))
        for case, more in list(SET_UPS.items()) * max(1, rounds // ROUNDS_PER_SEARCH):
            for way, search in (("forks", search_by_forks), ("replay", search_by_replay)):
                server.wait_for_pools()
                with samples.timing(f"tree search by {way}, {case}"):
                    assert search(more) == task.FULL_SCORE
    times = samples.summary()
    ms = {case: each["median"] for case, each in times.items()}
    targets = [under(f"{WITH}, ms", ms[WITH], SLOWDOWN_MAX * ms[WITHOUT], f"{SLOWDOWN_MAX} x that without")]
    for case in SET_UPS:
        by_forks, by_replay = (ms[f"tree search by {way}, {case}"] for way in ("forks", "replay"))
        targets.append(beside("replay", f"tree search, {case}, ms", by_forks, by_replay))
    hurried = (ms[f"command with no thinking, {each} checkpoints"] for each in ("with", "without"))
    targets.append(beside("no checkpoints", "command with no thinking, ms", *hurried))
    return {
        "times": times,
        "targets": targets,
        "figures": {
            "a step that appends one line: median MiB": statistics.median(sizes) / 2**20,
            "a step that appends one line: mean MiB, with merges": statistics.mean(sizes) / 2**20,
        },
    }
