"""Installed as users install it, into a new environment far from the checkout."""

import shutil
import signal
import subprocess
import sys

import pytest

from duplexfleet.client import connect
from tests.support.footage import clip, word
from tests.support.processes import ROOT, Process, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def must(*command, cwd=ROOT):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def repository_of_working_tree(folder):
    for name in must("git", "ls-files", "-co", "--exclude-standard").splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "test"]):
        must("git", *command, cwd=folder)
    return folder


async def test_from_a_wheel_without_and_with_the_extra_and_from_a_git_url(tmp_path):
    source, home = repository_of_working_tree(tmp_path / "source"), tmp_path / "home"
    must(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", source)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    must(sys.executable, "-m", "venv", home)
    pip, command = home / "bin" / "pip", home / "bin" / "duplexfleet"
    install = [pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt"]
    clip([word("HELLO")] * 4, path=home / "clip.mp4")

    def up(*kinds):
        return Process([command, "up", *kinds, "--port", 0], tmp_path, cwd=home)

    def url_of(launcher):
        return launcher.wait_for_line(r"connect to (\S+)", patience_s=280)[1]

    try:
        must(*install, wheel)
        assert "torch" not in must(pip, "list")
        (line,) = run("up", "vision", command=command, cwd=home).stderr.splitlines()
        assert "pip install '.[vision]'" in line
        with up() as launcher:
            async with connect(url_of(launcher), model="echo") as session:
                await session.send_text("no torch")
                await session.finish()
                assert await session.reply() == "no torch"

        must(pip, "uninstall", "--yes", "duplexfleet")
        must(*install, f"duplexfleet @ git+file://localhost{source}")
        with up("video") as launcher:
            rendering = ["a lake", "--seconds", 0.5, "--url", url_of(launcher)]
            assert run("render", *rendering, command=command, cwd=home).returncode == 0

        must(*install, "--force-reinstall", "--no-deps", wheel)
        must(*install, f"{wheel}[vision]")
        with up("vision") as launcher:
            asked = ["clip.mp4", "--ask", "What is written here?", "--url", url_of(launcher)]
            assert "HELLO" in run("watch", *asked, command=command, cwd=home).stdout.upper()
            launcher.signal(signal.SIGINT)
            assert launcher.wait() == 0
    finally:
        shutil.rmtree(home)  # It is over a gigabyte.
