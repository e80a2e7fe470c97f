"""`bench voice --quality`: its flags, and the fleets that it starts."""

import contextlib
from collections.abc import Mapping

from pydantic import Field

from duplexfleet.errors import SetupError
from duplexfleet_bench.harness import Report, fleet_of, machine
from duplexfleet_bench.quality import corpus
from duplexfleet_bench.quality.corpus import Part
from duplexfleet_bench.release import ReleaseSettings, release_gateway
from duplexfleet_ops.launch import kinds
from duplexfleet_ops.launch.kinds import Kind
from duplexfleet_workers.models.voice.settings import VoiceSettings

_INSTANT_REPLY = "duplexfleet_bench.quality.instant_reply:InstantReply"
_SLOTS = 4  # A call that has hung up may hold its slot for a moment longer.


class QualityBenchSettings(ReleaseSettings):
    quality: bool = Field(default=False, description="measure hearing and turn-taking instead")
    sentences: int = Field(default=12, ge=1, le=12, description="for --quality, in each language")
    part: Part = Field(default="reporting", description="of the corpus of human speech")


def voice_with_instant_reply(flags: Mapping[str, object], benchmark: str) -> Kind:
    given = VoiceSettings.load(flags)
    if given.adapter or given.model or given.llm_url:
        raise SetupError(f"{benchmark} needs no language model: leave out the flag that names one")
    return kinds.resolve("voice", {**flags, "adapter": _INSTANT_REPLY})


async def run(flags: Mapping[str, object]) -> tuple[Report, bool]:
    settings = QualityBenchSettings.load(flags)
    kind = voice_with_instant_reply(flags, "--quality")
    assert isinstance(kind.settings, VoiceSettings)
    next(corpus.sentences("en", settings.part))  # A missing corpus is told before anything loads.
    try:
        # Late, since these import torch.
        from duplexfleet_bench.quality.measure import Comparison
        from duplexfleet_bench.quality.plain_whisper import PlainWhisper
    except ModuleNotFoundError as error:
        raise SetupError(f"--quality needs {error.name}: install the extra dev") from None

    async with contextlib.AsyncExitStack() as stack:
        others = {}
        if settings.release != "none":
            started = release_gateway(settings.release, kind, _SLOTS)
            others["release"] = await stack.enter_async_context(started)
        whisper = PlainWhisper(kind.settings)
        fleet = await stack.enter_async_context(fleet_of(kind, _SLOTS))
        urls = {"fleet": fleet.url} | others
        figures, is_valid = await Comparison(
            urls, whisper, settings.part, settings.sentences
        ).report()
    about: Report = {
        "machine": machine(),
        "whisper": whisper.name,
        "release": settings.release,
        "part": settings.part,
    }
    return about | figures, is_valid
