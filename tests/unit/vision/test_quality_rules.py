"""The list of events and the scoring of `bench vision`."""

import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplexfleet.errors import SetupError
from duplexfleet_bench.vision.first_word import choose_events
from duplexfleet_bench.vision_quality.command import VTEST_EVENTS
from duplexfleet_bench.vision_quality.labels import Camera, Crop, Presence, read_cameras
from duplexfleet_bench.vision_quality.scoring import Remark, false_alarms, names_a_person, score

HEADER = "start_s,end_s,what,crop\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("events") / "events.csv"

    def read(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_cameras(path, 60, (640, 480))

    return read


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_spreadsheets_list_is_read(read, delimiter):
    text = '\ufeff\r\nWhat, Start_s ,END_S,note\r\n,,,\r\nperson,7,19.5,"a, b"\r\nbottle,0\r\n'
    presences = [Presence(7, 19.5, "person"), Presence(0, math.inf, "bottle")]
    assert read(text.replace(",", delimiter)) == [Camera(None, presences)]


def test_each_crop_is_a_camera_and_a_camera_may_have_no_events(read):
    assert read(HEADER) == [Camera(None)]
    assert read(HEADER + "1,2,dog,40x30+600+450\n,,,8x8+0+0\n") == [
        Camera(Crop(600, 450, 640, 480), [Presence(1, 2, "dog")]),
        Camera(Crop(0, 0, 8, 8)),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("from,to,what\n", "line 1: the header must have"),
        ("start_s,end_s,what,what\n", "what twice"),
        (HEADER.encode("utf-16"), "UTF-8"),
        (HEADER + '1,2,"person\n3,4,person\n', "must be CSV"),
        (HEADER + "\n0:07,9,person", "line 3: start_s is '0:07'"),
        (HEADER + "1,nan,person", "end_s is 'nan'"),
        (HEADER + "7,5,9,5,person", "decimals with a point"),
        (HEADER + "9,7,person", "not after"),
        (HEADER + "7000,9000,person", "ends at 60 s"),
        (HEADER + "1,2", "`what` is empty"),
        (HEADER + "1,2,person,left", "WIDTHxHEIGHT"),
        (HEADER + "1,2,person,41x30+600+450", "outside"),
        (HEADER + "".join(f",,,1x1+{n}+0\n" for n in range(65)), "at most 64"),
    ],
)
def test_a_fault_in_the_list_is_named(read, text, cause):
    with pytest.raises(SetupError, match=re.escape(cause)):
        read(text)


@given(st.text('019.,,\n\r"x+-e\0 '))
def test_any_list_is_refused_or_makes_sense(read, text):
    try:
        cameras = read(HEADER + text)
    except SetupError:
        return
    assert all(0 <= p.start_s < p.end_s for camera in cameras for p in camera.presences)


def test_the_list_for_vtest_covers_the_whole_frame():
    crops = [camera.crop for camera in read_cameras(VTEST_EVENTS, 79.4, (768, 576))]
    assert sum((c.right - c.left) * (c.bottom - c.top) for c in crops) == 768 * 576


def test_a_person_is_found_in_any_words_but_not_in_a_denial():
    for text in ("The person stands", "Two WOMEN", "a man's hat", "She sits", "pedestrians"):
        assert names_a_person(text), text
    for text in ("A road with no people", "the manhole here", "a couple of man-made things"):
        assert not names_a_person(text), text


def test_remarks_are_judged_by_their_own_frames():
    camera = Camera(None, [Presence(5, 20, "woman"), Presence(0, 30, "cup"), Presence(40, 99, "x")])
    remarks = [(5, "A woman."), (6, "A wall."), (20, "A man."), (31, "A table."), (50, "A table.")]
    assert score([camera], [[Remark(*remark) for remark in remarks]], 60) == {
        "events": {"listed": 4, "noticed": 3},
        "false_alarms": {"with_nobody_in_view": 1, "with_somebody": 1},
        "frames_with_nobody": {"remarks": 3, "claim_a_person": 1},
        "frames_with_somebody": {"remarks": 2, "name_a_person": 1},
    }


@given(st.sets(st.integers(0, 30)), st.integers(-1, 3), st.integers(0, 3))
def test_a_timely_remark_on_each_event_is_no_false_alarm_but_any_more_is(events, delay_s, extra):
    remarks = [Remark(time_s + delay_s, "") for time_s in events]
    assert len(false_alarms(list(events), remarks + [Remark(9, "")] * extra)) == extra


def test_only_events_that_are_alone_in_their_excerpt_are_timed(read):
    cameras = read(HEADER + "1,10,person\n20,21,person\n30,40,lamp\n50,59,person\n")
    assert [at_s for _, at_s in choose_events(cameras, 60, 100)] == [10, 30, 40, 50]
    assert [at_s for _, at_s in choose_events(cameras, 60, 2)] == [10, 40]
