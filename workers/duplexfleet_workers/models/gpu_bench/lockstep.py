"""A full lockstep worker: taking over calls with full contexts after a crash, and then ticking."""

import time
from dataclasses import asdict
from functools import partial

import numpy as np
import torch

from duplexfleet_workers.models.common.devices import pick_dtype
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.lockstep.engine.bench import TimePercentiles, time_ms
from duplexfleet_workers.models.lockstep.engine.codec_replay import CODEC_REPLAY_FRAMES
from duplexfleet_workers.models.lockstep.engine.datatypes import (
    STREAMS,
    CallSnapshot,
    Sampling,
    SystemPrompt,
)
from duplexfleet_workers.models.lockstep.engine.kv_cache import KVFormat
from duplexfleet_workers.models.lockstep.engine.loading import CacheOptions, load_engine
from duplexfleet_workers.models.lockstep.engine.mimi.codec import CODEBOOK_ENTRIES, FRAME_SAMPLES

_UNTIMED_TICKS = 40  # These fill what a rebuild leaves free of the context.
_TIMED_TICKS = 40


def measure(
    device: torch.device, checks: SelfChecks, kv_format: KVFormat, calls: int, target_ms: int
) -> dict[str, object]:
    model, calls = ("random-7b", calls) if device.type == "cuda" else ("random-tiny", 2)
    dtype, cache = pick_dtype("auto", device), CacheOptions(kv_format)
    engine = load_engine(model, device, dtype, calls, cache=cache, checks=checks)
    warm_up_ms = time_ms(engine.warm_up)
    random, frames = np.random.default_rng(0), engine.history_frames
    audio = 0.1 * random.standard_normal(
        (max(calls, CODEC_REPLAY_FRAMES), FRAME_SAMPLES), np.float32
    )

    crashed_at, ready_calls = time.perf_counter(), 0
    for row in range(calls):
        tokens = random.integers(CODEBOOK_ENTRIES, size=(frames, STREAMS), dtype=np.int16)
        snapshot = CallSnapshot(tokens, frames, recent_audio=audio)
        engine.start(row, SystemPrompt(None, ()), Sampling(text_seed=row, audio_seed=row), snapshot)
    while ready_calls < calls:
        ready_calls += len(engine.prefill())
    ready_s = time.perf_counter() - crashed_at
    while engine.has_prefill:
        engine.prefill()
    rebuilt_s = time.perf_counter() - crashed_at

    tick = partial(engine.tick, dict(enumerate(audio[:calls])))
    ticks_ms = [time_ms(tick) for _ in range(_UNTIMED_TICKS + _TIMED_TICKS)][_UNTIMED_TICKS:]
    return {
        "model": model,
        "calls": calls,
        "tick_ms": asdict(TimePercentiles.of(ticks_ms)),
        "h100_target_ms": target_ms,
        "warm_up_s": round(warm_up_ms / 1000, 2),
        "all_ready_after_crash_s": round(ready_s, 2),
        "all_context_rebuilt_s": round(rebuilt_s, 2),
    }
