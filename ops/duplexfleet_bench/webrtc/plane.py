"""`bench plane --transport webrtc`: what a WebRTC call costs, and whom it holds up."""

import os
from dataclasses import dataclass
from time import monotonic

from duplexfleet.process.lifecycle import freeze_heap
from duplexfleet_bench.harness import HOST, Report, free_ports, percentiles_ms, pids_of, spread_of
from duplexfleet_bench.plane.measure import (
    MeasuredServer,
    Measurement,
    PlaneBenchSettings,
    cpu_seconds,
    frames_of,
    measure,
    medians_of,
)
from duplexfleet_bench.webrtc.fleet import media_fleet, mirror_kind
from duplexfleet_bench.webrtc.mirror_calls import mirror_calls
from duplexfleet_bench.webrtc.opus import PACKET_S
from duplexfleet_bench.webrtc.round_trips import LoopedSpeech
from duplexfleet_ops.launch import kinds

_WEBSOCKET_CALLS = 10
# The calls have kept real time if each got this much of its audio, and nearly all of it promptly.
_MIN_HEARD_SHARE, _MIN_PROMPT_SHARE, _PROMPT_S = 0.98, 0.95, 0.4


@dataclass(frozen=True)
class _Round:
    core_share_each: dict[str, float]  # For each process, and one call.
    heard_shares: list[float]  # For each call: the packets that came, over those that should have.
    round_trips_s: list[float | None]  # For each second of each call.
    lateness_s: list[float]
    calls_ended: int
    websocket_alone: Measurement
    websocket_beside: Measurement

    @property
    def kept_real_time(self) -> bool:
        prompt = sum(s is not None and s <= _PROMPT_S for s in self.round_trips_s)
        is_prompt = prompt >= _MIN_PROMPT_SHARE * max(len(self.round_trips_s), 1)
        return is_prompt and min(self.heard_shares) >= _MIN_HEARD_SHARE


async def run(settings: PlaneBenchSettings) -> tuple[Report, bool]:
    speech = LoopedSpeech.from_corpus()
    workers = [mirror_kind(), kinds.resolve("echo", {"adapter": None})]
    slots = 2 * max(settings.sessions, _WEBSOCKET_CALLS)
    async with media_fleet(workers, slots, free_ports(1)[0], HOST) as fleet:
        server = MeasuredServer(fleet.url, pids_of(fleet) | {"worker": fleet.workers[0].pid})
        rounds = [await _measure(server, speech, settings) for _ in range(settings.rounds)]
    webrtc, has_audio = _webrtc_figures(rounds)
    websocket, has_all_frames = _websocket_figures(rounds)
    return webrtc | websocket, has_audio and has_all_frames


async def _measure(
    server: MeasuredServer, speech: LoopedSpeech, settings: PlaneBenchSettings
) -> _Round:
    few = settings.model_copy(update={"sessions": _WEBSOCKET_CALLS})
    alone = await measure(server, few)
    freeze_heap()  # Among the calls, its collection would stall them all.
    async with mirror_calls(server.url, settings.sessions, speech) as calls:
        since = monotonic()
        cpu_s = await cpu_seconds({**server.pids, "generator": os.getpid()}, 0, settings.seconds)
        until = monotonic()
        beside = await measure(server, few)
        calls_ended = sum(each.call.has_ended for each in calls)
    length_s = until - since
    return _Round(
        {name: spent_s / length_s / len(calls) for name, spent_s in cpu_s.items()},
        [each.packets_heard(since, until) * PACKET_S / length_s for each in calls],
        [second.round_trip_s for each in calls for second in each.returned_seconds(since, until)],
        [late_s for each in calls for late_s in each.lateness_s(since, until)],
        calls_ended,
        alone,
        beside,
    )


def _webrtc_figures(rounds: list[_Round]) -> tuple[Report, bool]:
    seconds = [round_trip_s for each in rounds for round_trip_s in each.round_trips_s]
    recognised = [round_trip_s for round_trip_s in seconds if round_trip_s is not None]
    least_heard = min(share for each in rounds for share in each.heard_shares)
    # A gateway that falls behind skips work, so its calls would seem cheap.
    costs = [each.core_share_each["gateway"] for each in rounds if each.kept_real_time]
    calls_ended = sum(each.calls_ended for each in rounds)
    report: Report = {
        "calls_for_a_gateway_core": spread_of(1 / cost for cost in costs) if costs else None,
        "core_percent_each": {
            name: spread_of(100 * each.core_share_each[name] for each in rounds)["median"]
            for name in rounds[0].core_share_each
        },
        "rounds_in_real_time": len(costs),
        "calls_ended": calls_ended,
        "packets_heard_percent_in_worst_call": round(100 * least_heard, 1),
        "seconds_returned": {"in_all": len(seconds), "recognised": len(recognised)},
        "round_trip_ms": percentiles_ms(recognised),
        "generator_lateness_ms": percentiles_ms([s for each in rounds for s in each.lateness_s]),
    }
    return report, not calls_ended


def _websocket_figures(rounds: list[_Round]) -> tuple[Report, bool]:
    alone = [each.websocket_alone for each in rounds]
    beside = [each.websocket_beside for each in rounds]
    frames, is_valid = frames_of(alone + beside)
    report: Report = {"websocket_frames": frames["frames"]}
    for name, measurements in ("websocket_alone", alone), ("websocket_beside_webrtc", beside):
        medians = medians_of(measurements)
        report[name] = {part: medians[part] for part in ("round_trip_ms", "generator_lateness_ms")}
    return report, is_valid
