"""Sessions and workers as rows of a report."""

import msgspec

from duplexfleet.plane.registry import LiveWorker
from duplexfleet.plane.sessions import SessionInfo
from duplexfleet_ops import reports

WORKER_COLUMNS = "id", "kind", "model", "state", "sessions", "slots", "host", "pid"

_SHORT_ID_CHARS = 12


def session_row(session: SessionInfo) -> reports.Row:
    """For a table. The JSON form is the struct's own."""
    return msgspec.structs.asdict(session) | {
        "id": session.id[:_SHORT_ID_CHARS],
        "state": session.state + " (job)" * session.is_job,
        "time": clock_time(session.duration_ms),
        "unread": f"{session.unread_inputs}/{session.unread_outputs}",
        "late": session.used.late_frames,
        "dropped": session.used.dropped_frames,
    }


def _worker_row(worker: LiveWorker) -> reports.Row:
    advert = worker.advert
    state = "full" if worker.sessions >= advert.slots else "ready"
    return {
        "id": worker.id,
        "kind": advert.kind,
        "model": advert.model,
        "aliases": advert.aliases,
        "state": state if advert.accepting else "not accepting",
        "accepting": advert.accepting,
        "sessions": worker.sessions,
        "slots": advert.slots,
        **msgspec.structs.asdict(advert.details),
    }


def worker_rows(workers: list[LiveWorker]) -> list[reports.Row]:
    in_order = sorted(workers, key=lambda w: (w.advert.kind, w.advert.model, w.id))
    return list(map(_worker_row, in_order))


def clock_time(duration_ms: int) -> str:
    minutes, seconds = divmod(duration_ms // 1000, 60)
    return f"{minutes}:{seconds:02}"
