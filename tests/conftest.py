import asyncio

import pytest
from hypothesis import settings

from tests.support.processes import Fleet, Redis

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
async def no_leaked_tasks():
    yield
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        _, leaked = await asyncio.wait(others, timeout=5)
        assert not leaked


@pytest.fixture(scope="session")
def redis(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def fleet(redis, tmp_path):
    """An empty fleet under a key prefix of its own."""
    with Fleet(redis, tmp_path) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def module_fleet(redis, tmp_path_factory):
    with Fleet(redis, tmp_path_factory.mktemp("fleet")) as fleet:
        yield fleet


@pytest.fixture
def disposable_fleet(tmp_path):
    """A fleet whose Redis the test may harm."""
    with Redis(tmp_path) as redis, Fleet(redis, tmp_path) as fleet:
        yield fleet
