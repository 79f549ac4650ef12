"""One fleet for all these tests. It also takes the place of `server`, for those that `unchanged.toml` borrows."""

import importlib.util
import os
import tomllib

import pytest

from tests.cluster.fleet import running_fleet
from tests.prepared import ROOT
from tests.teams import new_team


@pytest.fixture(scope="package")
def fleet():
    with running_fleet() as fleet:
        yield fleet


@pytest.fixture(scope="package")
def server(fleet):
    return fleet


@pytest.fixture
def api(fleet):
    """A team of the test's own."""
    with new_team(fleet) as http:
        yield http


def pytest_collect_file(file_path, parent):
    return _Borrowed.from_parent(parent, path=file_path) if file_path.name == "unchanged.toml" else None


class _Borrowed(pytest.File):
    def collect(self):
        for name, lists in tomllib.loads(self.path.read_text()).items():
            path, nodeid = ROOT / f"tests/system/{name}.py", f"{self.nodeid}::{name}"
            module = _Copy.from_parent(self, name=name, path=path, nodeid=nodeid)
            module.chosen, module.left_out = lists.get("always", []), lists.get("never", [])
            yield module


class _Copy(pytest.Module):
    def _getobj(self):
        """Imported anew, since pytest gives a module's fixtures only to the first node that it is collected under."""
        spec = importlib.util.spec_from_file_location(f"borrowed_{self.name}", self.path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    def collect(self):
        tests = {}
        for each in super().collect():
            tests.setdefault(each.originalname.removeprefix("test_"), []).append(each)
        assert not (unknown := {*self.chosen, *self.left_out} - tests.keys()), f"{self.name} has no {unknown}"
        names = (
            [name for name in tests if name not in self.left_out] if os.environ.get("AENV_TEST_ALL") else self.chosen
        )
        return [each for name in names for each in tests[name] if "own_server" not in each.fixturenames]
