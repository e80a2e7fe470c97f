"""`duplexfleet render`, and its scripts."""

import json
import re
import signal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from duplexfleet.errors import SetupError
from duplexfleet_ops.commands.render import when_to_send
from duplexfleet_ops.video_client import Config
from duplexfleet_ops.video_script import read_script
from tests.rules.test_realtime_parsing import JSON
from tests.support.processes import DUPLEXFLEET, ROOT, Process, run
from tests.support.video import decoded, white_ball_at
from tests.support.waiting import until

SCRIPT = '{"at": 2, "prompt": "café\u2028bleu"}\n{"at": 0.5, "camera": {"data": {}}}\n'


@pytest.fixture(scope="module")
def small(module_fleet):
    module_fleet.worker("video", "--model", "preview")
    return "--url", module_fleet.gateway().url, "--size", "160x96"


def test_the_example_script_steers_the_video(small, tmp_path):
    script, output = ROOT / "examples" / "steps.jsonl", tmp_path / "out.mp4"
    result = run("render", "a navy night", "-o", output, "--script", script, "--seconds", 6, *small)
    assert result.returncode == 0, result.stderr
    assert re.findall(r"line (\d) begins", result.stderr) == ["1", "2"]
    assert "line 3 had no effect" in result.stderr
    frames = decoded(output.read_bytes())
    assert len(frames) == 96
    assert white_ball_at(frames[0])[0] > white_ball_at(frames[-1])[0] + 0.1
    assert frames[0, 20, -4, 0] < 50 < frames[-1, 20, -4, 0]
    assert [file.name for file in tmp_path.iterdir()] == ["out.mp4"]


def test_a_refused_step_is_named_and_a_large_photo_is_shrunk(small, tmp_path):
    (tmp_path / "s.jsonl").write_text('\n{"at": 0, "camera": {"mode": "[orbit]", "data": {}}}')
    noise = np.random.default_rng(0).integers(0, 256, (400, 5000, 3), np.uint8)
    Image.fromarray(noise).save(tmp_path / "photo.bmp")
    given = "--script", "s.jsonl", "--image", "photo.bmp", "--seconds", 2
    result = run("render", "a lake", *given, *small, cwd=tmp_path)
    assert result.returncode == 1
    assert re.search(r"line 2 was refused: .*camera\.mode.*\[orbit\]", result.stderr)
    assert len(decoded((tmp_path / "video.mp4").read_bytes())) == 32


def test_ctrl_c_keeps_a_video_that_plays(small, tmp_path):
    command = [DUPLEXFLEET, "render", "a lake", "--seconds", 600, *small]
    with Process(command, tmp_path, cwd=tmp_path) as render:
        partial = tmp_path / "video.partial.mp4"
        until(lambda: partial.exists() and partial.stat().st_size)
        render.signal(signal.SIGINT)
        assert render.wait() == 130
    length_s = float(re.search(r"(\S+) s of video", render.log)[1])
    assert len(decoded((tmp_path / "video.mp4").read_bytes())) == length_s * 16


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--seconds 9999", "limit of 600 s"),
        ("-o out.webm", "name it out.mp4"),
        ("--script missing.jsonl", "cannot read missing.jsonl"),
    ],
)
def test_a_failure_is_one_line_and_leaves_the_old_file(small, tmp_path, flags, words):
    for name in ("video.mp4", "video.partial.mp4"):
        (tmp_path / name).write_text("old")
    (line,) = run("render", "a lake", *flags.split(), *small, cwd=tmp_path).stderr.splitlines()
    assert words in line
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old", "old"]


@pytest.mark.parametrize("at_s", [1.5, 1.6, 2.99, 3.0, 7.6])
def test_a_step_is_sent_while_the_server_gathers_events_for_its_chunk(at_s):
    config = Config("", 0, 0, 16, 0, chunk_frames=12, ahead_seconds=0.75, modalities=[])
    boundary_s = (at_s // 0.75 - 1) * 0.75  # On the playhead, of the chunk that holds that time.
    assert boundary_s - 0.75 <= when_to_send(at_s, config) <= boundary_s - 0.1


def steps_of(data, path):
    path.write_bytes(data)
    return [(step.at_s, step.interaction["event"]) for step in read_script(path)]


@pytest.mark.parametrize(
    "data",
    [
        SCRIPT.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        SCRIPT.rstrip().encode("utf-16"),
        SCRIPT.replace("0.5", '"0.5"').encode(),
    ],
)
def test_a_script_as_people_save_it_reads_like_a_clean_one(data, tmp_path):
    clean = steps_of(SCRIPT.encode(), tmp_path / "clean")
    assert [at_s for at_s, _ in clean] == [0.5, 2]
    assert steps_of(data, tmp_path / "saved") == clean


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"at": 1, "promt": "a"}', "unknown field `promt`"),
        (b'{"prompt": "a"}', "missing required field `at`"),
        (b'{"at": 1}', "needs a prompt"),
        (b'{"at": 1, "prompt": " "}', "blank"),
        (b'{"at": 1, "prompt": "a", "prompt": "b"}', "prompt is given twice"),
        (b'{"at": 1, "camera": {"data": {"translation": [NaN, 0, 0]}}}', "not JSON compliant"),
        (b'{"at": 1, "prompt": "caf\xe9"}', "not UTF-8"),
        (b"at 1: a storm", "not one JSON object"),
    ],
)
def test_a_bad_line_is_named(line, words, tmp_path):
    with pytest.raises(SetupError, match=f"line 3: .*{words}"):
        steps_of(SCRIPT.encode() + line, tmp_path / "script")


KEYS = st.sampled_from(["at", "prompt", "camera", "multi_modal_data", "transition_chunks"])
LINES = st.dictionaries(KEYS, JSON).map(lambda line: json.dumps({"at": 1} | line).encode())


@given(data=st.binary() | LINES)
def test_any_script_gives_steps_or_a_line_that_explains(data, tmp_path_factory):
    try:
        steps = steps_of(data, tmp_path_factory.getbasetemp() / "script.jsonl")
    except SetupError as error:
        assert "script.jsonl" in str(error)  # noqa: PT017
    else:
        assert all(at_s >= 0 and any(event.values()) for at_s, event in steps)
