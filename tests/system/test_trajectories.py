"""Trajectory trees, through the stock client and the helper."""

import asyncio
import json
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime

import httpx
import pytest
from e2b import AsyncSandbox, CommandExitException, NotFoundException, Sandbox, SandboxException

from agentenv.trajectories import AsyncTrajectory, Command, Trajectory, checkpoints
from tests.guest_commands import run
from tests.prepared import ROOT
from tests.running_server import eventually
from tests.teams import new_team

MIB = 1 << 20
PINNED = datetime(2001, 2, 3, 4, 5, 6, tzinfo=UTC)
DRAW = "head -c 8 /dev/urandom | od -An -tx8; echo $SRANDOM; mktemp -u"
# It answers each line in the pipe `ask` with a number from the generator that it made before any fork.
WARM_PROCESS = """
import fcntl, os, random, signal, socket

hook = socket.socket(socket.AF_UNIX)
hook.connect("/run/agentenv-reseed.sock")
signal.signal(signal.SIGIO, lambda *_: random.seed(hook.recv(4096)))
fcntl.fcntl(hook, fcntl.F_SETOWN, os.getpid())
fcntl.fcntl(hook, fcntl.F_SETFL, os.O_ASYNC)

os.mkfifo("ask")
print("ready", flush=True)
while open("ask").read():
    with open("answer", "w") as answer:
        print(random.random(), file=answer)
"""


@pytest.fixture
def team(server):
    with new_team(server) as http:
        yield http


def started(keep=None, **options):
    sandbox = Sandbox.create(timeout=600, metadata=checkpoints(keep), **options)
    return sandbox, Trajectory(sandbox)


def restorable(trajectory):
    return [number for number, step in trajectory.tree().steps.items() if step.restorable]


def has_grading_fork(server):
    with closing(sqlite3.connect(f"file:{server.home}/records.db?mode=ro", uri=True)) as database:
        records = [json.loads(record) for (record,) in database.execute("SELECT record FROM sandboxes")]
    return any(each["settings"]["template_id"] == "grading" and not each["ending"] for each in records)


def test_each_command_is_a_step_that_holds_nothing_of_the_next(team):
    sandbox, trajectory = started(envs={"KEPT": "yes"})
    for number in (1, 2, 3):  # With no pause, so each request arrives while a checkpoint is being taken.
        sandbox.files.write(f"written-{number}", "")
        run(sandbox, f"echo {number} >> log; echo {number} > /dev/shm/memory")
    with pytest.raises(CommandExitException):
        run(sandbox, "exit 7")
    tree = trajectory.tree()
    assert [(step.number, step.parent, step.kind) for step in tree.path_to(tree.head)] == [
        (0, None, "start"),
        *((number, number - 1, "command") for number in (1, 2, 3, 4)),
    ]
    assert tree.steps[2].commands == (Command("echo 2 >> log; echo 2 > /dev/shm/memory", 0),)
    assert tree.head.commands == (Command("exit 7", 7),)

    assert trajectory.rollback(2) == tree.steps[2] == trajectory.tree().head
    assert run(sandbox, "echo $KEPT $(cat log /dev/shm/memory) written-*") == "yes 1 2 2 written-1 written-2"
    assert trajectory.tree().head.parent == 2
    trajectory.rollback(0)
    assert run(sandbox, "echo $KEPT $HOSTNAME; ls") == f"yes {sandbox.sandbox_id}"
    trajectory.rollback(3)  # A step that was left behind is still there.
    assert sandbox.files.read("log") == "1\n2\n3\n"


def test_commands_side_by_side_are_each_listed_once_and_lose_no_output(team):
    sandbox, trajectory = started()
    commands = [f"seq {number}000" for number in range(1, 7)]
    with ThreadPoolExecutor(3) as threads:
        outputs = list(threads.map(lambda command: run(sandbox, command), commands))
    assert [len(output.split()) for output in outputs] == [1000, 2000, 3000, 4000, 5000, 6000]
    assert sorted(each.text for step in trajectory.tree().steps.values() for each in step.commands) == commands


def test_a_rollback_ends_streams_and_brings_back_the_processes_of_its_step(team):
    sandbox, trajectory = started()
    early = sandbox.commands.run("echo ready; read line; exit $line", background=True, stdin=True, timeout=0)
    next(iter(early))
    early.disconnect()
    eventually(lambda: trajectory.tree().head.commands == (Command("echo ready; read line; exit $line", None),))
    step = trajectory.tree().head
    following = sandbox.commands.connect(early.pid, timeout=0)
    sandbox.commands.run("sleep 1000", background=True, timeout=0)
    trajectory.rollback(step)
    with pytest.raises(SandboxException, match="rolled back"):
        following.wait()
    assert [each.pid for each in sandbox.commands.list()] == [early.pid]
    assert trajectory.tree().head == step

    following = sandbox.commands.connect(early.pid)
    sandbox.commands.send_stdin(early.pid, "3\n")
    with pytest.raises(CommandExitException):
        following.wait()
    assert trajectory.tree().head.commands == (Command("echo ready; read line; exit $line", 3),)


def test_a_step_holds_only_what_it_changed(team):
    sandbox, trajectory = started()
    run(
        sandbox,
        "tr '\\0' x < /dev/zero | head -c 1M > /tmp/one; for n in $(seq 80); do cat /tmp/one; done > /dev/shm/big",
    )
    run(sandbox, "echo small > file")
    start, large, small = trajectory.tree().steps.values()
    assert start.size_bytes == 0
    assert 80 * MIB < large.size_bytes < 100 * MIB
    assert small.size_bytes < 8 * MIB


def test_forks_share_one_tree_and_keep_what_they_come_from(team):
    sandbox, trajectory = started()
    run(sandbox, "echo one > file")
    run(sandbox, "echo two > file")
    (early,) = trajectory.fork(1, timeout=600)
    (late,) = sandbox.fork()
    assert run(early, "cat file") == "one"
    assert trajectory.tree().steps[4].sandbox_id == early.sandbox_id
    assert run(late, "cat file") == "two"
    steps = Trajectory(early).tree().steps
    assert [(step.parent, step.kind) for step in steps.values()][3:] == [(2, "fork"), (1, "command"), (3, "command")]

    Trajectory(early).rollback(5)
    assert sandbox.files.read("file") == early.files.read("file") == "two\n"
    run(early, "true")
    late.kill()
    sandbox.kill()
    assert restorable(Trajectory(early)) == [0, 1, 2, 3, 4, 5, 6]
    Trajectory(early).rollback(4)
    assert restorable(Trajectory(early)) == [0, 1, 4, 6]
    assert len(Trajectory(early).tree().steps) == 7
    assert [(each["state"], each["forkedAtStep"]) for each in team.get("/sandbox-trees").json()] == [
        ("ended", None),
        ("running", 1),
    ]


def test_a_sandbox_without_the_metadata_has_a_fork_tree_and_manual_checkpoints(team):
    sandbox = Sandbox.create(timeout=600)
    trajectory = Trajectory(sandbox)
    run(sandbox, "echo one > file")
    (child,) = sandbox.fork()
    branches = team.get("/sandbox-trees").json()
    assert [(each["sandboxID"], each["parentID"], each["rootID"]) for each in branches] == [
        (sandbox.sandbox_id, None, sandbox.sandbox_id),
        (child.sandbox_id, sandbox.sandbox_id, sandbox.sandbox_id),
    ]
    assert trajectory.tree().steps == {}
    with pytest.raises(SandboxException, match="has no checkpoint"):
        trajectory.rollback()

    step = trajectory.checkpoint("before the edit")
    run(sandbox, "echo two > file")
    sandbox.set_timeout(0)  # It pauses, and must not do so again as soon as it is rolled back.
    eventually(lambda: sandbox.get_info().state == "paused")
    assert trajectory.grade("cat file").stdout == "two\n"
    assert trajectory.rollback() == step
    assert (step.label, run(sandbox, "cat file")) == ("before the edit", "one")
    trajectory.delete(step)
    with pytest.raises(SandboxException, match="can no longer be restored"):
        trajectory.fork(step)


def test_steps_outlive_the_server_and_go_when_nothing_needs_them(own_server):
    def layers():
        return {path.name for path in (own_server.home / "layers").iterdir()}

    sandbox, trajectory = started(keep=2)
    before = layers()
    trajectory.checkpoint("kept")
    for number in (2, 3, 4, 5):
        run(sandbox, f"echo {number} > file")
    trajectory.rollback(4)
    tree = trajectory.tree()
    assert restorable(trajectory) == [0, 1, 4, 5]

    own_server.kill()
    own_server.start()
    assert trajectory.tree() == tree
    (own_server.home / "layers/stray").touch()
    sandbox.pause()  # It frees a layer, which calls the sweeper.
    eventually(lambda: "stray" not in layers())
    trajectory.rollback(5)
    assert sandbox.files.read("file") == "5\n"
    sandbox.kill()
    eventually(lambda: layers() <= before)


def test_a_diff_names_what_changed_between_any_two_steps(team):
    sandbox, trajectory = started()
    run(sandbox, "mkdir work; cd work; printf 'a\\nb\\n' | tee edited removed touched mode; ln -s a link")
    left, right = trajectory.fork(1, count=2, clock=PINNED)
    run(left, "cd work; echo left > both")
    run(
        right,
        "cd work; echo rite > both; touch -r edited touched; printf 'a\\nc\\n' > edited; touch -r touched edited; "
        "rm removed; chmod 700 mode; ln -sf b link; mkdir new; printf '\\0' > $'new/\\xff'",
    )
    diff = trajectory.diff(Trajectory(left).tree().head, Trajectory(right).tree().head, path="/home", patch=True)
    changes = {each.path.removeprefix("/home/user/work/"): each for each in diff.changes}
    assert {path: (each.change, each.type) for path, each in changes.items()} == {
        "both": ("modified", "file"),
        "edited": ("modified", "file"),
        "link": ("modified", "symlink"),
        "mode": ("modified", "file"),
        "new": ("added", "directory"),
        "new/\\xff": ("added", "file"),
        "removed": ("removed", "file"),
    }
    path = "/home/user/work/edited"
    assert changes["edited"].patch == f"--- a{path}\n+++ b{path}\n@@ -1,2 +1,2 @@\n a\n-b\n+c\n"
    assert (changes["mode"].mode_before, changes["mode"].mode_after, changes["mode"].patch) == ("644", "700", None)

    sandbox.files.write("/etc/unsaved", "", user="root")
    sandbox.files.write("/run/in-memory", "", user="root")
    assert [each.path for each in trajectory.diff().changes] == ["/etc/unsaved"]


def test_grading_leaves_no_trace(server, team):
    sandbox, trajectory = started(envs={"KEPT": "yes"})
    run(sandbox, "echo 41 > answer")
    sandbox.files.write("answer", "42\n")
    files = {"hidden/test.sh": "echo $KEPT; cat binary >&2; grep -q 42 answer", "binary": b"\xff"}
    grade = trajectory.grade("bash hidden/test.sh", files=files)
    assert (grade.passed, grade.stdout, grade.stderr) == (True, "yes\n", "\ufffd")
    assert trajectory.grade("bash hidden/test.sh", 1, files=files).exit_code == 1
    assert trajectory.grade("sleep 1000", timeout=0.2).timed_out
    with pytest.raises(SandboxException, match="cwd '/missing' does not exist"):
        trajectory.grade("true", cwd="/missing")
    with pytest.raises(httpx.TimeoutException):
        team.post(f"/sandboxes/{sandbox.sandbox_id}/grade", json={"command": "sleep 1000", "timeout": 1000}, timeout=1)
    eventually(lambda: not has_grading_fork(server))
    assert list(trajectory.tree().steps) == [0, 1]
    assert len(team.get("/v2/sandboxes").json()) == len(team.get("/sandbox-trees").json()) == 1
    assert run(sandbox, "ls") == "answer"


def test_pinned_forks_repeat_and_warm_processes_reseed(team):
    def episode(fork):
        """The year, what new commands draw, and what the warm process draws."""
        year, drawn = run(fork, "date -u +%Y"), run(fork, DRAW)
        return int(year), drawn.split(), run(fork, "echo > ask; cat answer")

    sandbox, trajectory = started()
    sandbox.files.write("warm.py", WARM_PROCESS)
    next(iter(sandbox.commands.run("mkfifo answer; exec python3 warm.py", background=True, timeout=0)))
    step = trajectory.checkpoint()
    twins = trajectory.fork(step, count=2, clock=PINNED, seed=7)
    (other,) = trajectory.fork(step, seed=8)
    first, second = map(episode, twins)
    assert first == second
    assert first[0] == PINNED.year  # It has been through checkpoints since.

    twins[0].pause()
    assert run(twins[0].connect(), "date -u +%Y") == str(PINNED.year)
    unpinned = [*map(episode, Trajectory(twins[0]).fork(count=2)), episode(other), episode(sandbox)]
    trajectory.rollback(step)
    unpinned.append(episode(sandbox))
    assert {year for year, _, _ in unpinned} == {time.gmtime().tm_year}
    draws = [each for _, drawn, warm in (first, *unpinned) for each in (*drawn, warm)]
    assert len(set(draws)) == len(draws) == 24


def test_bad_requests_and_other_teams_are_refused(server, team):
    with pytest.raises(SandboxException, match="must be true, false, or how many to keep"):
        Sandbox.create(metadata={"agentenv.checkpoints": "always"})
    sandbox, trajectory = started()
    with pytest.raises(NotFoundException, match="has no step 9"):
        trajectory.rollback(9)
    with pytest.raises(SandboxException, match="no earlier step"):
        trajectory.diff(after=0)
    with pytest.raises(SandboxException, match="absolute path"):
        trajectory.diff(path="home")
    with pytest.raises(SandboxException, match="timezone"):
        trajectory.fork(clock=datetime(2030, 1, 1))
    with pytest.raises(SandboxException, match="years 1971 to 2199"):
        trajectory.fork(clock=datetime(1, 1, 1, tzinfo=UTC))
    for route in ("GET steps", "POST steps", "DELETE steps/0", "POST rollback", "POST fork", "GET diff", "POST grade"):
        method, path = route.split()
        refusal = server.http.request(method, f"/sandboxes/{sandbox.sandbox_id}/{path}", json={"command": "true"})
        assert refusal.status_code == 404, route
    assert sandbox.sandbox_id not in server.http.get("/sandbox-trees").text


def test_the_async_helper_does_the_same(team):
    async def tour():
        sandbox = await AsyncSandbox.create(timeout=600)
        trajectory = AsyncTrajectory(sandbox)
        step = await trajectory.checkpoint()
        await sandbox.files.write("file", "")
        assert [each.path for each in (await trajectory.diff(path="/home")).changes] == ["/home/user/file"]
        assert (await trajectory.grade("test -f file")).passed
        (fork,) = await trajectory.fork(step)
        assert await trajectory.rollback() == step
        assert not await sandbox.files.exists("file") and not await fork.files.exists("file")
        await trajectory.delete(step)
        assert not (await trajectory.tree()).head.restorable

    asyncio.run(tour())


def test_the_example_finds_all_three_repairs(team):
    printed = subprocess.check_output([sys.executable, "-m", "examples.tree_search"], cwd=ROOT, text=True)
    assert "passes 4 of 4 tests" in printed
    assert [line[1:].strip() for line in printed.splitlines() if line.startswith("+ ")] == [
        "space_left = width - cur_len",
        "if cur_len + l <= width:",
        "return w.fill(' '.join(text.strip().split()))",
    ]
    assert team.get("/v2/sandboxes").json() == []


def test_the_first_example_of_the_manual_runs(team, capsys):
    exec((ROOT / "docs/trajectories.md").read_text().split("```")[1].removeprefix("python"), {})
    assert "-42" in capsys.readouterr().out


def test_the_helper_imports_nothing_of_the_server():
    script = "import sys, agentenv.trajectories; print(*sorted(m for m in sys.modules if m.startswith('agentenv')))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT) == b"agentenv agentenv.trajectories\n"
