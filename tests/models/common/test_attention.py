"""The decode attention kernel: interpreted, compiled, and on a GPU if there is one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from duplexfleet_workers.models.common.attention.choice import choose_attention, compare_with_plain
from duplexfleet_workers.models.common.attention.plain import attend_plain
from duplexfleet_workers.models.common.self_checks import SelfChecks
from tests.support.processes import ROOT

CPU = torch.device("cpu")


def kernel_checks(which, **variables):
    path = os.pathsep.join([str(Path(sys.prefix, "triton")), os.environ.get("PYTHONPATH", "")])
    result = subprocess.run(
        [sys.executable, "-m", "tests.support.kernel_checks", which],
        env=os.environ | {"PYTHONPATH": path} | variables,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_kernel_equals_sdpa_over_ragged_paused_and_wrapped_rows():
    kernel_checks("interpret", TRITON_INTERPRET="1")


def test_the_kernel_compiles_for_sm_80_and_sm_90(tmp_path):
    lines = kernel_checks("compile", TRITON_CACHE_DIR=str(tmp_path)).splitlines()
    compiled = {tuple(line.split()[:2]) for line in lines}
    assert compiled == {(n, sm) for n in ("attend_in_parts", "merge_parts") for sm in ("80", "90")}


def reads_one_too_many(query, cache, lengths, **options):
    return attend_plain(query, cache, lengths + (lengths > 0), **options)


def ignores_the_prefix(*args, prefix, **options):
    return attend_plain(*args, **options)


def ignores_the_slots(*args, slots, **options):
    return attend_plain(*args, slots=None if slots is None else 0 * slots, **options)


@pytest.mark.parametrize(
    "attend", [attend_plain, reads_one_too_many, ignores_the_prefix, ignores_the_slots]
)
def test_the_check_at_warm_up_finds_a_wrong_kernel(attend, caplog):
    checks = SelfChecks()
    checks.passes("kernel", lambda: compare_with_plain(attend, CPU, torch.bfloat16, 2, 1, 16, True))
    assert checks.failed == ([] if attend is attend_plain else ["kernel"])
    assert ("a slower path replaces the kernel" in caplog.text) == bool(checks.failed)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sizes", [(32, 32, 128, True), (32, 8, 128, False), (15, 5, 64, False)])
def test_the_kernel_passes_its_check_on_a_gpu(dtype, sizes):
    attend = choose_attention(SelfChecks(), torch.device("cuda"), dtype, *sizes)
    assert attend is not attend_plain
