"""How many more words a fleet mishears on a lossy path. Both paths carry the same Opus packets."""

import asyncio
import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from duplexfleet.client.voice import TRANSCRIPT
from duplexfleet.process.tasks import cancel_and_wait
from duplexfleet_bench.harness import Report, percentiles_ms
from duplexfleet_bench.quality import scoring
from duplexfleet_bench.quality.corpus import Recording
from duplexfleet_bench.waiting import deadline
from duplexfleet_bench.webrtc import opus
from duplexfleet_bench.webrtc.client import Event, WebRtcCall, webrtc_call
from duplexfleet_bench.webrtc.relay import Impairment, LossyRelay

log = logging.getLogger(__name__)

_STARTED = "input_audio_buffer.speech_started"
_LEAD_IN_S, _CLOSING_S = 0.4, 1.2
_RESAMPLINGS = 10_000

Counts = NDArray[np.int64]  # One for each recording.


async def word_error_rates(
    url: str, relay: LossyRelay, lossy: Impairment, recordings: Sequence[Recording], callers: int
) -> tuple[Report, bool]:
    """The run is valid if words were heard on both paths."""
    packets = [opus.encode(r.encoded(before_s=_LEAD_IN_S, after_s=_CLOSING_S)) for r in recordings]
    limit, lateness_s = asyncio.Semaphore(callers), list[float]()

    async def hear(recording: Recording, spoken: list[bytes]) -> str:
        async with limit, webrtc_call(url, "voice") as call:
            text = await transcript(call, recording.language, spoken)
        lateness_s.extend(call.microphone.lateness_s)
        return text

    errors: dict[str, Counts] = {}
    all_heard = True
    for path, impairment in ("clean", Impairment()), ("lossy", lossy):
        log.info("saying %d sentences on the %s path", len(recordings), path)
        relay.set_impairment(impairment)
        calls = [asyncio.create_task(call) for call in map(hear, recordings, packets)]
        try:
            texts = await asyncio.gather(*calls)
        finally:
            await cancel_and_wait(calls)
        counts = [scoring.word_errors([pair]) for pair in zip(recordings, texts, strict=True)]
        errors[path], words = np.array(counts).T
        all_heard &= any(texts)
    languages = np.array([recording.language for recording in recordings])
    groups = {"all": np.full(len(recordings), True)} | {
        str(language): languages == language for language in np.unique(languages)
    }
    report: Report = {
        "words_said": {name: int(words[chosen].sum()) for name, chosen in groups.items()},
        "word_error_percent": {
            path: {
                name: round(float(100 * wrong[chosen].sum() / words[chosen].sum()), 1)
                for name, chosen in groups.items()
            }
            for path, wrong in errors.items()
        },
        "rise_in_points": rise_in_points(errors["lossy"] - errors["clean"], words),
        "packets_lost_percent": relay.lost_percent,
        "generator_lateness_ms": percentiles_ms(lateness_s),
    }
    return report, all_heard


async def transcript(call: WebRtcCall, language: str, packets: list[bytes]) -> str:
    """All that is heard of the packets, which must end in enough silence to end a turn."""
    settings = {
        "turn_detection": {"type": "server_vad", "create_response": False},
        "transcription": {"language": language},
    }
    async with deadline("a sentence's transcript"):
        call.send("session.update", session={"type": "realtime", "audio": {"input": settings}})
        await call.until("session.updated")
        call.say(packets)
        await call.wait_spoken()
        # A worker handles events in order, so by its answer it has noticed every turn.
        call.send("session.update", session={"type": "realtime"})
        await call.until("session.updated")
        while len(_of_type(call, TRANSCRIPT)) < len(_of_type(call, _STARTED)):
            await call.until(TRANSCRIPT)
    return " ".join(event["transcript"] for event in _of_type(call, TRANSCRIPT)).strip()


def rise_in_points(added_errors: Counts, words: Counts) -> dict[str, float]:
    """With a 95% interval, from resampling whole sentences, since their errors come together."""
    drawn = np.random.default_rng(0).integers(len(words), size=(_RESAMPLINGS, len(words)))
    low, high = np.percentile(added_errors[drawn].sum(1) / words[drawn].sum(1), (2.5, 97.5))
    shares = {"measured": added_errors.sum() / words.sum(), "low": low, "high": high}
    return {name: round(100 * float(share), 1) for name, share in shares.items()}


def _of_type(call: WebRtcCall, event_type: str) -> list[Event]:
    return [event for event in call.events if event["type"] == event_type]
