"""Requests made up from the OpenAPI document, fitting and not, get no 500 and only replies that it describes."""

import random

import hypothesis
import pytest
import schemathesis
from schemathesis import GenerationMode, checks

from tests.running_server import running_server

SEED = 1
EXAMPLES = 6  # For each operation, of each mode.
NO_IMAGE = "not an image"  # So that no request names a registry.


@pytest.fixture(scope="module")
def target(server):
    with running_server("[image.resolver]\nallowed_registries = []") as own:
        quota = {"runningSandboxes": 3, "sandboxes": 6, "templates": 3, "runningMemoryMB": 2048}
        own.http.put("/admin/teams/default/quota", json=quota).raise_for_status()
        yield own


def without_images(value):
    if not isinstance(value, dict):
        return value
    return {
        key: NO_IMAGE if "image" in str(key).lower() and isinstance(each, str) else each for key, each in value.items()
    }


def try_out(target, operation, mode):
    sandbox_id = None
    if "{sandbox_id}" in operation.path:
        target.kill_sandboxes()
        sandbox_id = target.http.post("/v2/sandboxes", json={"timeout": 600}).raise_for_status().json()["sandboxID"]
    choices = random.Random(SEED)

    @hypothesis.seed(SEED)
    @hypothesis.settings(
        max_examples=EXAMPLES,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(operation.as_strategy(generation_mode=mode))
    def send(case):
        path = case.path_parameters = without_images(case.path_parameters or {})
        case.body, case.query = without_images(case.body), without_images(case.query)
        if sandbox_id and choices.random() < 0.8:
            path["sandbox_id"] = sandbox_id
        if "team" in path:
            path["team"] = f"x{path['team']}"  # Never the team whose quota keeps this test small.
        if "images" in operation.tags:
            path.update(dict.fromkeys(path, NO_IMAGE))
        wanted = [checks.not_a_server_error, checks.response_schema_conformance, checks.content_type_conformance]
        response = case.call_and_validate(target.url, headers={"X-API-Key": target.api_key}, checks=wanted, timeout=120)
        statuses.add(response.status_code)

    statuses = set()
    try:
        send()
    except (hypothesis.errors.Unsatisfiable, schemathesis.core.control.SkipTest):
        assert mode == GenerationMode.NEGATIVE  # Some operations take nothing that could be wrong.
    return statuses


def test_generated_requests_get_no_server_error(target):
    document = target.http.get("/openapi.json", headers={"X-API-Key": ""}).json()
    schema = schemathesis.openapi.from_dict(document)
    schema.validate()
    checks.load_all_checks()
    statuses = set()
    for operation in schema.get_all_operations():
        for mode in GenerationMode:
            statuses |= try_out(target, operation.ok(), mode)
    assert {200, 201, 204, 400, 404} <= statuses
    assert "Traceback" not in target.log
