"""The stored names of keys, pub/sub channels and some fields, for Python and for the Lua scripts.

They are a stored format, which `docs/redis.md` describes. The code's names for them may change; the
stored text may not.
"""

from enum import StrEnum

VERSION = 1

# On a cluster, every name has a hash tag. The keys that all sessions share have CONTROL. A
# session's own keys have that of its partition, which is the start of its id.
CONTROL = "control"
PARTITION_CHARS = 3
PARTITIONS = tuple(f"{number:0{PARTITION_CHARS}x}" for number in range(16**PARTITION_CHARS))
_PARTITION_SET = frozenset(PARTITIONS)

# Python asks for `keys("session", id)`, and Lua for `session_key(id)`.
LAYOUT = {
    "workers": "workers",
    "worker": "worker:{}",
    "worker_slots": "worker:{}:leases",
    "worker_offers": "worker:{}:offers",
    "worker_probations": "worker:{}:trials",
    "worker_summary": "workers:summary",
    "groups": "groups",
    "group": "group:{}",
    "watchers": "watchers",
    "models": "models",
    "kinds": "kinds",
    "fleet_reservations": "leases",
    "model_reservations": "model:{}:leases",
    "limits": "limits",
    "limit_flag": "limits:flag",
    "limit_lifted": "limits:lifted",
    "waiting": "waiting",
    "waiting_jobs": "waiting-jobs",
    "line": "line:{}",
    "line_blocked": "blocked:{}",
    "api_keys": "keys",
    "key_reservations": "key:{}:leases",
    "key_connects": "key:{}:connects",
    "key_secrets": "key:{}:secrets",
    "secret": "secret:{}",
    "usage": "usage:{}",
    "identity": "identity",
    "copied_usage": "copied-usage:{}",
    "copied_limits": "copied-limits:{}",
    "last_usage_report": "meter:{}",
    "sessions": "sessions",
    "job_sessions": "job-sessions",
    "recordings": "recordings",
    "name": "name:{}",
    "session": "session:{}",
    "input": "session:{}:in",
    "output": "session:{}:out",
    "gateway_checkpoint": "session:{}:gateway",
    "worker_checkpoint": "session:{}:worker",
    "recording": "session:{}:recording",
    "turns": "session:{}:turns",
    "call": "session:{}:call",
    "sidebands": "session:{}:sidebands",
    "sideband": "sideband:{}",
    "sideband_input": "sideband:{}:in",
    "sideband_output": "sideband:{}:out",
    "notifications": "doorbell:{}",
    "entries": "doorbell:{}:entries",
    "probe": "probe",
    "slot": "slot",
    "jobs": "jobs",
    "tenant_jobs": "tenant:{}:jobs",
    "job": "job:{}",
    "job_upload": "job:{}:upload",
    "job_result": "job:{}:result",
    "job_bytes": "job-bytes",
    "job_expiries": "job-expiries",
    "job_checks": "job-checks",
    "job_queues": "job-queues",
    "job_queue": "job-queue:{}",
    "periodic_task": "chore:{}",
    "runner": "runner",
    "archiver": "archiver",
    "exported": "exported:{}",
}


class SessionField(StrEnum):
    """The fields of a session's hash whose stored names are not the words that the code uses."""

    # Lua treats the successor as a third side, so these three must share their first word.
    SUCCESSOR = "heir"
    SUCCESSOR_FENCE = "heir_fence"
    SUCCESSOR_UNTIL = "heir_until"
    SUCCESSOR_SINCE = "heir_since"
    TAKEOVERS = "takeovers_v1"  # A JSON list of the latest. Another format would get another field.
    PROBATION_LEVEL = "trial"
    CRASHES = "tries"  # Workers that died, or may have, while the session was on probation.
    CRASHES_BEFORE_MOVE = "tries_before"
    READ_BEFORE_MOVE = "cursor_before"  # How far the worker's checkpoint had read by then.
    TERMINATION = "dismissal"  # The error code with which both sides are to end the session.


class SideField(StrEnum):
    """The same for a side's fields. Each follows the side's name, as in `worker_read`."""

    DONE = "_read"  # The last of the peer's entries that this side will never need again.
    CHECKPOINT_READ = "_cursor"  # The last of the peer's entries that its checkpoint includes.
    CHECKPOINT_WROTE = "_saved"  # The last of its own entries that its checkpoint includes.
    STREAM_BASE = "_base"  # The entry after which its stream starts, if it was written again.


def partition_of(session_id: str) -> str:
    """An id that is not one of ours, as a client may send, gets a partition too."""
    tag = session_id[:PARTITION_CHARS]
    return tag if tag in _PARTITION_SET else PARTITIONS[0]


class Keys:
    """Makes the key names of one fleet or, with a `tag`, of one of its shards."""

    def __init__(self, prefix: str, tag: str = "") -> None:
        self.prefix = f"{prefix}:v{VERSION}:" + (f"{{{tag}}}:" if tag else "")
        self._fleet_prefix = prefix
        self._tagged: dict[str, Keys] = {}

    def __call__(self, name: str, identifier: str = "") -> str:
        return self.prefix + LAYOUT[name].format(identifier)

    def tagged(self, tag: str) -> "Keys":
        if tag not in self._tagged:
            self._tagged[tag] = Keys(self._fleet_prefix, tag)
        return self._tagged[tag]
