"""What can be known of the images without an engine to build them."""

import fnmatch
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.e2e.deploy.containers import image
from tests.support.processes import ROOT, run

PACKAGES = "gateway", "ops", "shared", "workers"


@pytest.mark.parametrize(
    ("target", "installed"),
    [
        ("gateway", ['"/src[otel,webrtc]"']),
        ("worker-cpu", ["torch", '"/src[$EXTRAS]"']),
        ("worker-cuda", ["torch", '"/src[$EXTRAS]"']),
        ("worker-mage", ["torch", '"/src[mage,otel]"']),
        ("worker-slim", ["silero-vad", '"/src[voice-core,otel]"']),
    ],
)
def test_it_is_pinned_runs_as_a_numbered_user_and_has_torch_only_for_models(target, installed):
    built = image(target)
    uid, _ = built.user.split(":")  # Kubernetes can tell only of a number that it is not root.
    assert int(uid) > 0
    assert any(f"useradd --uid {uid} " in step for step in built.steps)
    installs = [step for step in built.steps if "pip install" in step]
    assert all("--constraint" in step for step in installs)
    assert [step.split()[-1] for step in installs] == installed


@pytest.mark.parametrize("index", ["", "https://download.pytorch.org/whl/cu126"])
def test_torch_and_torchvision_come_from_the_index_that_is_named(index):
    installs = [step for step in image("worker-mage").steps if "pip install" in step]
    assert len(installs) == 2
    for step in installs:
        echo = ["sh", "-c", f"echo {step.partition('pip install')[2]}"]
        words = subprocess.check_output(echo, env={"TORCH_INDEX": index}, text=True).split()
        assert ("--extra-index-url" in words, index in words) == (bool(index), bool(index))


def test_the_build_context_is_enough_for_the_whole_package(tmp_path):
    everything, *kept, left_out = [
        line for line in (ROOT / ".dockerignore").read_text().splitlines() if line[0] != "#"
    ]
    assert (everything, left_out) == ("*", "**/__pycache__")
    context = tmp_path / "src"
    context.mkdir()
    for name in (line.removeprefix("!") for line in kept):
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, context / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            shutil.copy(ROOT / name, context)
    assert (context / "constraints.txt").exists()

    built = run(
        "-m", "hatchling", "build", "--target", "wheel", command=sys.executable, cwd=context
    )
    assert built.returncode == 0, built.stderr
    (wheel,) = (context / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        packed = set(archive.namelist())
    wanted = {
        str(file.relative_to(ROOT / package))
        for package in PACKAGES
        for file in (ROOT / package).rglob("*.*")
        if "__pycache__" not in file.parts
    }
    assert fnmatch.filter(wanted, "*.lua")
    assert wanted <= packed
