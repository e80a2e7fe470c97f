"""`bench loss`: WebRTC calls on a clean path, and on one that loses and delays packets."""

import itertools
from collections.abc import Mapping
from typing import Literal

from pydantic import Field

from duplexfleet.errors import SetupError
from duplexfleet.process.settings import Settings
from duplexfleet_bench.harness import HOST, Report, free_ports, machine
from duplexfleet_bench.quality import corpus
from duplexfleet_bench.quality.command import voice_with_instant_reply
from duplexfleet_bench.quality.corpus import Part
from duplexfleet_bench.webrtc.fleet import media_fleet, mirror_kind, require_extra
from duplexfleet_bench.webrtc.relay import Impairment, LossyRelay


class LossBenchSettings(Settings):
    measure: Literal["both", "words", "delay"] = Field(
        default="both", description="the word error rate, or the delay of one long call"
    )
    loss_percent: float = Field(default=5.0, ge=0, le=50, description="packets lost, each way")
    jitter_ms: float = Field(
        default=40.0, ge=0, le=500, description="packets take from 0 to twice this, each way"
    )
    sentences: int = Field(default=100, ge=1, le=1000, description="at most, in each language")
    part: Part = Field(default="reporting", description="of the corpus of human speech")
    callers: int = Field(default=4, ge=1, le=32, description="calls at a time, for the words")
    seconds: float = Field(default=300.0, ge=1, le=3600, description="length of the long call")
    seed: int = Field(default=0, description="of the losses and delays")


async def run(flags: Mapping[str, object]) -> tuple[Report, bool]:
    settings = LossBenchSettings.load(flags)
    require_extra()
    has_words, has_delay = settings.measure != "delay", settings.measure != "words"
    workers = [voice_with_instant_reply(flags, "bench loss")] if has_words else []
    workers += [mirror_kind()] if has_delay else []
    next(corpus.sentences("en", settings.part))  # A missing corpus is told before anything loads.
    # These are late, since they need the extras.
    from duplexfleet_bench.webrtc.loss_delay import delay_over_time

    if has_words:
        try:
            from duplexfleet_bench.webrtc.loss_words import word_error_rates
        except ModuleNotFoundError as error:
            raise SetupError(f"bench loss needs {error.name}: install the extra dev") from None

    lossy = Impairment(settings.loss_percent / 100, settings.jitter_ms / 1000)
    (media_port,) = free_ports(1)
    relay = LossyRelay((HOST, media_port), settings.seed)
    results: list[tuple[Report, bool]] = []
    with relay.listening(HOST) as (_, relay_port):
        # A call that has hung up holds its slot for longer if its last packet is lost.
        slots = 4 * settings.callers
        async with media_fleet(workers, slots, media_port, f"{HOST}:{relay_port}") as fleet:
            if has_words:
                recordings = [
                    recording
                    for language in corpus.LANGUAGES
                    for recording in itertools.islice(
                        corpus.sentences(language, settings.part), settings.sentences
                    )
                ]
                results.append(
                    await word_error_rates(fleet.url, relay, lossy, recordings, settings.callers)
                )
            if has_delay:
                results.append(await delay_over_time(fleet.url, relay, lossy, settings.seconds))
    report: Report = {"machine": machine(), **settings.model_dump()}
    for figures, _ in results:
        report |= figures
    return report, all(is_valid for _, is_valid in results)
