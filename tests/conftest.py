import asyncio
import gc
import os
import shutil
import tempfile

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers
from xdist.scheduler import LoadFileScheduling

from tests.support.cluster import Cluster
from tests.support.in_process import InProcessFleet
from tests.support.processes import Fleet, Redis, apart_from_other_fleets

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Hypothesis also draws constants from whichever of the project's modules are imported. A test's
# examples would then depend on the tests that ran before it, and no setting turns that off.
assert callable(providers.is_local_module_file)
providers.is_local_module_file = lambda _: False

# Otherwise each of the hundreds of processes that the tests start would compile the project anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# A developer's own settings would reach the gateways and workers that run in this process.
for name in [name for name in os.environ if name.startswith(("DUPLEXFLEET_", "OTEL_"))]:
    del os.environ[name]
os.environ |= apart_from_other_fleets()
# The graphs of throwaway checkpoints stay out of a developer's cache. A run's processes share one.
_converted_graphs = tempfile.TemporaryDirectory(prefix="duplexfleet-graphs-")
os.environ.setdefault("HF_ASSETS_CACHE", _converted_graphs.name)

SCRIPTED_VOICE = tuple(
    f"tests/models/voice/test_{name}.py" for name in ("audio_routes", "openai", "talk", "vllm")
)
# So that the run ends on short files, and no process is left to finish alone.
LONGEST_FIRST = (
    "tests/models/vision/test_smolvlm.py",
    "tests/e2e/commands/test_chaos.py",
    SCRIPTED_VOICE,
    "tests/e2e/clients/",
    "tests/e2e/playground/",
    "tests/e2e/commands/",
    "tests/e2e/jobs/",
    "tests/e2e/deploy/",
    "tests/e2e/recovery/",
    "tests/e2e/fleet/",
    "tests/integration/",
    "tests/e2e/operations/",
    "tests/models/voice/",
    "tests/models/lockstep/",
    "tests/models/test_",
    "tests/models/video/",
    "",
)


class _Scheduling(LoadFileScheduling):
    """The files that share the scripted voice fleet go to one process, which starts it once."""

    def _split_scope(self, nodeid):
        return "scripted" if nodeid.startswith(SCRIPTED_VOICE) else super()._split_scope(nodeid)


def pytest_xdist_make_scheduler(config, log):
    return _Scheduling(config, log) if config.getvalue("dist") == "loadfile" else None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make a million objects that last, which no collection of garbage need visit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [*map(item.nodeid.startswith, LONGEST_FIRST)].index(True))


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


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Three primaries with replicas, which no test may harm."""
    with Cluster(tmp_path_factory.mktemp("cluster")) as nodes:
        yield nodes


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
def in_process_fleet(redis, tmp_path):
    """Like `fleet`, but its gateways, workers and job runners are threads of this process."""
    with InProcessFleet(redis, tmp_path) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def module_in_process_fleet(redis, tmp_path_factory):
    with InProcessFleet(redis, tmp_path_factory.mktemp("fleet")) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def half_size_smolvlm(tmp_path_factory):
    from tests.support.smolvlm import write_half_size  # It imports torch.

    folder = tmp_path_factory.mktemp("smolvlm")
    yield write_half_size(folder)
    shutil.rmtree(folder)  # It is a gigabyte.


@pytest.fixture
def disposable_fleet(tmp_path):
    """A fleet whose Redis the test may harm."""
    with Redis(tmp_path) as redis, Fleet(redis, tmp_path) as fleet:
        yield fleet
