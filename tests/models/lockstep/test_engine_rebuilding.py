"""After a crash, calls go on from their recent context, and get the rest back while they run."""

import numpy as np
import pytest
import torch

from duplexfleet_workers.models.lockstep.engine import engine as engine_module
from duplexfleet_workers.models.lockstep.engine.datatypes import CallSnapshot
from duplexfleet_workers.models.lockstep.engine.loading import CacheOptions
from tests.support.moshi_calls import (
    SEEDED,
    assert_same,
    begin,
    engine_of,
    new_prompt,
    noise,
    tick_each,
    tokens_of,
)

PROMPT = new_prompt()
PROMPT_POSITIONS = 27


@pytest.fixture(autouse=True)
def short_recent_context(monkeypatch):
    monkeypatch.setattr(engine_module, "RECENT_FRAMES", 20)


def crashed(frames, seed=0):
    tokens = np.random.default_rng(seed).integers(2048, size=(frames, 17), dtype=np.int16)
    return CallSnapshot(tokens, frames, recent_audio=noise(4 + seed, seed))


def cached(engine, row):
    position = engine._ready[row].position
    return position, engine._network.kv_cache.prefix_views(row, position)[0]


@pytest.mark.parametrize(("frames", "ticks_per_chunk"), [(200, 0), (200, 2), (600, 2), (600, 6)])
def test_the_older_context_comes_back_as_a_drain_would_bring_it(frames, ticks_per_chunk):
    """With six ticks for each chunk, the first try of a full context runs out of room."""
    engine, snapshot, outputs = engine_of("random-tiny"), crashed(frames), []
    begin(engine, 1, PROMPT, snapshot=snapshot)
    assert engine._ready[1].position == PROMPT_POSITIONS + 20
    outputs += tick_each(engine, 1, noise(1))
    while engine.has_prefill:
        outputs += tick_each(engine, 1, noise(ticks_per_chunk))
        assert engine.prefill() == []

    position, keys_and_values = cached(engine, 1)
    assert min(PROMPT_POSITIONS + frames, 440) < position <= 512
    tokens = np.vstack([snapshot.tokens, tokens_of(outputs)])
    kept = tokens[-(position - PROMPT_POSITIONS + 1) :]
    drained = CallSnapshot(kept, len(tokens), engine.codec_state(1))
    begin(engine, 0, PROMPT, snapshot=drained)
    assert cached(engine, 0)[0] == position
    torch.testing.assert_close(keys_and_values, cached(engine, 0)[1], atol=1e-4, rtol=0)
    assert_same(tick_each(engine, 1, noise(3)), tick_each(engine, 0, noise(3)))


def test_every_call_is_ready_before_any_gets_its_older_context():
    engine, ready = engine_of("random-tiny", cache=CacheOptions("int8")), []
    for row in range(4):
        engine.start(row, PROMPT, SEEDED, crashed(300, row))
    while len(ready) < 4:
        ready += engine.prefill()
    assert {cached(engine, row)[0] for row in ready} == {PROMPT_POSITIONS + 20}
    engine.prefill()
    engine.stop(0)  # Its backfill has begun in the spare row.
    while engine.has_prefill:
        engine.prefill()
    assert {cached(engine, row)[0] for row in (1, 2, 3)} == {PROMPT_POSITIONS + 300}


def test_calls_share_the_replay_of_their_codecs_and_keep_their_own_state():
    together, alone = engine_of("random-tiny"), engine_of("random-tiny")
    for row in range(4):
        together.start(row, PROMPT, SEEDED, crashed(20, row))
    shared_chunks = 0
    while together.has_prefill:
        together.prefill()
        shared_chunks += 1
    own_chunks = sum(begin(alone, row, PROMPT, snapshot=crashed(20, row)) for row in range(4))
    assert shared_chunks < own_chunks / 2
    for row in range(4):
        assert_same(tick_each(together, row, noise(2)), tick_each(alone, row, noise(2)))
