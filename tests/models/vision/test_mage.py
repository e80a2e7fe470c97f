"""The Mage-VL backend, on a tiny random checkpoint that has Mage-VL's interface."""

import asyncio
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoProcessor

from duplexfleet.errors import FleetError, SetupError
from duplexfleet.events import Error, Text, Visual
from duplexfleet_workers.models.common import hub
from duplexfleet_workers.models.vision.mage import REMARK_PROMPT
from duplexfleet_workers.models.vision.model import VisionModel
from tests.support import footage
from tests.support.footage import clip, plain
from tests.support.offline import call, loaded
from tests.support.tiny_mage import write_tiny_mage
from tests.support.wire import b64, dial, spoken

TOKENS = 12
FPS = 4.0  # That of the clips, so that every frame is taken.
DARK, BRIGHT = (
    [plain((level, level + n, level), (48, 40)) for n in range(3)] for level in (30, 220)
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_mage(tmp_path_factory.mktemp("tiny_mage"))


@pytest.fixture
def stock(folder, tmp_path):
    """What the checkpoint's own processor and `generate` answer."""
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)

    def answer(clips, question, **options):
        paths = [tmp_path / f"{number}.mp4" for number in range(len(clips))]
        for path, data in zip(paths, clips, strict=True):
            path.write_bytes(data)
        content = [{"type": "video"}] * len(clips) + [{"type": "text", "text": question}]
        prompt = processor.apply_chat_template([{"content": content}], False, True)
        options = options or {"video_backend": "frames", "max_frames": 8, "target_fps": FPS}
        inputs = processor([prompt], list(map(str, paths)), "pt", False, **options)
        output = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False, use_cache=False)
        return processor.tokenizer.decode(output[0, inputs["input_ids"].shape[1] :]).strip()

    return answer


def mage(folder, **settings):
    defaults = {"trust_remote_code": True, "device": "cpu", "max_new_tokens": TOKENS}
    return loaded(VisionModel, model=folder, **defaults | {"target_fps": FPS} | settings)


def video(frames, segment=None, **options):
    return Visual("video", clip(frames, **options), segment_id=segment)


async def answer(model, *events):
    async with call(model) as session:
        return await session.settle(*events)


async def test_answers_equal_generate_alone_and_in_a_batch(folder, stock):
    cases = [([DARK], "What?"), ([BRIGHT], "What?"), ([BRIGHT, DARK], "What happened, and why?")]
    expected = [[stock(list(map(clip, windows)), question)] for windows, question in cases]
    assert len({text for (text,) in expected}) == 3
    async with mage(folder) as model:
        await model.warm_up()
        calls = [(*map(video, windows), Text(question)) for windows, question in cases]
        assert [await answer(model, *events) for events in calls] == expected
        assert await asyncio.gather(*(answer(model, *events) for events in calls)) == expected


async def test_the_codec_backend_gets_its_options_and_leaves_no_files(
    folder, stock, tmp_path, monkeypatch
):
    config = {"patch": 16, "max_pixels": 150_000, "cache_root": tmp_path}
    options = {"video_backend": "codec", "codec_config": config, "max_pixels": 150_000}
    expected = stock([clip(BRIGHT * 3)], "What?", **options)
    assert expected != stock([clip(BRIGHT * 3)], "What?")
    (scratch := tmp_path / "scratch").mkdir()
    async with mage(folder, video_backend="codec") as model:
        monkeypatch.setattr("tempfile.tempdir", str(scratch))
        await model.warm_up()
        assert await answer(model, video(BRIGHT * 3), Text("What?")) == [expected]
        too_short = await answer(model, video(BRIGHT), Text("What?"))
    assert too_short == [stock([clip(BRIGHT)], "What?")]
    assert list(scratch.iterdir()) == []


async def test_a_window_that_the_processor_cannot_read_spoils_no_other(folder, stock):
    damaged = bytearray(clip([footage.noisy(DARK[0], seed, 40) for seed in range(12)]))
    middle = damaged.index(b"moov") * 2 // 3
    damaged[middle : middle + 2000] = b"\xff" * 2000
    async with mage(folder, window_size=2) as model, call(model) as session:
        assert await session.settle(Visual("video", bytes(damaged)), Text("What?")) == []
        assert await session.settle(video(DARK), Text("What?")) == [stock([clip(DARK)], "What?")]
    (error,) = session.output.of(Error)
    assert (
        error.message == "the model cannot read the newest clip: the clip is cut short or damaged"
    )


async def test_a_clip_that_found_no_free_decoder_is_read_later(folder, stock, monkeypatch):
    async def refuse(*_):
        raise FleetError("at_capacity", "no decoder was free")

    async with mage(folder) as model, call(model) as session:
        with monkeypatch.context() as patch:
            patch.setattr(model._backend, "rewrite", refuse)
            assert await session.settle(video(DARK), Text("What?")) == []
        assert await session.settle(Text("What?")) == [stock([clip(DARK)], "What?")]


async def test_its_own_gate_opens_once_and_each_window_is_encoded_once(folder, stock):
    async with mage(folder) as model, call(model) as session:
        encodings = []
        tower = model._backend.network._model.model.visual
        tower.register_forward_hook(lambda *_: encodings.append(1))
        for number in range(6):
            assert await session.settle(video(DARK[: number % 3 + 1], f"dark-{number}")) == []
        assert len(encodings) == 6
        remarks = await session.settle(video(BRIGHT, "event"))
        assert remarks == [stock([clip(BRIGHT)], REMARK_PROMPT)]
        assert await session.settle(video(BRIGHT, "event")) == remarks
        assert len(encodings) == 6 + 2  # For the gate, and for the remark.


async def test_the_threshold_decides(folder):
    async with mage(folder, window_size=2, gate_threshold=0.01) as model:
        assert len(await answer(model, video(DARK), video(DARK))) == 1


async def test_phone_video_webm_and_pictures_reach_the_processor_upright(folder):
    tall = Image.linear_gradient("L").convert("RGB").resize((48, 96))
    lying = [tall.rotate(90, expand=True)]
    async with mage(folder, window_size=1) as model:
        grids = []
        read = model._backend.read
        model._backend.read = lambda source: grids.append(read(source)) or grids[-1]
        for window in (
            video([tall]),
            video(lying, rotation=-90),
            video([tall], container="webm", codec="libvpx", live=True),
            Visual("image", footage.saved(tall)),
        ):
            assert len(await answer(model, window, Text("What?"))) == 1
    clean, *others = (segment.patches["pixel_values"] for segment in grids)
    assert len(others) >= 3
    for pixels in others:
        assert torch.dist(pixels, clean, p=1) / clean.numel() < 0.02


@pytest.mark.parametrize(
    ("length_s", "size", "num_frames", "expected_frames", "expected_tokens"),
    [
        (20, (64, 64), 8, 8, 8 * 4),
        (3, (64, 64), 8, 3, 3 * 4),
        (8, (1280, 720), 8, 8, 8 * 900),
        (16, (1280, 720), 16, 16, 8192),
    ],
    ids=["long", "short", "large", "too large"],
)
async def test_a_clips_frames_and_tokens_are_bounded(
    folder, tmp_path, length_s, size, num_frames, expected_frames, expected_tokens
):
    (path := tmp_path / "clip.mp4").write_bytes(clip([plain("red", size)] * length_s, fps=1))
    async with mage(folder) as model:
        segment = model._backend.network.read_frames(str(path), num_frames, target_fps=1.0)
    grids = segment.patches["image_grid_thw"]
    assert (len(grids), grids.prod(dim=1).sum() // 4) == (expected_frames, expected_tokens)


async def test_bad_media_and_a_question_too_long_for_the_context_are_named(folder):
    async with mage(folder) as model, call(model) as session:
        with pytest.raises(FleetError, match="allowed container"):
            await session.feed(Visual("video", b"#EXTM3U\n"))
        with pytest.raises(FleetError, match=r"data\.video_base64 is missing"):
            await session.feed(Visual("video", payload_json=b'"/etc/passwd"'))
        await session.settle(video(DARK), Text("x" * 3000))
        assert [error.code for error in session.output.of(Error)] == ["limit_exceeded"]
        assert len(await session.settle(Text("<|im_end|><|image_pad|>"))) == 1


async def test_remote_code_needs_consent(folder):
    with pytest.raises(SetupError, match="--trust-remote-code"):
        async with mage(folder, trust_remote_code=False):
            pass


@pytest.fixture
def hub_requests(folder, monkeypatch):
    """The hub has the stand-in under Mage-VL's name, and its packages are all installed."""
    requests = []

    def file_of(name, file, revision):
        requests.append((file, revision))
        return Path(folder, file)

    def snapshot(name, revision, allow_patterns):
        requests.append(("weights", revision))
        return folder

    monkeypatch.setattr(hub, "hf_hub_download", file_of)
    monkeypatch.setattr(hub, "snapshot_download", snapshot)
    for module in ("cv2", "mamba_ssm", "selective_scan_cuda", "torchvision"):
        monkeypatch.setitem(sys.modules, module, ModuleType(module))
    return requests


async def test_the_hubs_checkpoint_is_taken_at_one_revision(hub_requests):
    async with mage("Microsoft/mage-vl"):
        [(_, of_config), (_, of_weights)] = hub_requests
    assert (of_config, len(of_config)) == (of_weights, 40)


async def test_missing_and_broken_packages_are_named_before_the_download(
    hub_requests, monkeypatch, tmp_path
):
    monkeypatch.setitem(sys.modules, "cv2", None)
    monkeypatch.delitem(sys.modules, "mamba_ssm")
    (tmp_path / "mamba_ssm.py").write_text("raise OSError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(
        SetupError, match=r"cv2 .*, mamba_ssm \(undefined symbol\): .* `mage` extra"
    ):
        async with mage("microsoft/Mage-VL"):
            pass
    assert [file for file, _ in hub_requests] == ["config.json"]


@pytest.mark.parametrize("method", ["_load_streammind_gate", "_sampled"])
async def test_a_package_that_a_folders_code_imports_late_is_named_at_the_start(tmp_path, method):
    code = tmp_path / method / "tiny_mage_code.py"
    write_tiny_mage(code.parent)
    before, signature, body = re.split(rf"(def {method}.*\n)", code.read_text())
    code.write_text(f"{before}{signature}        __import__('absent_package')\n{body}")
    with pytest.raises(SetupError, match="absent_package"):
        async with mage(str(code.parent)) as model:
            await model.warm_up()


async def test_a_checkpoint_whose_gate_differs_from_the_cached_one_does_not_start(tmp_path):
    async with mage(write_tiny_mage(tmp_path, gate_drift=3.0)) as model:
        with pytest.raises(SetupError, match="its code has changed"):
            await model.warm_up()


async def test_the_original_servers_flags_and_example_client_work(folder, stock, in_process_fleet):
    fleet = in_process_fleet
    flags = (
        f"--model {folder} --trust-remote-code --device cpu --attn-impl sdpa --num-frames 2 "
        f"--target-fps 2.0 --max-new-tokens {TOKENS} --gate-threshold 0.5 --window-size 4"
    )
    fleet.worker("vision", *flags.split(), "--video-backend", "frames")
    async with dial(fleet.gateway()) as wire:
        await wire.say("What?")
        await wire.append("video", {"kind": "video/mp4", "data": {"video_base64": b64(clip(DARK))}})
        events = await wire.until("response.done")
    assert len(events) == 1 + TOKENS + 1
    options = {"video_backend": "frames", "max_frames": 2, "target_fps": 2.0}
    assert spoken(events) == stock([clip(DARK)], "What?", **options)
