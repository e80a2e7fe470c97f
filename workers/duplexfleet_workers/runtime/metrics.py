"""A worker's metrics. Their one label is its kind."""

from collections import deque
from collections.abc import Mapping
from time import monotonic

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_STEP_BUCKETS_S = 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.12, 0.25, 0.5, 1, 2.5, 5, 10, 30
_RECENT_STEPS, _RECENT_S = 64, 1.5
_BATCH_BUCKETS = 1, 2, 4, 8, 16, 32, 64, 128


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
        self.moved = counter("moved_sessions", "Sessions that came from another worker")
        self._late = counter("late_frames", "Frames that were made after they were due")
        self._dropped = counter("dropped_frames", "Live frames or windows that were skipped")
        self._step_s = histogram("step_seconds", "Time of one model step", _STEP_BUCKETS_S)
        self._batch = histogram("batch_size", "Rows in one model step", _BATCH_BUCKETS)

    def stepped(self, step_s: float, batch_size: int) -> None:
        self._recent.append((monotonic(), step_s))
        self._step_s.observe(step_s)
        self._batch.observe(batch_size)

    def recent_step_ms(self) -> float | None:
        steps_s = [step_s for at, step_s in self._recent if monotonic() - at < _RECENT_S]
        return round(1000 * sum(steps_s) / len(steps_s), 2) if steps_s else None

    def used(self, counts: Mapping[str, int]) -> None:
        self._late.inc(counts.get("late_frames", 0))
        self._dropped.inc(counts.get("dropped_frames", 0))
