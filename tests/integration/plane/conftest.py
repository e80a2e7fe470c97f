"""The plane's contract is the same on one Redis and on a cluster, so its tests run on both."""

import pytest

from tests.support.cluster import Cluster
from tests.support.in_process import InProcessFleet
from tests.support.processes import Redis


@pytest.fixture(params=["redis", "cluster"])
def fleet(request, tmp_path):
    with InProcessFleet(request.getfixturevalue(request.param), tmp_path) as fleet:
        yield fleet


@pytest.fixture(params=[Redis, Cluster], ids=["redis", "cluster"])
def empty_fleet(request, tmp_path):
    """Its servers have no other test's keys, so they are quick to scan, and may be emptied."""
    with request.param(tmp_path) as servers, InProcessFleet(servers, tmp_path) as fleet:
        yield fleet
