"""A gateway's metrics. No label takes a caller's text: each is a route, a kind or a known code."""

import asyncio
import contextlib
import dataclasses
from collections import deque
from typing import Any, Literal, get_args

from msgspec import Struct
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from duplexfleet.errors import Code
from duplexfleet.plane.fleet import Fleet, Pool, RedisUnavailableError
from duplexfleet.process.http_protocol import DropReason
from duplexfleet.process.monitor import new_registry
from duplexfleet.timing.turn import STAGES, Outcome, Turn

WebRtcEnding = Literal[
    "client_closed", "gateway_closed", "unreachable", "handshake_failed", "silent", "failed"
]

_FIRST_OUTPUT_BUCKETS_S = 0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 30
_STAGE_BUCKETS_S = 0.01, 0.025, *_FIRST_OUTPUT_BUCKETS_S
_WAIT_BUCKETS_S = 0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600
_RECENT_OUTPUTS = 256
_CODES = frozenset(Code)
_UNANSWERED = [outcome for outcome in get_args(Outcome) if outcome != "answered"]
_POOL_GAUGES = {
    "workers": "Live workers, draining ones included",
    "slots": "Slots of the workers that accept sessions",
    "occupied_slots": "Slots that hold a session",
    "free_slots": "Slots that hold no session, whatever the limits",
    "sessions": "Open sessions and jobs, each counted once",
    "waiting_callers": "Callers in line, and calls that wait for another worker",
    "waiting_jobs": "Running jobs that wait for a slot",
}


class FirstOutputSample(Struct, frozen=True):
    kind: str
    at_ms: int
    ms: float


class GatewayMetrics:
    def __init__(self) -> None:
        self.first_outputs: deque[FirstOutputSample] = deque(maxlen=_RECENT_OUTPUTS)
        self._registry = registry = new_registry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"duplexfleet_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, at: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(f"duplexfleet_{name}", meaning, labels, registry=registry, buckets=at)

        self.sessions = Gauge(
            "duplexfleet_gateway_sessions", "Sessions on this gateway", ["route"], registry=registry
        )
        self.unadmitted = Gauge(
            "duplexfleet_gateway_unadmitted", "Sockets with no session yet", registry=registry
        )
        self.opened = counter("sessions_opened", "Sessions admitted", "kind")
        self.resumes = counter("resumes", "Sessions resumed by their client")
        self.failovers = counter("failovers", "Sessions placed anew after losing a worker", "kind")
        self.wait_s = histogram("wait_seconds", "Time in line until admitted", _WAIT_BUCKETS_S)
        self._first_output_s = histogram(
            "first_output_seconds",
            "Time from a question to the first sound of its answer, or else to its first piece",
            _FIRST_OUTPUT_BUCKETS_S,
            "kind",
        )
        self._unanswered_s = histogram(
            "unanswered_seconds",
            "Time that a caller waited for a first output that never came",
            _FIRST_OUTPUT_BUCKETS_S,
            "kind",
            "outcome",
        )
        self._stage_s = histogram(
            "turn_stage_seconds", "One stage's part of a wait", _STAGE_BUCKETS_S, "kind", "stage"
        )
        self._refusals = counter("refusals", "Callers who got no session", "code")
        self._errors = counter("session_errors", "Sessions that ended with an error", "code")
        for code in Code:  # A series must exist at zero, or `rate()` would miss its first event.
            self._refusals.labels(code)
            self._errors.labels(code)
        self._dropped = counter("http_drops", "HTTP connections closed at a bound", "reason")
        for reason in get_args(DropReason):
            self._dropped.labels(reason)
        self.webrtc_received = counter("webrtc_packets", "Audio packets from WebRTC clients")
        self.webrtc_lost = counter("webrtc_lost_packets", "Audio packets that did not come in time")
        self.webrtc_late = counter("webrtc_late_packets", "Audio packets that came too late to use")
        self.webrtc_concealed_s = counter(
            "webrtc_concealed_seconds", "Audio made up for lost packets"
        )
        self.webrtc_dropped_s = counter("webrtc_dropped_seconds", "Audio dropped at a bound")
        self.webrtc_endings = counter("webrtc_endings", "WebRTC connections that ended", "reason")
        for ending in get_args(WebRtcEnding):
            self.webrtc_endings.labels(ending)

    def on_turn(self, kind: str, turn: Turn) -> None:
        if turn.is_aside:
            return
        for stage, stage_ms in turn.stages_ms.items():
            self._stage_s.labels(kind, stage).observe(stage_ms / 1000)
        if turn.outcome != "answered":
            self._unanswered_s.labels(kind, turn.outcome).observe(turn.first_output_ms / 1000)
            return
        self._first_output_s.labels(kind).observe(turn.first_output_ms / 1000)
        at_ms = turn.began_at_ms + round(turn.first_output_ms)
        self.first_outputs.append(FirstOutputSample(kind, at_ms, turn.first_output_ms))

    def refused(self, code: str) -> None:
        self._refusals.labels(_label(code)).inc()

    def dropped(self, reason: DropReason) -> None:
        self._dropped.labels(reason).inc()

    def ended_with(self, code: str) -> None:
        self._errors.labels(_label(code)).inc()

    async def exposition(self, fleet: Fleet) -> bytes:
        """This gateway's own metrics, and the fleet's as Redis has them now."""
        now = CollectorRegistry()

        def gauge_of(name: str, meaning: str, value: float) -> None:
            Gauge(f"duplexfleet_{name}", meaning, registry=now).set(value)

        redis, others = await asyncio.gather(
            fleet.redis_condition(), fleet.other_primaries_conditions()
        )
        pools = []
        is_up = redis.status != "redis_unavailable"
        gauge_of("redis_up", "Whether this gateway reaches Redis", is_up)
        gauge_of("redis_writable", "Whether Redis takes the fleet's writes", redis.is_writable)
        failing = sum(not other.is_writable for other in others)
        gauge_of("redis_failing_primaries", "Other primaries that take no writes", failing)
        if ratios := [each.memory_ratio for each in (redis, *others) if each.is_writable]:
            gauge_of("redis_memory_ratio", "The fullest primary's share of maxmemory", max(ratios))
        with contextlib.suppress(RedisUnavailableError):
            if is_up:
                pools = [_gauges_of(pool) for pool in await fleet.workers.pools()]
                backlog = await fleet.job_backlog()
                gauge_of("fleet_queued_jobs", "Jobs that no runner has", backlog.queued_jobs)
                gauge_of("fleet_has_job_runner", "Whether a job runner is live", backlog.has_runner)
        for name, meaning in _POOL_GAUGES.items():
            gauge = Gauge(f"duplexfleet_fleet_{name}", meaning, ["kind"], registry=now)
            for pool in pools:
                gauge.labels(pool["kind"]).set(pool[name])
        for pool in pools:
            for by_kind in (self.opened, self.failovers, self._first_output_s):
                by_kind.labels(pool["kind"])
            # Kinds with no worker are left out, since each has over a hundred of these series.
            if pool["workers"]:
                for stage in STAGES:
                    self._stage_s.labels(pool["kind"], stage)
                for outcome in _UNANSWERED:
                    self._unanswered_s.labels(pool["kind"], outcome)
        return generate_latest(self._registry) + generate_latest(now)


def _gauges_of(pool: Pool) -> dict[str, Any]:
    # Alerts read this gauge as the room for a dead worker's calls, to which no limit applies.
    return dataclasses.asdict(pool) | {"free_slots": pool.empty_slots}


def _label(code: str) -> str:
    return code if code in _CODES else "other"  # A model may use codes of its own.
