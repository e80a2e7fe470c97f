"""The two ways to fit more calls: an 8-bit cache, and a shorter context."""

import numpy as np
import pytest
import torch

from duplexfleet_workers.models.lockstep.engine.layout import PERSONAPLEX_7B, TINY
from duplexfleet_workers.models.lockstep.engine.loading import CacheOptions, rows_that_fit
from tests.support.moshi_calls import (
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

INT8 = CacheOptions("int8", context=48)
AUDIO = noise(6)


def test_64_calls_fit_an_80_gb_gpu_in_8_bits_and_not_otherwise():
    free_bytes, codec_bytes = 62 * 2**30, 17 * 2**20
    exact, int8 = (
        rows_that_fit(PERSONAPLEX_7B, torch.bfloat16, codec_bytes, free_bytes, kv_format)
        for kv_format in ("exact", "int8")
    )
    assert exact < 64 <= int8


@pytest.mark.parametrize("keep_persona", [False, True])
def test_8_bits_stay_close_to_the_exact_cache_over_a_wrap(keep_persona):
    """Both are fed the same tokens, because one different sample would part them for good."""
    inputs = torch.randint(2048, (70, 1, 17), generator=torch.Generator().manual_seed(0))
    pinned, outputs = torch.tensor([10]) if keep_persona else None, []
    for cache in (CacheOptions(context=48), INT8):
        network = engine_of("random-tiny", 1, cache=cache)._network
        temporal, kv_cache, active = network.temporal, network.kv_cache, torch.tensor([True])
        temporal.prefill(kv_cache, 0, 0, temporal.embed(inputs[:10, 0]))
        steps = ((inputs[n], torch.tensor([n]), pinned, active, 48) for n in range(10, 70))
        outputs.append(torch.cat([temporal.step(kv_cache, *step) for step in steps]))
    assert 0 < (outputs[1] - outputs[0]).norm() / outputs[0].norm() < 0.01


def test_a_cached_prompt_and_a_move_work_in_8_bits():
    engine, prompt = engine_of("random-tiny", cache=INT8), new_prompt()
    expected = call(engine, prompt, AUDIO)
    assert begin(engine, 1, prompt) == 1
    first = tick_each(engine, 1, AUDIO[:3])
    snapshot = snapshot_of(engine, first, codec=engine.codec_state(1))
    moved = call(engine_of("random-tiny", cache=INT8), prompt, AUDIO[3:], snapshot=snapshot)
    assert_same(first + moved, expected)


def test_a_call_moves_to_a_worker_with_less_context():
    engine, prompt = engine_of("random-tiny"), new_prompt()
    snapshot = snapshot_of(engine, call(engine, prompt, noise(60)), codec=engine.codec_state(0))
    moved = call(engine_of("random-tiny", cache=INT8), prompt, AUDIO, snapshot=snapshot)
    np.testing.assert_array_equal(
        tokens_of(moved)[:, 9:], tokens_of(tick_each(engine, 0, AUDIO))[:, 9:]
    )


def test_a_context_longer_than_the_models_is_refused():
    with pytest.raises(ValueError, match=f"--context is over the model's own {TINY.context}"):
        engine_of("random-tiny", cache=CacheOptions(context=TINY.context + 1))
