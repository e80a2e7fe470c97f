"""A runner's metrics. Their labels are a job's type, and how its turn ended."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from duplexfleet.plane.jobs.formats import SPECS
from duplexfleet.plane.jobs.store import Verdict

LOST = "lost"  # It was cancelled, or taken from this runner.

_BUCKETS_S = 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600


class RunnerMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.queued = Gauge(
            "duplexfleet_jobs_queued", "Jobs in the fleet that no runner has", registry=registry
        )
        self.held = Gauge(
            "duplexfleet_jobs_held", "Jobs that this runner has", ["type"], registry=registry
        )
        self.turns = Counter(
            "duplexfleet_job_turns",
            "Turns at a job, by how they ended",
            ["type", "outcome"],
            registry=registry,
        )
        self.completion_s = Histogram(
            "duplexfleet_job_seconds",
            "Time of the turn that completed a job",
            ["type"],
            registry=registry,
            buckets=_BUCKETS_S,
        )
        self.swept = Counter(
            "duplexfleet_jobs_swept",
            "Jobs that were overdue or had lost their runner",
            registry=registry,
        )
        self.unrecorded = Counter(
            "duplexfleet_unrecorded_sessions",
            "Sessions that found no room to be recorded",
            registry=registry,
        )
        for job_type in SPECS:  # A series that begins at 1 shows no increase.
            self.held.labels(job_type)
            self.completion_s.labels(job_type)
            for outcome in (*Verdict, LOST):
                self.turns.labels(job_type, outcome)
