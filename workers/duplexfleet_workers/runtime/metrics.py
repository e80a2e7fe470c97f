"""A worker's metrics. They are labelled by its kind, and some also by a stage of its model."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from time import monotonic

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from duplexfleet_workers.sdk.health import StageHealth

_STEP_BUCKETS_S = 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.12, 0.25, 0.5, 1, 2.5, 5, 10, 30
_RECENT_STEPS, _RECENT_S = 64, 1.5
_BATCH_BUCKETS = 1, 2, 4, 8, 16, 32, 64, 128
_STAGE_LABELS = "kind", "stage"


class WorkerMetrics:
    def __init__(self, registry: CollectorRegistry, kind: str) -> None:
        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"duplexfleet_{name}", meaning, ["kind"], registry=registry).labels(kind)

        def counter(name: str, meaning: str) -> Counter:
            return Counter(f"duplexfleet_{name}", meaning, ["kind"], registry=registry).labels(kind)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            name = f"duplexfleet_{name}"
            family = Histogram(name, meaning, ["kind"], registry=registry, buckets=buckets)
            return family.labels(kind)

        self._recent: deque[tuple[float, float]] = deque(maxlen=_RECENT_STEPS)
        self.sessions = gauge("worker_sessions", "Sessions on this worker")
        self.slots = gauge("worker_slots", "Slots that this worker advertises")
        self.lag_s = gauge("worker_lag_seconds", "How far behind this worker's live sessions are")
        self.overloaded = gauge("worker_overloaded", "1 while it is too far behind for new callers")
        self.failed_self_checks = gauge(
            "worker_failed_self_checks", "Kernels and graphs that a slower path has replaced"
        )
        self.moved = counter("moved_sessions", "Sessions that came from another worker")
        self._late = counter("late_frames", "Frames that were made after they were due")
        self._dropped = counter("dropped_frames", "Live frames or windows that were skipped")
        self._step_s = histogram("step_seconds", "Time of one model step", _STEP_BUCKETS_S)
        self._batch = histogram("batch_size", "Rows in one model step", _BATCH_BUCKETS)

    def on_step(self, step_s: float, batch_size: int) -> None:
        self._recent.append((monotonic(), step_s))
        self._step_s.observe(step_s)
        self._batch.observe(batch_size)

    def recent_step_ms(self) -> float | None:
        steps_s = [step_s for at, step_s in self._recent if monotonic() - at < _RECENT_S]
        return round(1000 * sum(steps_s) / len(steps_s), 2) if steps_s else None

    def on_usage(self, counts: Mapping[str, int]) -> None:
        self._late.inc(counts.get("late_frames", 0))
        self._dropped.inc(counts.get("dropped_frames", 0))


def export_stage_health(
    registry: CollectorRegistry, kind: str, stages: Sequence[StageHealth]
) -> None:
    registry.register(_StageCollector(kind, stages))
    name, meaning = "duplexfleet_stage_first_output_seconds", "Time to a stage's first output"
    waits_s = Histogram(name, meaning, _STAGE_LABELS, registry=registry, buckets=_STEP_BUCKETS_S)
    for stage in stages:
        stage.on_first_output = waits_s.labels(kind, stage.name).observe


class _StageCollector(Collector):
    def __init__(self, kind: str, stages: Sequence[StageHealth]) -> None:
        self._kind = kind
        self._stages = stages

    def collect(self) -> Iterator[Metric]:
        for family_type, name, attribute, meaning in (
            (GaugeMetricFamily, "up", "is_up", "0 while a stage fails the worker's probes"),
            (CounterMetricFamily, "requests", "requests", "Sessions' requests to a stage"),
            (CounterMetricFamily, "retries", "retries", "Requests that were made a second time"),
            (CounterMetricFamily, "failures", "failures", "Requests that failed for good"),
            (CounterMetricFamily, "guesses_kept", "guesses_kept", "Early replies that were used"),
            (CounterMetricFamily, "guesses_dropped", "guesses_dropped", "Early replies not used"),
        ):
            family = family_type(f"duplexfleet_stage_{name}", meaning, labels=_STAGE_LABELS)
            for stage in self._stages:
                family.add_metric([self._kind, stage.name], float(getattr(stage, attribute)))
            yield family
