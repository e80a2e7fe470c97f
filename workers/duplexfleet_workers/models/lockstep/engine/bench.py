"""Times the engine alone, from the callers' audio on the host to the model's audio on the host.

If Kyutai's `moshi` package can be imported, its ticks alternate with ours, on the same weights,
audio and sampling settings. It reads its whole ring however little is filled, so it is not filled.
"""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from duplexfleet_workers.models.devices import pick_device, pick_dtype
from duplexfleet_workers.models.lockstep.engine.bench_reference import Reference
from duplexfleet_workers.models.lockstep.engine.calls import STREAMS, Past, Priming, Sampling
from duplexfleet_workers.models.lockstep.engine.engine import Engine
from duplexfleet_workers.models.lockstep.engine.loading import (
    build_engine,
    open_checkpoint,
    random_voice,
)
from duplexfleet_workers.models.lockstep.engine.mimi import CODEBOOK_ENTRIES, FRAME_SAMPLES

_DTYPES = "auto", "float32", "bfloat16", "float16"
_UNTIMED_TICKS = 4  # The package captures its graphs in these.
_PERSONA_TOKENS = 100
_PROMPTS = 5


@dataclass(frozen=True)
class Spread:
    median: float
    p10: float
    p90: float
    max: float

    @classmethod
    def of(cls, times_ms: Sequence[float]) -> "Spread":
        return cls(*np.percentile(times_ms, (50, 10, 90, 100)).round(2).tolist())


@dataclass(frozen=True)
class TickTimes:
    rows: int
    context: str
    ms: Spread
    moshi_ms: Spread | None
    speedup: float | None  # The ratio of the medians.


def measure(
    model: str, device: str, dtype: str, rows: Sequence[int], ticks: int
) -> dict[str, object]:
    """Raises `ValueError` or `OSError`. A `device` or `dtype` of "auto" takes the fastest."""
    if min(rows, default=0) < 1 or ticks < 1:
        raise ValueError("rows and ticks must be positive")
    place, precision = _resolve(device, dtype)
    checkpoint = open_checkpoint(model, place)
    engine = build_engine(checkpoint, place, precision, max(rows))
    engine.warm_up()
    reference, notes = None, []
    try:
        reference = Reference(checkpoint, place, precision)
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
    return {
        "model": model,
        "device": torch.cuda.get_device_name(place) if place.type == "cuda" else place.type,
        "dtype": str(precision).removeprefix("torch."),
        "torch": torch.__version__,
        "threads": torch.get_num_threads(),
        "timed_ticks": ticks,
        "ticks": [asdict(result) for result in results],
        "prefill": _time_prefill(engine),
        "notes": notes,
    }


def describe(report: dict[str, Any]) -> str:
    """The result of `measure` as a table."""

    def cell(spread: dict[str, float] | None) -> str:
        return "{median:.1f} ({p10:.1f} to {p90:.1f})".format(**spread) if spread else "-"

    line = "{:>4}  {:<7}  {:<26}  {:<26}  {}".format
    lines = [
        "{model} on {device}, {dtype}, torch {torch}, {threads} CPU threads".format(**report),
        line("rows", "context", "ms per tick (p10 to p90)", "moshi package", "speed-up"),
    ]
    for times in report["ticks"]:
        speedup = f"{times['speedup']:.2f}x" if times["speedup"] else "-"
        cells = cell(times["ms"]), cell(times["moshi_ms"])
        lines.append(line(times["rows"], times["context"], *cells, speedup))
    prefill = report["prefill"]
    lines.append(
        f"A prompt of {prefill['positions']} positions: {prefill['slices']} slices of "
        f"{cell(prefill['slice_ms'])} ms, or one of {cell(prefill['cached_ms'])} ms once cached"
    )
    return "\n".join(lines + report["notes"])


def _resolve(device: str, dtype: str) -> tuple[torch.device, torch.dtype]:
    try:
        place = pick_device(device)
    except RuntimeError as error:
        raise ValueError(f"{device} is not a device") from error
    if dtype not in _DTYPES:
        raise ValueError(f"the dtype must be one of {', '.join(_DTYPES)}")
    return place, pick_dtype(dtype, place)


def _time_ticks(
    engine: Engine, reference: Reference | None, rows: int, context: str, ticks: int
) -> TickTimes:
    random = np.random.default_rng(0)
    frames = engine.history_frames if context == "full" else 0
    known_tokens = min(CODEBOOK_ENTRIES, engine.text_vocabulary)
    for row in range(rows):
        past = Past(random.integers(known_tokens, size=(frames, STREAMS), dtype=np.int16), frames)
        engine.start(row, Priming(None, ()), Sampling(text_seed=row, audio_seed=row), past)
    while engine.has_prefill:
        engine.prefill()
    ours_ms, theirs_ms = [], []
    with ExitStack() as stack:
        their_tick = reference and stack.enter_context(reference.streaming(rows, Sampling()))
        for _ in range(_UNTIMED_TICKS + ticks):
            audio = 0.1 * random.standard_normal((rows, FRAME_SAMPLES), np.float32)
            ours_ms.append(_time_ms(partial(engine.tick, dict(enumerate(audio)))))
            if their_tick:
                theirs_ms.append(_time_ms(partial(their_tick, audio)))
    ours = Spread.of(ours_ms[_UNTIMED_TICKS:])
    theirs = Spread.of(theirs_ms[_UNTIMED_TICKS:]) if theirs_ms else None
    speedup = round(theirs.median / ours.median, 2) if theirs else None
    return TickTimes(rows, context, ours, theirs, speedup)


def _time_prefill(engine: Engine) -> dict[str, object]:
    slices_ms: list[float] = []
    cached_ms: list[float] = []
    for seed in range(_PROMPTS):
        priming = Priming(random_voice(engine.width, seed), tuple(range(_PERSONA_TOKENS)))
        for times_ms in (slices_ms, cached_ms):
            engine.start(0, priming, Sampling())
            while engine.has_prefill:
                times_ms.append(_time_ms(engine.prefill))
    return {
        "positions": engine.prompt_positions(priming),
        "slices": len(slices_ms) // _PROMPTS,
        "slice_ms": asdict(Spread.of(slices_ms)),
        "cached_ms": asdict(Spread.of(cached_ms)),
    }


def _time_ms(work: Callable[[], object]) -> float:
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
