"""The coordinator's rules, with no I/O. A prompt's embedding is the number that it spells."""

import json
import math

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from duplexfleet.errors import FleetError
from duplexfleet.events import Interact
from duplexfleet.video import VideoSetup
from duplexfleet_workers.api import CameraHandler, PromptHandler
from duplexfleet_workers.models.video.interaction.coordinator import (
    MAX_WAITING,
    REMEMBERED_IDS,
    Coordinator,
)
from tests.rules.test_realtime_parsing import JSON
from tests.support.interaction_oracle import Oracle
from tests.support.video import camera, yaw

SHAPE = 12, 3, 16.0  # Media frames, latent frames, and frames a second.
CHUNK_S = 0.75


class Steered:
    """A session whose first chunk has been made, at time 0, unless it is `fresh`."""

    def __init__(self, fresh=False, shape=SHAPE):
        self.encoded, self.now_s, self.shape = [], 0.0, shape
        handlers = {"camera": CameraHandler(), "prompt": PromptHandler(self.encode)}
        self.coordinator = Coordinator("toy", handlers, VideoSetup("0"))
        if not fresh:
            self.chunk(0)

    def encode(self, prompt):
        self.encoded.append(prompt)
        return np.array([[float(word)] for word in prompt.split()], np.float32)

    def send(self, event_id, after_s=0.0, chunks=None, **parts):
        encoded = {name: json.dumps(part).encode() for name, part in parts.items()}
        prepared = self.coordinator.plan(Interact(event_id, encoded, chunks)).prepare()
        return self.coordinator.accept(prepared, self.now_s + after_s)

    def begin(self, after_s=CHUNK_S):
        self.now_s += after_s
        return self.coordinator.begin_chunk(self.now_s, *self.shape)

    def chunk(self, after_s=CHUNK_S):
        self.coordinator.end_chunk(cue := self.begin(after_s))
        return cue


def ids(cue):
    return " / ".join(",".join(part) or "-" for part in (cue.started, cue.active, cue.completed))


def blend(cue):
    return cue.conditions["prompt"].item(), ids(cue)


def poses(cue):
    return cue.conditions["camera"].matrices()


def along(axis, cue):
    return poses(cue)[:, "xyz".index(axis), 3].round(6).tolist()


def yaws(cue):
    return [round(math.degrees(math.atan2(pose[0, 2], pose[2, 2])), 2) for pose in poses(cue)]


def test_the_last_prompt_wins_and_blends_over_three_chunks():
    session = Steered()
    session.send("a", prompt="100")
    session.send("b", prompt="9")
    assert [blend(session.chunk()) for _ in range(4)] == [
        (3, "b / b / -"),
        (6, "- / b / -"),
        (9, "- / b / b"),
        (9, "- / - / -"),
    ]


def test_a_replaced_prompt_advances_once_more():
    session = Steered()
    session.send("a", prompt="9")
    assert blend(session.chunk()) == (3, "a / a / -")
    session.send("b", prompt="0", chunks=2)
    assert [blend(session.chunk()) for _ in range(2)] == [(3, "b / a,b / -"), (0, "- / b / b")]


def test_a_velocity_starts_on_the_frame_of_its_arrival_and_holds_until_replaced():
    session = Steered()
    session.send("v", 0.3, **camera("velocity", translation=[0, 0, 0.05]))
    cue = session.chunk()
    assert (along("z", cue), ids(cue)) == ([0, 0.05, 0.1], "v / v / -")
    session.send("s", 5, **camera("velocity"))
    cue = session.chunk(5)
    assert (along("z", cue), ids(cue)) == ([0.15, 0.2, 0.2], "s / s / v")


def test_a_target_is_reached_by_a_linear_blend():
    session = Steered()
    session.send("t", chunks=2, **camera(translation=[6, 0, 0], rotation=yaw(90)))
    assert [
        (along("x", cue), yaws(cue), ids(cue)) for cue in (session.chunk(), session.chunk())
    ] == [
        ([1, 2, 3], [14.13, 29.28, 45], "t / t / -"),
        ([4, 5, 6], [60.72, 75.87, 90], "- / - / t"),
    ]


def test_a_velocity_is_in_the_cameras_own_frame():
    session = Steered()
    session.send("v", **camera("velocity", translation=[0, 0, 1], rotation=yaw(90)))
    cue = session.chunk()
    assert poses(cue)[:, :3, 3].round(6).tolist() == [[0, 0, 1], [1, 0, 1], [1, 0, 0]]
    assert ids(cue) == "v / v / -"


def test_a_composite_completes_once_for_each_part():
    session = Steered()
    session.send("y", prompt="9", **camera(translation=[3, 0, 0]))
    cues = [session.chunk() for _ in range(3)]
    assert list(map(blend, cues)) == [(3, "y / y / y"), (6, "- / y / -"), (9, "- / y / y")]
    assert along("x", cues[0]) == [1, 2, 3]


def test_a_composite_with_a_zero_quaternion_changes_nothing_and_costs_no_encoding():
    session = Steered()
    with pytest.raises(FleetError, match="not zero") as refusal:
        session.send("y", prompt="9", **camera(rotation=[0, 0, 0, 0]))
    assert refusal.value.field == "interaction.event.multi_modal_data.camera.data.rotation"
    cue = session.chunk()
    assert (list(cue.conditions), ids(cue), session.encoded) == (["camera"], "- / - / -", [])
    assert session.send("y", prompt="9") == 2


def test_the_camera_exists_before_the_first_chunk_and_the_prompt_is_reported_first():
    session = Steered(fresh=True)
    assert np.array_equal(poses(Steered(fresh=True).chunk()), [np.eye(4)] * 3)
    assert session.send("c", 9, chunks=0, **camera(translation=[1, 0, 0])) == 0
    session.send("p", 9, chunks=0, prompt="4")
    cue = session.chunk(10)
    assert (blend(cue), along("x", cue)) == ((4, "p,c / p / p,c"), [1, 1, 1])


def test_embeddings_of_different_lengths_blend_as_if_padded():
    session = Steered()
    session.send("a", prompt="2 4 6", chunks=2)
    assert session.chunk().conditions["prompt"].tolist() == [[1], [2], [3]]


def test_poses_are_spread_over_the_media_frames():
    session = Steered()
    session.send("t", **camera(translation=[12, 0, 0]))
    path = session.chunk().conditions["camera"]
    assert path.matrices(12)[:, 0, 3].round(6).tolist() == list(range(1, 13))


@pytest.mark.parametrize(
    ("parts", "code", "words"),
    [
        ({}, "invalid_event", "needs a prompt"),
        ({"smell": {}}, "unsupported_modality", "toy cannot be steered by smell"),
        (camera(actions=["w"]), "invalid_event", "actions"),
        (camera("orbit"), "invalid_event", "camera.mode"),
        (camera(translation=[1, 2]), "invalid_event", "camera.data.translation"),
        (camera(translation=[1e300, 0, 0]), "invalid_event", "translation"),
        (camera(rotation=[0, 0, 0, "1"]), "invalid_event", r"rotation\[3\]"),
        (camera(rotation=[0, 0, 0, math.inf]), "invalid_event", "camera"),
        (camera(rotation=[0, 0, 0, 10**400]), "invalid_event", "rotation"),
        (camera(translaton=[1, 0, 0]), "invalid_event", "translaton"),
        ({"camera": {}}, "invalid_event", "data"),
    ],
)
def test_refusals_name_their_cause(parts, code, words):
    with pytest.raises(FleetError, match=words) as refusal:
        Steered().send("x", **parts)
    assert refusal.value.code == code


def test_queues_and_remembered_ids_are_bounded():
    session = Steered()
    for number in range(MAX_WAITING):
        session.send(f"c{number}", **camera())
    with pytest.raises(FleetError, match="over the limit"):
        session.send("both", prompt="1", **camera())
    assert len(session.chunk().started) == MAX_WAITING
    sizes = []
    for number in range(2 * REMEMBERED_IDS):
        session.send(f"{number:05}", prompt="1")
        if (number + 1) % REMEMBERED_IDS == 0:
            sizes.append(sum(map(len, session.coordinator.checkpoint().values())))
    assert sizes[0] == sizes[1]
    with pytest.raises(FleetError, match="has been used"):
        session.send(f"{REMEMBERED_IDS:05}", prompt="1")


LENGTHS = st.lists(st.floats(-100, 100), min_size=3, max_size=3)
# The oracle loses its accuracy on tiny quaternions, and either way round a half turn is right.
ROTATIONS = st.lists(st.integers(-99, 99).map(lambda n: n + math.e), min_size=4, max_size=4)
CAMERAS = st.builds(
    camera, st.sampled_from(["target", "velocity"]), translation=LENGTHS, rotation=ROTATIONS
)
PROMPTS = st.integers(-99, 99).map(lambda number: {"prompt": str(number)})
PARTS = PROMPTS | CAMERAS | st.builds(dict.__or__, PROMPTS, CAMERAS)
EVENTS = st.tuples(st.floats(0, 0.5), st.none() | st.integers(0, 4), PARTS)
HISTORIES = st.lists(st.lists(EVENTS, max_size=4), min_size=1, max_size=6)  # By chunk.


def timed(history):
    """Each chunk's events as (id, time, transition, parts), and the time of its boundary."""
    now_s = 0.0
    for number, events in enumerate(history):
        stamped = [
            (f"{number}.{place}", now_s := now_s + gap_s, chunks, parts)
            for place, (gap_s, chunks, parts) in enumerate(events)
        ]
        yield stamped, (now_s := now_s + 0.1)


def play(session, events):
    session.now_s = 0
    for event_id, at_s, chunks, parts in events:
        session.send(event_id, at_s, chunks, **parts)


def outcome(cue):
    prompt = cue.conditions.get("prompt")
    return cue.index, ids(cue), poses(cue).tolist(), prompt is not None and prompt.tolist()


@given(HISTORIES, st.sampled_from([SHAPE, (33, 9, 24.0), (5, 1, 8.0)]))
def test_it_agrees_with_vllm_omni(history, shape):
    ours, theirs = Steered(True, shape), Oracle()
    for events, boundary_s in timed(history):
        play(ours, events)
        for event_id, at_s, chunks, parts in events:
            theirs.send(event_id, at_s, chunks, **parts)
        cue = ours.chunk(boundary_s)
        embedding, matrices, reported = theirs.chunk(boundary_s, *shape)
        assert (cue.started, cue.active, cue.completed) == reported
        assert cue.conditions.get("prompt", np.zeros(1)).item() == pytest.approx(
            embedding, abs=1e-3
        )
        np.testing.assert_allclose(poses(cue), matrices, atol=1e-6)


BAD_CAMERAS = st.dictionaries(st.sampled_from(["translation", "rotation", "actions"]), JSON)
SUSPECTS = st.fixed_dictionaries(
    {},
    optional={
        "prompt": st.sampled_from(["7", "not a number"]),
        "camera": JSON | BAD_CAMERAS.map(lambda data: {"data": data}),
        "smell": JSON,
    },
)


@settings(max_examples=200)
@given(HISTORIES, st.sampled_from(["new", "0.0", "1.0"]), SUSPECTS | PARTS, st.booleans())
@example([[]], "new", {"prompt": "not a number", **camera()}, False)
@example([[]], "new", {"prompt": "7", **camera(rotation=[5e-324, 0, 0, 0])}, True)
@example([[]], "new", camera(rotation=[1.7e308] * 4), True)
def test_a_refused_event_changes_nothing(history, event_id, parts, is_in_a_chunk):
    session = Steered(fresh=True)
    for events, boundary_s in timed(history):
        session.chunk(0)
        play(session, events)
        session.now_s = boundary_s
    if is_in_a_chunk:
        session.begin(0)
    before = session.coordinator.checkpoint()
    try:
        session.send(event_id, **parts)
    except (FleetError, ValueError):  # The latter is the encoder's own failure.
        assert session.coordinator.checkpoint() == before
    else:
        assert session.coordinator.checkpoint() != before
        assert all(np.isfinite(poses(session.chunk())).all() for _ in range(2))


@given(HISTORIES)
def test_a_checkpoint_in_mid_chunk_gives_the_same_chunks_on_any_clock(history):
    steady, moved = Steered(fresh=True), Steered(fresh=True)
    for events, boundary_s in timed(history):
        steady.now_s = moved.now_s = 0
        cue = steady.begin(boundary_s)
        moved.begin(boundary_s)
        play(steady, events)
        play(moved, events)
        steady.coordinator.end_chunk(cue)
        checkpoint, moved = moved.coordinator.checkpoint(), Steered(fresh=True)
        moved.coordinator.restore(checkpoint)
        assert outcome(moved.chunk(after_s=1234)) == outcome(cue)
        assert moved.coordinator.checkpoint() == steady.coordinator.checkpoint()
