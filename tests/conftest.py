"""Every test runs in a network namespace with no way out. Those in `system/` use real servers, VMs and clients."""

import os

import pytest
from e2b import Sandbox

from tests.downloads import download_all
from tests.running_server import enter_closed_network, running_server


def pytest_configure():
    if os.geteuid() != 0:
        raise pytest.UsageError("the tests make namespaces and run VMs, so they need root")
    download_all()
    enter_closed_network()


@pytest.fixture(scope="session")
def server():
    with running_server() as server:
        yield server


@pytest.fixture
def own_server(server, request):
    """For a test that kills its server, counts what it holds, or configures it with `@pytest.mark.config(toml)`."""
    marker = request.node.get_closest_marker("config")
    with running_server(marker.args[0] if marker else "") as own:
        yield own


@pytest.fixture
def sandbox(server):
    sandbox = Sandbox.create(timeout=600)
    yield sandbox
    sandbox.kill()
