"""Unmodified agent harnesses run the files that the pages under `examples/` tell users to run."""

import json
from collections import Counter

import pytest

from tests import harnesses
from tests.prepared import ROOT
from tests.registry import debian_image, running_registry
from tests.running_server import running_server

EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def hub_server():
    """A server whose only registry has the image that the examples name."""
    with running_registry() as registry:
        registry.push(debian_image(), "python:3.13-bookworm")
        with running_server(f'[image.resolver]\nsearch_registries = ["{registry.host}"]\n') as server:
            yield server


@pytest.fixture
def python(hub_server, tmp_path):
    variables = hub_server.client_variables
    yield lambda name, *arguments: harnesses.python(name, *arguments, home=tmp_path, variables=variables)
    left = hub_server.http.get("/v2/sandboxes").json()
    hub_server.kill_sandboxes()
    assert left == []


@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0)])
def test_harbor_rewards_only_a_solved_task(python, tmp_path, agent, reward):
    tasks = EXAMPLES / "harbor/tasks"
    python("harbor", harnesses.script("harbor"), "run", "--path", tasks, "--env", "e2b", "--agent", agent)
    trials = [json.loads(path.read_text()) for path in tmp_path.glob("jobs/*/*/result.json")]
    assert [trial["exception_info"] for trial in trials] == [None] * 3
    assert {trial["task_name"]: trial["verifier_result"]["rewards"] for trial in trials} == {
        name: {"reward": reward} for name in ("count-errors", "fix-median", "start-server")
    }


def test_inspect_passes_every_self_check_that_its_provider_and_the_protocol_allow(python):
    printed = python("inspect", EXAMPLES / "inspect/self_check.py")
    assert Counter(line.split()[0] for line in printed.splitlines()) == {"PASS": 41, "XFAIL": 9}


def test_the_verifiers_runtime_runs_commands_and_files(python):
    assert python("verifiers", EXAMPLES / "verifiers/runtime.py").splitlines() == shown_in("verifiers")


def test_an_openai_agents_session_runs_commands_and_files_and_resumes(python):
    assert python("openai-agents", EXAMPLES / "openai-agents/session.py").splitlines() == shown_in("openai-agents")


def shown_in(page):
    """The output that a page promises."""
    return (EXAMPLES / page / "README.md").read_text().split("```text\n")[1].split("```")[0].splitlines()
