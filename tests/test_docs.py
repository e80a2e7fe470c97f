"""The manual lists the whole public surface, and its examples are the ones that run."""

import re
import sys

import pytest

from duplexfleet.errors import Code
from duplexfleet.plane.keys import LAYOUT
from duplexfleet.settings import flag_name
from duplexfleet_gateway.settings import GatewaySettings
from duplexfleet_ops.commands.drain import DrainSettings
from duplexfleet_ops.commands.render import RenderSettings
from duplexfleet_ops.commands.talk import TalkSettings
from duplexfleet_ops.commands.watch import WatchSettings
from duplexfleet_ops.launch.fleet import LaunchSettings
from duplexfleet_workers import api, lockstep
from duplexfleet_workers.jobs.settings import RunnerSettings
from duplexfleet_workers.models.lockstep.settings import LockstepSettings
from duplexfleet_workers.models.video.settings import VideoSettings
from duplexfleet_workers.models.vision.settings import VisionSettings
from duplexfleet_workers.models.voice.settings import VoiceSettings
from duplexfleet_workers.runtime.settings import WorkerSettings
from tests.support.footage import clip, plain
from tests.support.processes import ROOT, run

SETTINGS = (
    LockstepSettings,
    GatewaySettings,
    LaunchSettings,
    DrainSettings,
    RenderSettings,
    RunnerSettings,
    TalkSettings,
    VideoSettings,
    VisionSettings,
    VoiceSettings,
    WatchSettings,
    WorkerSettings,
)


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


@pytest.mark.parametrize(
    ("name", "terms"),
    [
        ("errors", list(Code)),
        ("configuration", [flag_name(field) for kind in SETTINGS for field in kind.model_fields]),
        ("python", api.__all__ + lockstep.__all__),
        ("redis", [template.replace("{}", "ID") for template in LAYOUT.values()]),
    ],
)
def test_everything_public_is_documented(name, terms):
    assert [term for term in terms if f"`{term}`" not in page(name)] == []


def test_links_lead_somewhere():
    for file in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", file.read_text()):
            assert (file.parent / target).exists(), (file.name, target)


def test_the_lockstep_example_runs():
    example = re.search(r"```python\n(.*?)```", page("lockstep"), re.DOTALL)[1]
    assert run("-c", example, command=sys.executable).stdout == "24960\n"


def test_the_client_example_runs(fleet, tmp_path):
    fleet.worker("vision", "--adapter", "examples.darkness_alarm:hooks")
    example = re.search(r"```python\n(.*?)```", page("python"), re.DOTALL)[1]
    assert "ws://127.0.0.1:8090" in example
    clip([plain("white")], path=tmp_path / "clip.mp4")
    example = example.replace("ws://127.0.0.1:8090", fleet.gateway().url)
    assert (
        run("-c", example, command=sys.executable, cwd=tmp_path).stdout == "Brightness is 100%.\n"
    )
