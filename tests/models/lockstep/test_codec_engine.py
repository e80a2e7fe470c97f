"""Mimi alone as a lockstep model, on tiny random weights that transformers has saved."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from duplexfleet import events as e
from duplexfleet.errors import FleetError, SetupError
from duplexfleet_workers.lockstep import LockstepDriver
from duplexfleet_workers.models.lockstep.engine.codec_engine import load_codec_engine
from duplexfleet_workers.models.lockstep.engine.datatypes import CallSnapshot
from duplexfleet_workers.models.lockstep.engine.mimi.codec import CODEBOOKS, TINY_MIMI
from duplexfleet_workers.models.lockstep.model import LockstepModel
from tests.models.lockstep.test_calls import audio_event, sound_of
from tests.support import offline
from tests.support.mimi_files import transformers_mimi, write_tiny_mimi
from tests.support.moshi_calls import (
    CPU,
    NO_PROMPT,
    SEEDED,
    assert_same,
    begin,
    call,
    noise,
    snapshot_of,
    tick_each,
    tokens_of,
)
from tests.support.moves import moved

WINDOW_FRAMES = TINY_MIMI.context_steps // 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_mimi(tmp_path_factory.mktemp("mimi"))


@pytest.fixture
def engine(folder):
    return load_codec_engine(folder, CPU, rows=3)


def test_rows_that_join_pause_and_wrap_equal_transformers_on_whole_clips(folder, engine):
    clips = {row: noise(4 * WINDOW_FRAMES, seed=row) for row in range(3)}
    outputs, chance = {row: [] for row in clips}, np.random.default_rng(0)
    for row in clips:
        call(engine, NO_PROMPT, noise(2), row=row)  # An earlier call, which must leave no trace.
        begin(engine, row, NO_PROMPT)
    while left := [row for row in clips if len(outputs[row]) < len(clips[row])]:
        frames = {row: clips[row][len(outputs[row])] for row in left if chance.random() < 0.7}
        for row, output in engine.tick(frames).items():
            outputs[row].append(output)

    reference = transformers_mimi(folder)
    for row, clip in clips.items():
        codes = reference.encode(torch.from_numpy(clip).view(1, 1, -1)).audio_codes
        audio = reference.decode(codes).audio_values.flatten().numpy()
        np.testing.assert_array_equal(tokens_of(outputs[row]), codes[0].T)
        ours = np.concatenate([output.audio for output in outputs[row]])
        np.testing.assert_allclose(ours, audio, atol=1e-4, rtol=0)
        assert len(codes.unique()) > 50  # Or equality would mean little.
        assert audio.std() > 0.01


@pytest.mark.parametrize("frames", [3, 2 * WINDOW_FRAMES + 3])
def test_a_call_goes_on_in_another_row_from_the_codecs_state(engine, frames):
    before = call(engine, NO_PROMPT, noise(frames))
    snapshot = snapshot_of(engine, before, codec=engine.codec_state(0))
    rest = noise(WINDOW_FRAMES + 2, seed=1)
    assert_same(call(engine, NO_PROMPT, rest, row=2, snapshot=snapshot), tick_each(engine, 0, rest))


def test_after_a_crash_the_last_frames_rebuild_the_state_and_disturb_no_other_row(engine):
    clip, rest = noise(engine.history_frames), noise(3, seed=1)
    snapshot = snapshot_of(engine, call(engine, NO_PROMPT, clip), recent_audio=clip.ravel())
    assert_same(call(engine, NO_PROMPT, rest, row=1, snapshot=snapshot), tick_each(engine, 0, rest))


def test_samples_that_are_no_numbers_count_as_silence(engine):
    clip, spoilt = noise(3), noise(3)
    clip[0, :2], spoilt[0, :2] = 0, (np.nan, np.inf)
    assert_same(call(engine, NO_PROMPT, spoilt), call(engine, NO_PROMPT, clip))


def test_bad_arguments_change_nothing(engine):
    clip = noise(4)
    expected, first = call(engine, NO_PROMPT, clip), call(engine, NO_PROMPT, clip[:2])
    codes = np.zeros((1, CODEBOOKS), np.int16)
    for row, snapshot, cause in (
        (3, None, "no row 3"),
        (0, CallSnapshot(codes, 1, codec=b"damaged"), "damaged"),
        (0, CallSnapshot(codes[:, 1:], 1), "do not fit"),
    ):
        with pytest.raises(ValueError, match=cause):
            engine.start(row, NO_PROMPT, SEEDED, snapshot)
    for frames, cause in (({0: clip[0], 1: clip[0]}, "not ready"), ({0: clip[0, 1:]}, "1920")):
        with pytest.raises(ValueError, match=cause):
            engine.tick(frames)
    engine.warm_up()
    assert_same(first + tick_each(engine, 0, clip[2:]), expected)


async def test_it_says_what_it_is_and_takes_no_voice_or_persona(folder):
    async with offline.loaded(LockstepModel, model=str(folder), device="cpu") as model:
        spec = model.spec
        assert "returns the caller's own audio" in spec.description
        assert (spec.output_modalities, spec.voices, spec.default_slots) == (("audio",), (), 1)
        for setup, cause in (({"voice": "NATF2.pt"}, "no voice"), ({"persona": "A"}, "no persona")):
            with pytest.raises(FleetError, match=cause):
                async with offline.call(model, **setup):
                    pass


@pytest.mark.parametrize("is_drain", [True, False])
async def test_a_call_that_moves_has_each_frame_answered_once(folder, is_drain):
    clip = noise(4 * WINDOW_FRAMES)
    expected, text = driven(folder, clip.ravel())
    script = [*(audio_event(part.ravel()) for part in np.split(clip, 5)), e.Finish()]
    async with offline.loaded(LockstepModel, model=str(folder), device="cpu") as model:
        output = await moved(model, script, moves=12, waits=80, is_drain=is_drain, is_live=False)
    assert (len(sound_of(output)), text) == (clip.size, "")
    if is_drain:
        np.testing.assert_array_equal(sound_of(output), expected.clip(-1, 1))


def driven(folder, samples):
    driver = LockstepDriver(str(folder), device="cpu")
    driver.open()
    return driver.run(samples)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_causal_conv": False}, "use_causal_conv as False; only True works"),
        ({"rope_parameters": {"rope_theta": 500}}, "rope_theta as 500"),
        ({"num_attention_heads": 0}, "num_attention_heads as 0, not a positive integer"),
        ({"sliding_window": None}, "sliding_window as None"),
        ({"num_hidden_layers": 3}, "lacks decoder_transformer.layers.2.input_layernorm.bias"),
        ({"intermediate_size": 8}, "layers.0.mlp.fc1.weight as (64, 32), not (8, 32)"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, tmp_path, settings, cause):
    config = shutil.copytree(folder, tmp_path / "mimi") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(SetupError, match=re.escape(cause)):
        LockstepDriver(str(config.parent), device="cpu")


def test_weights_that_are_strange_cut_short_or_missing_are_refused(folder, tmp_path):
    file = shutil.copytree(folder, tmp_path / "mimi") / "model.safetensors"
    stray = load_file(folder / file.name) | {"stray": torch.zeros(1)}
    for spoil, cause in (
        (lambda: save_file(stray, file), "unknown tensor, stray"),
        (lambda: file.write_bytes(file.read_bytes()[:-1]), "not a whole safetensors file"),
        (file.unlink, "lacks model.safetensors"),
    ):
        spoil()
        with pytest.raises(SetupError, match=cause):
            LockstepDriver(str(file.parent), device="cpu")


@pytest.mark.gpu
def test_a_gpu_follows_the_cpu(folder, engine):
    gpu, clip = load_codec_engine(folder, torch.device("cuda")), noise(3 * WINDOW_FRAMES)
    gpu.warm_up()
    ours, expected = (tokens_of(call(each, NO_PROMPT, clip, row=1)) for each in (gpu, engine))
    assert (ours == expected).mean() > 0.95  # Rounding may settle a near tie otherwise.
