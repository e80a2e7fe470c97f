"""`bench voice`: its flags, and the sides that it starts.

In the report, "fleet" is this tree, "baseline" is the release, and "peer" is `peer.py`. With
`--quality`, the `quality` package measures instead.
"""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

import httpx
from pydantic import Field

from duplexfleet.errors import SetupError
from duplexfleet.media.audio import Samples
from duplexfleet_bench import llama_server
from duplexfleet_bench.harness import Report, fleet_of, machine
from duplexfleet_bench.quality import command as quality
from duplexfleet_bench.release import release_gateway
from duplexfleet_bench.voice import beside_jobs, first_audio
from duplexfleet_bench.voice.conversations import Search
from duplexfleet_bench.voice.questions import (
    EVERYDAY,
    LONG_ANSWERS,
    Speaker,
    has_corpus,
    human_sentences,
    speaker_of,
)
from duplexfleet_bench.voice.turns import live_turn, uploaded_turn
from duplexfleet_ops.launch import kinds
from duplexfleet_workers.models.voice.settings import VoiceSettings

log = logging.getLogger(__name__)

_SPARE_SLOTS = beside_jobs.JOBS + 1  # A call that has hung up may hold its slot a moment longer.
_PEER_TIMEOUT_S = 120
_GREETING = "Hello, how are you today?"


class VoiceBenchSettings(quality.QualityBenchSettings):
    measure: Literal["wait", "conversations", "jobs"] = Field(
        default="wait",
        description="the wait for the first audio; the most callers held; or the wait beside jobs",
    )
    speech: Literal["human", "piper"] = Field(
        default="human", description="the corpus's sentences, or questions that Piper speaks"
    )
    turns: int = Field(default=8, ge=1, le=100, description="turns for which the wait is timed")
    callers: int = Field(default=8, ge=1, le=64, description="callers who ask at once")
    max_callers: int = Field(
        default=24, ge=1, le=256, description="the most to try in conversation"
    )
    seconds: float = Field(
        default=30.0, ge=1, le=3600, description="of each conversation, or each job's recording"
    )
    # The last release takes 2 to 4 s even for one caller, so a lower limit would give no ratio.
    late_s: float = Field(
        default=4.0, gt=0, description="wait that at most one turn in ten of a conversation exceeds"
    )
    rounds: int = Field(default=2, ge=1, le=20, description="searches for the most callers")
    llama_server: Path | None = Field(default=None, description="llama.cpp's server, for the peer")
    gguf: Path | None = Field(default=None, description="the weights for --llama-server")
    faster_whisper: str = Field(
        default="base", min_length=1, description="the peer's Whisper: a size, hub name or folder"
    )
    tuned_baseline: bool = Field(
        default=False, description="has no effect: the baseline is --release, with its own kernels"
    )


async def run(flags: Mapping[str, object]) -> tuple[Report, bool]:
    settings = VoiceBenchSettings.load(flags)
    if settings.quality:
        return await quality.run(flags)
    kind = kinds.resolve("voice", dict(flags))
    assert isinstance(kind.settings, VoiceSettings)
    if kind.settings.adapter or kind.settings.llm_url:
        raise SetupError("bench voice compares local models: leave out --adapter and --llm-url")
    speaker = await asyncio.to_thread(speaker_of, kind.settings.tts_voice)
    speech, release = _speech(settings), _release(settings)
    count = len(EVERYDAY) if settings.measure == "conversations" else settings.turns
    if speech == "human":
        questions = human_sentences(settings.part, count)
    else:
        questions = speaker.ask(EVERYDAY, count)

    callers = settings.max_callers if settings.measure == "conversations" else settings.callers
    slots = callers + _SPARE_SLOTS
    async with contextlib.AsyncExitStack() as stack:
        peer = await stack.enter_async_context(_peer(settings, kind.settings, speaker))
        others = {}
        if release != "none":
            started = release_gateway(release, kind, slots)
            others["baseline"] = await stack.enter_async_context(started)
        fleet = await stack.enter_async_context(fleet_of(kind, slots, settings.measure == "jobs"))
        urls = {"fleet": fleet.url} | others
        # No side is timed on its first turn, which also puts the instructions in its cache.
        (greeting,) = speaker.ask([_GREETING], 1)
        for url in urls.values():
            await uploaded_turn(url, greeting)
        if peer:
            await peer["peer"](greeting)
        figures, is_valid = await _measure(settings, urls, peer, questions, speaker)
    about: Report = {
        "machine": machine(),
        **_models(kind.settings, speaker.voice.name),
        "baseline": release,
        "tuned_baseline": settings.tuned_baseline,
        "speech": speech,
    }
    return about | figures, is_valid


async def _measure(
    settings: VoiceBenchSettings,
    urls: Mapping[str, str],
    peer: dict[str, first_audio.Side],
    questions: Sequence[Samples],
    speaker: Speaker,
) -> tuple[Report, bool]:
    if settings.measure == "conversations":
        search = Search(urls, questions, settings.seconds, settings.late_s, settings.max_callers)
        return await search.report(settings.rounds), True
    if settings.measure == "jobs":
        return await beside_jobs.time_beside_jobs(urls, questions, settings.seconds)
    fleets = {side: functools.partial(live_turn, url) for side, url in urls.items()}
    waits, is_valid = await first_audio.time_waits(fleets | peer, questions)
    burst = speaker.ask(LONG_ANSWERS, settings.callers)
    return waits | await first_audio.time_burst(urls, burst), is_valid


def _speech(settings: VoiceBenchSettings) -> str:
    if "speech" not in settings.model_fields_set and not has_corpus():
        log.warning("Piper speaks the questions, because `make corpus` has not been run")
        return "piper"
    return settings.speech


def _release(settings: VoiceBenchSettings) -> str:
    if settings.measure == "jobs" and "release" not in settings.model_fields_set:
        return "none"  # There the fleet is compared with itself.
    return settings.baseline()


@contextlib.asynccontextmanager
async def _peer(
    settings: VoiceBenchSettings, voice: VoiceSettings, speaker: Speaker
) -> AsyncIterator[dict[str, first_audio.Side]]:
    """Yield the peer as a side, or no side if it was not asked for."""
    if not (settings.llama_server or settings.gguf):
        yield {}
        return
    if not (settings.llama_server and settings.gguf and settings.measure == "wait"):
        raise SetupError("the peer needs --llama-server and --gguf, and runs in --measure wait")
    from duplexfleet_bench.voice.peer import Peer  # Late, since it needs the voice extras.

    async with (
        llama_server.serving(settings.llama_server, settings.gguf, 1) as url,
        httpx.AsyncClient(base_url=url, timeout=_PEER_TIMEOUT_S, trust_env=False) as llm,
    ):
        peer = await asyncio.to_thread(Peer, settings.faster_whisper, llm, speaker, voice)
        yield {"peer": peer.answer}


def _models(settings: VoiceSettings, voice: str) -> Report:
    # Late, since these need the voice extras.
    from duplexfleet_workers.models.common import hub
    from duplexfleet_workers.models.voice.loading import llm_name, stt_model_name

    device, _ = hub.placement(settings)
    names = stt_model_name(settings, device), llm_name(settings, device), voice
    return {"models": ", ".join(names), "device": f"{device}, {settings.dtype}"}
