"""Whether delay builds up in a long call on a lossy path."""

import asyncio
import itertools
import logging
import math
import statistics
from time import monotonic

import numpy as np

from duplexfleet_bench.harness import Report, percentiles_ms
from duplexfleet_bench.webrtc.mirror_calls import mirror_calls
from duplexfleet_bench.webrtc.relay import Impairment, LossyRelay
from duplexfleet_bench.webrtc.round_trips import LoopedSpeech

log = logging.getLogger(__name__)

_PARTS = 5
_CLEAN_SHARE = 0.1  # The call on the clean path is only there for comparison, so it is short.


async def delay_over_time(
    url: str, relay: LossyRelay, lossy: Impairment, length_s: float
) -> tuple[Report, bool]:
    """The run is valid if both calls lasted."""
    speech = LoopedSpeech.from_corpus()
    report: Report = {}
    have_lasted = True
    for path, impairment, share in ("clean", Impairment(), _CLEAN_SHARE), ("lossy", lossy, 1):
        log.info("timing a call of %g s on the %s path", share * length_s, path)
        relay.set_impairment(impairment)
        figures, has_lasted = await round_trips_of_call(url, speech, share * length_s)
        report[f"{path}_call"] = figures | {"packets_lost_percent": relay.lost_percent}
        have_lasted &= has_lasted
    return report, have_lasted


async def round_trips_of_call(
    url: str, speech: LoopedSpeech, length_s: float
) -> tuple[Report, bool]:
    async with mirror_calls(url, 1, speech) as (mirrored,):
        since = monotonic()
        await asyncio.sleep(length_s)
        until, has_lasted = monotonic(), not mirrored.call.has_ended
    seconds = mirrored.returned_seconds(since, until)
    found = [(s.arrived_at, s.round_trip_s) for s in seconds if s.round_trip_s is not None]
    medians_ms = [
        _median_ms([round_trip_s for at, round_trip_s in found if start <= at < end])
        for start, end in itertools.pairwise(np.linspace(since, until, _PARTS + 1))
    ]
    report: Report = {
        "round_trip_ms": percentiles_ms([round_trip_s for _, round_trip_s in found]),
        "median_ms_by_fifth": {str(n): ms for n, ms in enumerate(medians_ms, 1)},
        "seconds_returned": {"in_all": len(seconds), "recognised": len(found)},
        "generator_lateness_ms": percentiles_ms(mirrored.lateness_s(since, until)),
    }
    return report, has_lasted


def _median_ms(values_s: list[float]) -> float:
    return round(1000 * statistics.median(values_s)) if values_s else math.inf
