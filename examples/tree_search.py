"""Best-of-N tree search: repair three bugs in a copy of Python's `textwrap`, one level of the tree for each.

At each level every proposed edit runs in a fork of the best step so far, and hidden tests score it in a further fork
that is thrown away. A fixed list of proposals stands in for a model. Set E2B_API_URL, E2B_SANDBOX_URL and E2B_API_KEY.
"""

import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from e2b import CommandExitException, Sandbox

from agentenv.trajectories import Trajectory, checkpoints

REPOSITORY = "/home/user/repo"
# The right code, the bug that is planted in its place, and what is proposed for that.
BUGS = [
    (
        "cur_len + l <= width:",
        "cur_len + l + 1 <= width:",
        ["cur_len + l < width:", "cur_len + l <= width:", "cur_len + l =< width:"],
    ),
    (
        "space_left = width - cur_len",
        "space_left = width + cur_len",
        ["space_left = width", "space_left = width - cur_len", "space_left = 1"],
    ),
    (
        "text.strip().split()",
        "text.strip().split(' ')",
        ["text.split(' ')", "text.splitlines()", "text.strip().split()"],
    ),
]
HIDDEN_TESTS = """
from wrapping import shorten, wrap

print(sum([
    wrap("one two six ten", 7) == ["one two", "six ten"],
    wrap("one two six", 6) == ["one", "two", "six"],
    wrap("ab cdefghijklm", 6) == ["ab cde", "fghijk", "lm"],
    shorten("one  \\t two\\n\\nsix", 20) == "one two six",
]))
"""
FULL_SCORE = 4


def edit(old, new):
    escaped = old.replace(".", r"\.")
    return f"sed -i {shlex.quote(f's/{escaped}/{new}/')} wrapping.py"


SET_UP = [
    "cp /usr/lib/python3*/textwrap.py wrapping.py && " + " && ".join(edit(right, bug) for right, bug, _ in BUGS),
    "git init -q && git add . && git -c user.name=demo -c user.email=demo@localhost commit -qm Start",
    "python3 -m venv --without-pip ../venv",
]
TEST = "../venv/bin/python -B hidden.py"


def propose(level):
    """Ask a model here, showing it `tree.path_to(step)`."""
    _, bug, proposals = BUGS[level]
    return [f"{edit(bug, each)} && ../venv/bin/python -B -c 'import wrapping'" for each in proposals]


def run(sandbox, command):
    try:
        return sandbox.commands.run(command, cwd=REPOSITORY, timeout=300).stdout
    except CommandExitException:
        return ""


def set_up(sandbox, more=()):
    sandbox.files.make_dir(REPOSITORY)
    for command in (*SET_UP, *more):
        sandbox.commands.run(command, cwd=REPOSITORY, timeout=300)


def attempt(fork, command):
    """The score, and the step that has it."""
    run(fork, command)
    trajectory = Trajectory(fork)
    files = {f"{REPOSITORY}/hidden.py": HIDDEN_TESTS}
    grade = trajectory.grade(TEST, files=files, cwd=REPOSITORY, timeout=300)
    return int(grade.stdout or 0), trajectory.tree().head


def search(trajectory):
    """Leaves the sandbox at the best step, and returns the score of each step that was tried."""
    scores = {}
    for level in range(len(BUGS)):
        commands = propose(level)
        with ExitStack() as forks, ThreadPoolExecutor(len(commands)) as threads:
            started = map(forks.enter_context, trajectory.fork(trajectory.tree().head, count=len(commands)))
            results = list(threads.map(attempt, list(started), commands))
            trajectory.rollback(max(results, key=lambda result: result[0])[1])  # So it keeps the winner's step.
        scores |= {step.number: score for score, step in results}
    return scores


def show(tree, scores, parent=None, depth=0):
    for step in tree.steps.values():
        if step.parent == parent:
            said = "; ".join(f"{each.text.split(' && ')[0][:70]} -> {each.exit_code}" for each in step.commands)
            score = f"  [{scores[step.number]} of {FULL_SCORE}]" if step.number in scores else ""
            print(f"{'  ' * depth}{step.number}: {said or step.kind}{score}")
            show(tree, scores, step.number, depth + 1)


def main():
    with Sandbox.create(timeout=1800, metadata=checkpoints()) as sandbox:
        set_up(sandbox)
        trajectory = Trajectory(sandbox)
        broken = trajectory.tree().head
        scores = search(trajectory)
        tree = trajectory.tree()
        show(tree, scores)
        print(f"\nStep {tree.head.number} passes {scores[tree.head.number]} of {FULL_SCORE} tests:")
        for change in trajectory.diff(broken, tree.head, path=REPOSITORY, patch=True).changes:
            print(change.patch or f"{change.change}: {change.path}")


if __name__ == "__main__":
    main()
