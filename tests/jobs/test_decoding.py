"""What decoding a job's file may cost, without a fleet."""

import asyncio
import threading
import types

import pytest
from PIL import Image, ImageFile

from duplexfleet.errors import FleetError
from duplexfleet.formats import PCM_16K
from duplexfleet.media import audio_files, clips
from duplexfleet.media.audio_files import decode_file, encode_wav
from duplexfleet.media.pictures import decode_photo
from duplexfleet.plane.jobs.formats import Describe
from duplexfleet.tasks import stop
from duplexfleet_workers.jobs import pictures, speech
from duplexfleet_workers.jobs.threads import open_pools
from duplexfleet_workers.jobs.turn import Turn
from tests.jobs.support import RED
from tests.support.footage import clip, plain, saved
from tests.support.waiting import PATIENCE_S, eventually


@pytest.fixture
def turn_with(monkeypatch):
    async def ask(*_):
        return "seen"

    def turn_with(file):
        async def slices(*_):
            yield file

        job, store = types.SimpleNamespace(id="job", turn=1), types.SimpleNamespace(slices=slices)
        return Turn(job, store, None, pools, 10**6)

    monkeypatch.setattr(pictures, "_ask", ask)
    with open_pools() as pools:
        yield turn_with


def test_a_huge_jpeg_is_never_held_at_its_full_size(monkeypatch):
    file, load, widths = saved(plain("red", (1600, 800)), "JPEG"), ImageFile.ImageFile.load, set()
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda p: widths.add(p.width) or load(p))
    assert decode_photo(file, 100).picture.size == (100, 50)
    assert widths == {200}


def test_another_format_is_limited_by_its_pixels():
    with pytest.raises(FleetError, match="a PNG of 7000x6000 is over the limit of 40 megapixels"):
        decode_photo(saved(Image.new("1", (7000, 6000))), 100)


def test_a_shrunk_picture_is_opaque():
    photo = decode_photo(saved(Image.new("P", (200, 100)), transparency=0), 100)
    assert photo.picture.getcolors() == [(100 * 50, (255, 255, 255))]


def test_a_tiny_file_cannot_stand_for_hours_of_audio():
    with pytest.raises(FleetError, match="3999 Hz is not within 4000 to"):
        decode_file(encode_wav(bytes(200), 3999), 16_000)


async def test_audio_holds_up_no_photo_and_a_cancel_stops_it(turn_with, monkeypatch):
    begun, finished, may_go_on = [], [], threading.Event()

    def converted(frames, _):
        begun.append(True)
        may_go_on.wait(PATIENCE_S)
        finished.append(list(frames))
        return []

    monkeypatch.setattr(audio_files, "_converted", converted)
    turns = [turn_with(encode_wav(bytes(200), 16_000)) for _ in range(3)]
    tasks = [asyncio.create_task(speech._upload_in_pieces(turn, PCM_16K)) for turn in turns]
    await eventually(lambda: len(begun) == 2)
    assert (await pictures.describe(turn_with(RED), Describe())).result.text == "seen"
    stopping = asyncio.create_task(stop(tasks))
    await eventually(lambda: all(turn.decoding._is_cancelled.is_set() for turn in turns))
    may_go_on.set()
    await stopping
    assert (len(begun), finished) == (2, [])


async def test_a_video_is_read_once_however_many_windows_it_has(turn_with, monkeypatch):
    decode_from, starts = clips.Clip._decode_from, []
    monkeypatch.setattr(
        clips.Clip, "_decode_from", lambda clip, at: starts.append(at) or decode_from(clip, at)
    )
    turn = turn_with(clip([plain("red")] * 17))
    product = await pictures.describe(turn, Describe(window_seconds=1))
    assert (len(product.result.segments), starts) == (4, [0])


async def test_an_animation_gets_a_warning_and_a_tiff_the_formats_of_pictures(turn_with):
    gif = saved(plain("red"), "GIF", save_all=True, append_images=[plain("blue")])
    (warning,) = (await pictures.describe(turn_with(gif), Describe())).result.warnings
    assert "first frame" in warning
    with pytest.raises(FleetError, match=r"JPEG, PNG.*MP4"):
        await pictures.describe(turn_with(saved(plain("red"), "TIFF")), Describe())
