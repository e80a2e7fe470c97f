"""A call depends on its own prompt, seed and audio, whatever else the engine does or did."""

import functools
import gc
from dataclasses import replace

import numpy as np
import pytest
import torch

from duplexfleet_workers.models.lockstep.engine.codec_replay import CODEC_REPLAY_FRAMES
from duplexfleet_workers.models.lockstep.engine.datatypes import (
    CallSnapshot,
    Sampling,
    SystemPrompt,
)
from duplexfleet_workers.models.lockstep.engine.loading import random_voice
from duplexfleet_workers.models.lockstep.engine.temporal import TemporalTransformer
from tests.support.moshi_calls import (
    NO_PROMPT,
    SEEDED,
    assert_same,
    begin,
    call,
    engine_of,
    new_prompt,
    noise,
    snapshot_of,
    tick_each,
    tokens_of,
)
from tests.support.moshi_files import write_checkpoint

SHORT_CONTEXT = 40
AUDIO = noise(8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def short_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), context=SHORT_CONTEXT)


@pytest.fixture
def engine(folder):
    return engine_of(folder)


@functools.cache
def on_a_fresh_engine(folder, has_prompt=True, **options):
    """The frames for `AUDIO` from an engine that has served no other call."""
    return call(engine_of(folder, **options), new_prompt() if has_prompt else NO_PROMPT, AUDIO)


def test_a_call_is_the_same_alone_and_among_others_that_join_and_prefill(folder, engine):
    audio = noise(12)
    alone = call(engine_of(folder), new_prompt(), audio)
    long_alone = call(engine_of(folder), new_prompt(persona_tokens=300), AUDIO)

    begin(engine, 2, new_prompt())
    begin(engine, 3, NO_PROMPT, Sampling(2.0, 0, 0.1, 3))
    engine.start(0, new_prompt(persona_tokens=300), SEEDED)
    together = []
    for frame in audio:
        together.append(engine.tick({2: frame, 3: -frame})[2])
        engine.prefill()
        engine.tick({3: frame})
    assert_same(together, alone)
    assert_same(tick_each(engine, 0, AUDIO), long_alone)


def test_each_seed_moves_its_own_streams(engine):
    def tokens(sampling, **seeds):
        return tokens_of(call(engine, NO_PROMPT, AUDIO[:4], replace(sampling, **seeds))).tolist()

    text, audio = Sampling(audio_temperature=0), Sampling(text_temperature=0)
    assert tokens(text, text_seed=1) != tokens(text) == tokens(text, audio_seed=1)
    assert tokens(audio, audio_seed=2**63 - 1) != tokens(audio) == tokens(audio, text_seed=1)


@pytest.mark.parametrize("keep_persona", [False, True])
@pytest.mark.parametrize("frames_before", [None, 3, SHORT_CONTEXT])
def test_a_row_keeps_nothing_of_its_last_caller(short_folder, keep_persona, frames_before):
    engine = engine_of(short_folder, keep_persona=keep_persona)
    expected = on_a_fresh_engine(short_folder, has_prompt=False, keep_persona=keep_persona)
    poisoned = new_prompt()
    poisoned.voice.embeddings[2] = torch.nan
    engine.start(0, poisoned, SEEDED)
    engine.prefill()
    if frames_before:
        assert len(tick_each(engine, 0, 1e38 * noise(frames_before))) == frames_before

    # A longer call in the batch makes attention read cache entries that this call has not filled.
    call(engine, new_prompt(), noise(15), row=1)
    begin(engine, 0, NO_PROMPT)
    assert_same([engine.tick({0: frame, 1: frame})[0] for frame in AUDIO], expected)


def test_samples_that_are_not_numbers_count_as_silence(engine):
    quiet, broken = AUDIO.copy(), AUDIO.copy()
    quiet[2, :3], broken[2, :3] = 0, (np.nan, np.inf, -np.inf)
    assert_same(call(engine, NO_PROMPT, broken), call(engine, NO_PROMPT, quiet))


def test_a_cached_prompt_takes_one_chunk_and_changes_nothing(folder, engine):
    prompt = new_prompt(persona_tokens=200)
    assert begin(engine, 0, prompt, Sampling()) > 3
    tick_each(engine, 0, AUDIO)
    assert begin(engine, 1, SystemPrompt(prompt.voice, prompt.persona_tokens)) == 1
    assert_same(tick_each(engine, 1, AUDIO), call(engine_of(folder), prompt, AUDIO))


def test_the_cache_forgets_the_least_recently_used_prompt(engine):
    first, second, third, fourth = (new_prompt(persona_tokens=130) for _ in range(4))
    order = first, second, third, first, fourth, first, third, second
    hits = [begin(engine, 0, prompt) == 1 for prompt in order]
    assert hits == [False, False, False, True, False, True, True, False]


def test_short_jobs_go_first_and_a_repeated_prompt_waits_for_the_cache(engine):
    long = new_prompt(persona_tokens=200)
    for row, prompt in enumerate([long, long, new_prompt(), NO_PROMPT]):
        engine.start(row, prompt, SEEDED)
    assert [engine.prefill() for _ in range(7)] == [[3], [2], [], [], [], [0], [1]]
    assert not engine.has_prefill


def test_a_row_can_be_stopped_or_restarted_in_mid_prefill(folder, engine):
    for row in (0, 1):
        engine.start(row, new_prompt(persona_tokens=200), SEEDED)
    engine.prefill()
    engine.stop(1)
    engine.stop(1)
    assert_same(call(engine, new_prompt(), AUDIO), on_a_fresh_engine(folder))
    assert not engine.has_prefill
    with pytest.raises(ValueError, match="row 1 is not ready"):
        engine.tick({0: AUDIO[0], 1: AUDIO[0]})


def test_a_chunk_that_fails_stops_only_its_row(engine, monkeypatch):
    engine.start(0, new_prompt(), SEEDED)
    engine.start(1, new_prompt(persona_tokens=20), SEEDED)
    with monkeypatch.context() as patch:
        patch.setattr(TemporalTransformer, "prefill", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.prefill()
    assert engine.prefill() == [1]
    assert not engine.has_prefill


def test_a_refused_start_leaves_the_call_as_it_was(folder, engine):
    expected = on_a_fresh_engine(folder)
    frames = call(engine, new_prompt(), AUDIO[:4])
    snapshot = snapshot_of(engine, frames)
    good = {"row": 0, "prompt": new_prompt(), "sampling": SEEDED}
    for cause, bad in [
        ("no row 4", {"row": 4}),
        ("no row -1", {"row": -1}),
        ("takes 412 positions, and 384 fit", {"prompt": SystemPrompt(None, (5,) * 400)}),
        ("does not know", {"prompt": SystemPrompt(None, (32000,))}),
        ("does not know", {"prompt": SystemPrompt(None, (-1,))}),
        ("width 64", {"prompt": SystemPrompt(random_voice(32, 0), ())}),
        ("text_temperature", {"sampling": Sampling(text_temperature=float("nan"))}),
        ("audio_top_k", {"sampling": Sampling(audio_top_k=2049)}),
        ("audio_seed", {"sampling": Sampling(audio_seed=-1)}),
        ("do not fit", {"snapshot": replace(snapshot, tokens=snapshot.tokens + 2048)}),
        ("do not fit", {"snapshot": replace(snapshot, tokens=snapshot.tokens[:, :9])}),
        ("3 frames", {"snapshot": replace(snapshot, frames=3)}),
        ("0 steps", {"snapshot": replace(snapshot, tokens=snapshot.tokens[:0])}),
        ("whole frames", {"snapshot": replace(snapshot, recent_audio=AUDIO[0, :5])}),
        ("damaged", {"snapshot": replace(snapshot, codec=engine.codec_state(0)[:-1])}),
    ]:
        with pytest.raises(ValueError, match=cause):
            engine.start(**good | bad)
    with pytest.raises(ValueError, match="1920 samples"):
        engine.tick({0: AUDIO[0, :1]})
    engine.warm_up()
    assert_same(frames + tick_each(engine, 0, AUDIO[4:]), expected)


@pytest.mark.parametrize("prompt", [NO_PROMPT, new_prompt()], ids=["moshi", "personaplex"])
@pytest.mark.parametrize("frames_before", [0, 1, 70])
def test_a_moved_call_goes_on_token_for_token(folder, engine, prompt, frames_before):
    frames = call(engine, prompt, noise(frames_before, seed=1))
    tokens = np.array([frame.tokens for frame in frames], np.int16).reshape(-1, 17)
    snapshot = CallSnapshot(tokens, frames_before, engine.codec_state(0))
    moved = call(engine_of(folder), prompt, AUDIO, row=2, snapshot=snapshot)
    assert_same(moved, tick_each(engine, 0, AUDIO))


@pytest.mark.parametrize("prompt", [NO_PROMPT, new_prompt()], ids=["moshi", "personaplex"])
def test_after_a_crash_a_short_call_is_rebuilt_exactly(folder, engine, prompt):
    before = noise(CODEC_REPLAY_FRAMES, seed=1)
    snapshot = snapshot_of(engine, call(engine, prompt, before), recent_audio=before.ravel())
    rebuilt = call(engine_of(folder), prompt, AUDIO, row=2, snapshot=snapshot)
    assert_same(rebuilt, tick_each(engine, 0, AUDIO))


def test_after_a_crash_the_voice_goes_on_without_a_click(folder, engine):
    before = noise(2 * CODEC_REPLAY_FRAMES, seed=1)
    snapshot = snapshot_of(engine, call(engine, new_prompt(), before), recent_audio=before[-22:])
    rebuilt = call(engine_of(folder), new_prompt(), AUDIO, snapshot=snapshot)
    # The tiny codec remembers less than what is replayed, so nothing at all is lost.
    assert_same(rebuilt, tick_each(engine, 0, AUDIO))


@pytest.mark.parametrize("prompt", [NO_PROMPT, new_prompt()], ids=["moshi", "personaplex"])
def test_a_call_moved_after_the_wrap_keeps_its_prompt_and_latest_frames(short_folder, prompt):
    engine = engine_of(short_folder)
    frames = call(engine, prompt, noise(SHORT_CONTEXT + 10, seed=1))
    snapshot = snapshot_of(engine, frames, codec=engine.codec_state(0))
    room = SHORT_CONTEXT - engine.prompt_positions(prompt)

    def moved(prompt, tokens):
        return call(engine, prompt, AUDIO, row=1, snapshot=replace(snapshot, tokens=tokens))

    whole = moved(prompt, snapshot.tokens)
    assert_same(whole, moved(prompt, snapshot.tokens[-room - 1 :]))
    assert not np.array_equal(tokens_of(whole), tokens_of(moved(prompt, snapshot.tokens[-5:])))
    # The frame that was under way is finished, and the caller is heard as before.
    stayed = tick_each(engine, 0, AUDIO)
    assert whole[0].text_token == stayed[0].text_token
    np.testing.assert_array_equal(tokens_of(whole)[:, 9:], tokens_of(stayed)[:, 9:])


def test_memory_is_flat_over_wraps_and_callers(short_folder):
    def tensor_bytes():
        gc.collect()
        tensors = (found for found in gc.get_objects() if type(found) is torch.Tensor)
        storages = (
            tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided
        )
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def run():
        for _ in range(5):
            begin(engine, 1, new_prompt())
        assert np.isfinite(tick_each(engine, 0, noise(SHORT_CONTEXT))[-1].audio).all()
        return tensor_bytes()

    engine = engine_of(short_folder)
    begin(engine, 0, new_prompt())
    assert run() == run() == run()
