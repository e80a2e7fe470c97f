"""In this tier, `fleet` and `module_fleet` run inside the test's own process.

A test that has to kill or freeze a gateway, a worker or Redis belongs in tests/e2e.
"""

import pytest

from tests.support.in_process import InProcessFleet


@pytest.fixture
def fleet(in_process_fleet):
    return in_process_fleet


@pytest.fixture(scope="module")
def module_fleet(module_in_process_fleet):
    return module_in_process_fleet


@pytest.fixture(params=["redis", "cluster"])
def fleet_on_each(request, tmp_path):
    """A test that takes it runs on one Redis, and again on a cluster."""
    with InProcessFleet(request.getfixturevalue(request.param), tmp_path) as fleet:
        yield fleet


@pytest.fixture(scope="module", params=["redis", "cluster"])
def module_fleet_on_each(request, tmp_path_factory):
    servers = request.getfixturevalue(request.param)
    with InProcessFleet(servers, tmp_path_factory.mktemp("fleet")) as fleet:
        yield fleet
