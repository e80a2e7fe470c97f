"""Times the engine alone, from the callers' audio on the host to the model's audio on the host.

If Kyutai's `moshi` package can be imported, its ticks alternate with ours, on the same weights,
audio and sampling settings. It reads its whole ring however little is filled, so it is not filled.
"""

import argparse
import json  # Not `duplexfleet.json`: this runs with only torch, numpy and safetensors.
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from duplexfleet_workers.models.common.devices import pick_device, pick_dtype
from duplexfleet_workers.models.lockstep.engine.bench_reference import ReferenceMoshi
from duplexfleet_workers.models.lockstep.engine.datatypes import (
    STREAMS,
    CallSnapshot,
    Sampling,
    SystemPrompt,
)
from duplexfleet_workers.models.lockstep.engine.engine import Engine
from duplexfleet_workers.models.lockstep.engine.loading import (
    build_engine,
    open_weights,
    random_voice,
)
from duplexfleet_workers.models.lockstep.engine.mimi.codec import CODEBOOK_ENTRIES, FRAME_SAMPLES

_DTYPES = "auto", "float32", "bfloat16", "float16"
_UNTIMED_TICKS = 4  # The `moshi` package captures its graphs during these.
_PERSONA_TOKENS = 100
_PROMPTS = 5


@dataclass(frozen=True)
class TimePercentiles:
    median: float
    p10: float
    p90: float
    max: float

    @classmethod
    def of(cls, times_ms: Sequence[float]) -> "TimePercentiles":
        return cls(*np.percentile(times_ms, (50, 10, 90, 100)).round(2).tolist())


@dataclass(frozen=True)
class TickTimes:
    rows: int
    context: str
    ms: TimePercentiles
    moshi_ms: TimePercentiles | None
    speedup: float | None  # The ratio of the medians.


def measure(
    model: str, device: str, dtype: str, rows: Sequence[int], ticks: int
) -> dict[str, object]:
    """Raises `ValueError` or `OSError`. A `device` or `dtype` of "auto" takes the fastest."""
    if min(rows, default=0) < 1 or ticks < 1:
        raise ValueError("rows and ticks must be positive")
    torch_device, torch_dtype = _resolve(device, dtype)
    weights = open_weights(model, torch_device)
    engine = build_engine(weights, torch_device, torch_dtype, max(rows))
    engine.warm_up()
    reference, notes = None, []
    try:
        reference = ReferenceMoshi(weights, torch_device, torch_dtype)
    except (ImportError, torch.OutOfMemoryError) as error:
        notes.append(f"moshi was not run: {str(error).splitlines()[0]}")
    results = []
    for count in rows:
        for context in ("empty", "full"):
            times = None
            with suppress(torch.OutOfMemoryError):
                times = _time_ticks(engine, reference, count, context, ticks)
            if times is None:
                notes.append(f"moshi does not fit beside the engine at {count} rows ({context})")
            results.append(times or _time_ticks(engine, None, count, context, ticks))
    on_gpu = torch_device.type == "cuda"
    return {
        "model": model,
        "device": torch.cuda.get_device_name(torch_device) if on_gpu else torch_device.type,
        "dtype": str(torch_dtype).removeprefix("torch."),
        "torch": torch.__version__,
        "threads": torch.get_num_threads(),
        "timed_ticks": ticks,
        "ticks": [asdict(result) for result in results],
        "prefill": _time_prefill(engine),
        "notes": notes,
    }


def describe(report: dict[str, Any]) -> str:
    """The result of `measure` as a table."""

    def cell(percentiles: dict[str, float] | None) -> str:
        return "{median:.1f} ({p10:.1f} to {p90:.1f})".format(**percentiles) if percentiles else "-"

    table_row = "{:>4}  {:<7}  {:<26}  {:<26}  {}".format
    lines = [
        "{model} on {device}, {dtype}, torch {torch}, {threads} CPU threads".format(**report),
        table_row("rows", "context", "ms per tick (p10 to p90)", "moshi package", "speed-up"),
    ]
    for times in report["ticks"]:
        speedup = f"{times['speedup']:.2f}x" if times["speedup"] else "-"
        cells = cell(times["ms"]), cell(times["moshi_ms"])
        lines.append(table_row(times["rows"], times["context"], *cells, speedup))
    prefill = report["prefill"]
    lines.append(
        f"A prompt of {prefill['positions']} positions: {prefill['slices']} slices of "
        f"{cell(prefill['slice_ms'])} ms, or one of {cell(prefill['cached_ms'])} ms once cached"
    )
    return "\n".join(lines + report["notes"])


def _resolve(device: str, dtype: str) -> tuple[torch.device, torch.dtype]:
    try:
        torch_device = pick_device(device)
    except RuntimeError as error:
        raise ValueError(f"{device} is not a device") from error
    if dtype not in _DTYPES:
        raise ValueError(f"the dtype must be one of {', '.join(_DTYPES)}")
    return torch_device, pick_dtype(dtype, torch_device)


def _time_ticks(
    engine: Engine, reference: ReferenceMoshi | None, rows: int, context: str, ticks: int
) -> TickTimes:
    random = np.random.default_rng(0)
    frames = engine.history_frames if context == "full" else 0
    known_tokens = min(CODEBOOK_ENTRIES, engine.text_vocabulary)
    # With a codec's state, a snapshot counts as a drain's, and so fills the whole context.
    engine.start(0, SystemPrompt(None, ()), Sampling())
    engine.prefill()
    codec_state = engine.codec_state(0)
    for row in range(rows):
        tokens = random.integers(known_tokens, size=(frames, STREAMS), dtype=np.int16)
        snapshot = CallSnapshot(tokens, frames, codec_state)
        engine.start(row, SystemPrompt(None, ()), Sampling(text_seed=row, audio_seed=row), snapshot)
    while engine.has_prefill:
        engine.prefill()
    ours_ms, theirs_ms = [], []
    with ExitStack() as stack:
        their_tick = reference and stack.enter_context(reference.streaming(rows, Sampling()))
        for _ in range(_UNTIMED_TICKS + ticks):
            audio = 0.1 * random.standard_normal((rows, FRAME_SAMPLES), np.float32)
            ours_ms.append(time_ms(partial(engine.tick, dict(enumerate(audio)))))
            if their_tick:
                theirs_ms.append(time_ms(partial(their_tick, audio)))
    ours = TimePercentiles.of(ours_ms[_UNTIMED_TICKS:])
    theirs = TimePercentiles.of(theirs_ms[_UNTIMED_TICKS:]) if theirs_ms else None
    speedup = round(theirs.median / ours.median, 2) if theirs else None
    return TickTimes(rows, context, ours, theirs, speedup)


def _time_prefill(engine: Engine) -> dict[str, object]:
    chunks_ms: list[float] = []
    cached_ms: list[float] = []
    for seed in range(_PROMPTS):
        prompt = SystemPrompt(random_voice(engine.width, seed), tuple(range(_PERSONA_TOKENS)))
        for times_ms in (chunks_ms, cached_ms):
            engine.start(0, prompt, Sampling())
            while engine.has_prefill:
                times_ms.append(time_ms(engine.prefill))
    return {
        "positions": engine.prompt_positions(prompt),
        "slices": len(chunks_ms) // _PROMPTS,
        "slice_ms": asdict(TimePercentiles.of(chunks_ms)),
        "cached_ms": asdict(TimePercentiles.of(cached_ms)),
    }


def time_ms(work: Callable[[], object]) -> float:
    started_s = time.perf_counter()
    work()
    return (time.perf_counter() - started_s) * 1000


def main() -> None:
    def counts(text: str) -> list[int]:
        return [int(count) for count in text.split(",")]

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="random-tiny", help="random-tiny, random-7b or a folder")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto", choices=_DTYPES)
    parser.add_argument("--rows", default="1,4,16", type=counts, help="the batch sizes")
    parser.add_argument("--ticks", default=50, type=int, help="timed for each line")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    try:
        report = measure(options.model, options.device, options.dtype, options.rows, options.ticks)
    except (ValueError, OSError) as error:
        parser.exit(1, f"{error}\n")
    print(json.dumps(report, indent=2) if options.json else describe(report))


if __name__ == "__main__":
    main()
