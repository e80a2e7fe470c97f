import json
import subprocess
import sys

import pytest

from duplexfleet_workers.models.lockstep.engine import bench
from duplexfleet_workers.models.lockstep.engine.temporal import TemporalTransformer
from tests.support.bare_machine import run_module_with_only
from tests.support.mimi_oracle import moshi_loaders


def test_the_module_runs_with_only_torch_numpy_and_safetensors():
    command = [
        sys.executable,
        "-c",
        run_module_with_only(bench.__name__),
        "--device=cpu",
        "--rows=1,2",
        "--ticks=2",
        "--json",
    ]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    lines = [(result["rows"], result["context"], result["speedup"]) for result in report["ticks"]]
    assert lines == [(rows, context, None) for rows in (1, 2) for context in ("empty", "full")]
    assert "moshi was not run" in bench.describe(report)


def test_the_moshi_package_is_timed_beside_the_engine(monkeypatch):
    moshi_loaders()
    kv_lengths, step = [], TemporalTransformer.step
    monkeypatch.setattr(
        TemporalTransformer, "step", lambda *args: kv_lengths.append(args[-1]) or step(*args)
    )
    report = bench.measure("random-tiny", "cpu", "auto", [2], ticks=2)
    for result in report["ticks"]:
        ratio = result["moshi_ms"]["median"] / result["ms"]["median"]
        assert result["speedup"] == pytest.approx(ratio, abs=0.01)
    assert kv_lengths[-12:] == [1, 2, 3, 4, 5, 6, *[512] * 6]
    assert report["prefill"]["slices"] == 3
    assert not report["notes"]


@pytest.mark.parametrize(
    ("device", "dtype", "rows"),
    [("cpu", "int8", [1]), ("abacus", "auto", [1]), ("cpu", "auto", [0])],
)
def test_bad_options_are_refused(device, dtype, rows):
    with pytest.raises(ValueError, match=r"dtype|not a device|positive"):
        bench.measure("random-tiny", device, dtype, rows, ticks=1)
