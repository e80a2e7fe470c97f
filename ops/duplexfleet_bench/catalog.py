"""The table of benchmarks. It is all that `duplexfleet bench` imports from this package."""

from collections.abc import Callable, Coroutine, Sequence
from typing import NamedTuple

from duplexfleet.process.settings import Settings
from duplexfleet_bench import decoding, engine, gpu, kv_cache, load, lockstep, video
from duplexfleet_bench.chaos import campaign
from duplexfleet_bench.control import measure as control
from duplexfleet_bench.crowd import measure as crowd
from duplexfleet_bench.harness import Report
from duplexfleet_bench.language import command as language
from duplexfleet_bench.long import soak
from duplexfleet_bench.long.calls import CALL_KINDS
from duplexfleet_bench.plane import comparisons, measure
from duplexfleet_bench.vision import command as vision
from duplexfleet_bench.voice import command as voice
from duplexfleet_bench.webrtc import loss
from duplexfleet_ops.cli.flags import Flags


def _describe(report: Report) -> str:
    rows: list[tuple[str, object]] = []
    for name, value in report.items():
        if isinstance(value, dict) and any(isinstance(part, dict) for part in value.values()):
            rows.append((name.replace("_", " "), ""))
            rows += ((f"  {label}", part) for label, part in value.items())
        else:
            rows.append((name.replace("_", " "), value))
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:<{width}}  {_in_words(value)}".rstrip() for label, value in rows)


def _in_words(value: object) -> str:
    if not isinstance(value, dict):
        return str(value)
    return ", ".join(f"{name} {part}" for name, part in value.items())


class Benchmark(NamedTuple):
    """`run` returns a report and whether the run was valid. `describe` words it for people."""

    run: Callable[[Flags], Coroutine[None, None, tuple[Report, bool]]]
    settings_type: type[Settings]
    kinds: Sequence[str] = ()  # The kinds whose workers' flags the benchmark accepts.
    describe: Callable[[Report], str] = _describe


BENCHMARKS = {
    "chaos": Benchmark(campaign.run, campaign.ChaosBenchSettings),
    "control": Benchmark(control.run, control.ControlBenchSettings),
    "crowd": Benchmark(crowd.run, crowd.CrowdBenchSettings),
    "decoding": Benchmark(decoding.run, decoding.DecodingBenchSettings),
    "engine": Benchmark(engine.run, engine.EngineBenchSettings, describe=engine.describe),
    "gpu": Benchmark(gpu.run, gpu.GpuBenchSettings),
    "kv-cache": Benchmark(kv_cache.run, kv_cache.KVCacheBenchSettings),
    "language": Benchmark(language.run, language.LanguageBenchSettings, ["voice"]),
    "load": Benchmark(load.run, load.LoadBenchSettings),
    "lockstep": Benchmark(lockstep.run, lockstep.LockstepBenchSettings, ["lockstep"]),
    "long": Benchmark(soak.run, soak.LongBenchSettings, list(CALL_KINDS)),
    "loss": Benchmark(loss.run, loss.LossBenchSettings, ["voice"]),
    "plane": Benchmark(comparisons.run, measure.PlaneBenchSettings),
    "video": Benchmark(video.run, video.VideoBenchSettings, ["video"]),
    "vision": Benchmark(vision.run, vision.VisionBenchSettings, ["vision"]),
    "voice": Benchmark(voice.run, voice.VoiceBenchSettings, ["voice"]),
}
