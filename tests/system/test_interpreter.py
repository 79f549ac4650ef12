"""The stock `e2b-code-interpreter` against the stock template."""

import base64

import httpx
import pytest
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox

from agentenv.interpreter.events import OUTPUT_BYTES_MAX
from agentenv.trajectories import Command, Trajectory, checkpoints
from agentenv.vmm import interpreter_image
from tests.prepared import prepared_store
from tests.running_server import running_server

CONFIG = "[templates]\ncode_interpreter = true\n"
DRAW = "import random, numpy; [random.random(), numpy.random.rand()]"

pytestmark = pytest.mark.timeout(900)  # The first may have to build the template.


@pytest.fixture(scope="module")
def server():
    with running_server(CONFIG, prepared_store("interpreter", CONFIG, interpreter_image.sources())) as server:
        yield server


@pytest.fixture(scope="module")
def box(server):
    return Sandbox.create(timeout=900, envs={"COLOUR": "green"})


def value(box, code, **options):
    execution = box.run_code(code, **options)
    assert execution.error is None, execution.error.traceback
    return execution.text


def printed(execution):
    return "".join(execution.logs.stdout), "".join(execution.logs.stderr)


def test_state_lasts_and_runs_are_counted(box):
    first, second = box.run_code("x = 6"), box.run_code("x * 7")
    assert (first.results, second.text) == ([], "42")
    assert second.execution_count == first.execution_count + 1
    assert box.commands.list() == []


def test_output_of_the_code_and_its_children_comes_before_the_run_ends(box):
    code = """
import os, sys, time
print('é\\u2028'); print('two', file=sys.stderr)
!echo three; echo four >&2
while not os.path.exists('/tmp/heard'): time.sleep(0.05)
print('five', end='')
"""
    execution = box.run_code(code, on_stdout=lambda out: "three" in out.line and box.files.write("/tmp/heard", ""))
    assert printed(execution) == ("é\u2028\nthree\nfive", "two\nfour\n")


def test_errors_have_a_name_a_value_and_only_the_users_frames(box):
    error = box.run_code("def fail():\n    raise ValueError('no')\nfail()").error
    assert (error.name, error.value) == ("ValueError", "no")
    assert "raise ValueError('no')" in error.traceback
    assert error.traceback.count("File ") == 2
    assert box.run_code("def f(:").error.name == "SyntaxError"
    assert box.run_code("exit()").error.name == "SystemExit"


def test_displays_magics_and_await(box):
    code = """
import asyncio
from IPython.display import Markdown
%env MAGIC=1
display(Markdown('*a*'))
display({'text/x-own': 'b'}, raw=True)
await asyncio.sleep(0, {'n': float('nan')})
"""
    markdown, own, main = box.run_code(code).results
    assert (markdown.markdown, markdown.is_main_result) == ("*a*", False)
    assert own.extra == {"text/x-own": "b"}
    assert (main.json, main.is_main_result) == ({"n": None}, True)


def test_a_table_comes_as_data_and_html(box):
    code = "import pandas as pd; pd.DataFrame({'n': [1, None], 'day': pd.to_datetime(['2024-02-29', None])})"
    (table,) = box.run_code(code).results
    assert table.data == {"n": [1, None], "day": ["2024-02-29T00:00:00", None]}
    assert "<table" in table.html


def test_a_figure_comes_as_a_picture_and_as_charts(box):
    code = """
import matplotlib.pyplot as plt
_, ((a, b), (c, d)) = plt.subplots(2, 2)
a.plot([1, 2], ['low', 'high'], label='level'); a.set_xlabel('Time (s)')
b.barh(['p', 'q'], [3, 4])
c.pie([1, 3], labels=['r', 's'])
d.boxplot([1, 2, 3, 4, 50]);
"""
    (figure,) = box.run_code(code).results
    assert base64.b64decode(figure.png).startswith(b"\x89PNG")
    line, bars, pie, boxes = figure.chart.elements
    assert (line.x_unit, line.y_tick_labels, line.elements[0].points) == ("s", ["low", "high"], [(1, 0), (2, 1)])
    assert [(bar.label, bar.value) for bar in bars.elements] == [("p", 3), ("q", 4)]
    assert [(wedge.label, wedge.angle) for wedge in pie.elements] == [("r", 90), ("s", 270)]
    assert [(each.min, each.median, each.max, each.outliers) for each in boxes.elements] == [(1, 3, 4, [50])]


@pytest.mark.parametrize(("language", "prefix"), [("python", "!"), ("bash", "")])
def test_a_runs_variables_cover_the_sandboxs_for_that_run_only(box, language, prefix):
    code = f"{prefix}printenv COLOUR E2B_SANDBOX_ID"
    assert printed(box.run_code(code, language, envs={"COLOUR": "it's red"}))[0] == f"it's red\n{box.sandbox_id}\n"
    assert printed(box.run_code(code, language))[0] == f"green\n{box.sandbox_id}\n"


def test_contexts_are_separate_and_can_be_restarted_and_removed(box):
    context = box.create_code_context(cwd="/root")
    assert vars(box.list_code_contexts()[-1]) == {"id": context.id, "language": "python", "cwd": "/root"}
    assert value(box, "import os; mine = 1; os.getcwd()", context=context) == "/root"
    assert box.run_code("mine").error.name == "NameError"
    box.restart_code_context(context)
    after = box.run_code("mine", context=context)
    assert (after.error.name, after.execution_count) == ("NameError", 1)
    box.remove_code_context(context)
    with pytest.raises(NotFoundException):
        box.run_code("1", context=context)


def test_bash_keeps_its_state_and_reports_a_failure(box):
    box.run_code("cd /tmp\r\ngreet() { echo hello $PWD; }\r\n", "bash")
    execution = box.run_code("greet; (exit 3)", "bash")
    assert (printed(execution)[0], execution.error.name, execution.error.value) == ("hello /tmp\n", "ExitStatus", "3")


def test_bad_requests_name_their_cause(box):
    with pytest.raises(SandboxException, match="'java' is not supported: use python or bash"):
        box.run_code("1", "java")
    with pytest.raises(SandboxException, match="'/nowhere' is not a directory"):
        box.create_code_context(cwd="/nowhere")
    with pytest.raises(SandboxException, match="'A=B' needs a name without"):
        box.run_code("1", envs={"A=B": "c"})


class HangUp(Exception):
    pass


def hang_up(_):
    raise HangUp


@pytest.mark.parametrize(
    ("language", "endless", "check"),
    [
        ("python", "kept = 1; print()\nwhile True: pass", "print(kept)"),
        ("python", "import asyncio; kept = 1; print(); await asyncio.sleep(999)", "print(kept)"),
        ("bash", "kept=1; f() { echo; while :; do sleep 1; done; }; f; kept=2", "echo $kept"),
    ],
)
def test_a_hang_up_interrupts_the_code_and_keeps_the_state(box, language, endless, check):
    with pytest.raises(HangUp):
        box.run_code(endless, language, on_stdout=hang_up)
    assert printed(box.run_code(check, language)) == ("1\n", "")


def test_the_clients_timeout_is_a_hang_up(box):
    with pytest.raises(TimeoutException):
        box.run_code("import time; time.sleep(999)", timeout=1)
    assert value(box, "1 + 1") == "2"


# The limit is lowered because filling the whole sandbox is slow under emulation.
OUT_OF_MEMORY = """
import os, pathlib
group = pathlib.Path('/sys/fs/cgroup/small'); group.mkdir()
(group / 'memory.max').write_text('20M'); (group / 'cgroup.procs').write_text('0')
b'x' * 10**8
"""


@pytest.mark.parametrize(
    ("code", "cause"), [("import os; os._exit(3)", "exited with status 3"), (OUT_OF_MEMORY, "ran out of memory")]
)
def test_a_context_that_dies_says_why_and_starts_afresh(box, code, cause):
    error = box.run_code(code).error
    assert (error.name, cause in error.value) == ("ContextDied", True)
    assert value(box, "1 + 1") == "2"


def test_output_is_bounded_and_the_error_still_arrives(box):
    execution = box.run_code(
        f"import os; os.write(1, bytes({OUTPUT_BYTES_MAX // 5})); 1 / 0"
    )  # Six bytes each in JSON.
    stdout, stderr = printed(execution)
    assert 0 < len(stdout) <= OUTPUT_BYTES_MAX // 6
    assert "the rest is dropped" in stderr
    assert execution.error.name == "ZeroDivisionError"


@pytest.mark.parametrize("path", ["/execute", "/contexts/%2e%2e/execute", "/%65xecute"])
@pytest.mark.parametrize("token", [{}, {"X-Access-Token": "wrong"}])
def test_running_code_needs_the_sandboxs_token(server, box, path, token):
    headers = {"E2b-Sandbox-Id": box.sandbox_id, "E2b-Sandbox-Port": "49999"} | token
    assert httpx.post(server.url + path, headers=headers, json={"code": "1"}).status_code == 401


def test_a_server_that_was_killed_is_started_again(server):
    box = Sandbox.create(timeout=600, envs={"COLOUR": "green"})
    pid = value(box, "import os; open(f'/proc/{os.getppid()}/stat').read().split()[3]")
    box.commands.run(f"kill -9 {pid}; while kill -0 {pid}; do sleep 0.1; done", user="root")
    assert printed(box.run_code("echo $COLOUR", "bash"))[0] == "green\n"
    box.kill()


def test_new_sandboxes_draw_their_own_numbers_and_forks_carry_on_from_their_parent(server):
    parent, other = Sandbox.create(timeout=600), Sandbox.create(timeout=600)
    ours, theirs = (each.run_code(DRAW).results[0].json for each in (parent, other))
    assert not set(ours) & set(theirs)
    other.kill()

    parent.run_code("import os; items = [1]")
    (child,) = parent.fork()
    assert value(child, DRAW) == value(parent, DRAW)
    assert value(child, "items.append(2); os.environ['E2B_SANDBOX_ID']") == child.sandbox_id
    child.pause()
    assert (value(child.connect(), "items"), value(parent, "items")) == ("[1, 2]", "[1]")


def test_each_run_is_a_step(server):
    with Sandbox.create(metadata=checkpoints()) as box:
        runs = (Command("x = 1", 0), Command("x = 2; 1 / 0", 1))
        for run in runs:
            box.run_code(run.text)
        trajectory = Trajectory(box)
        assert [step.commands for step in trajectory.tree().steps.values()] == [(), runs[:1], runs[1:]]
        trajectory.rollback(1)
        assert value(box, "x") == "1"
