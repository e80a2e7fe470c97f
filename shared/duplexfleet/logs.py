"""A process's log: text for people, or JSON for collectors.

What may quote a caller stays out of JSON: the text of an exception, and whatever is given as
 `extra={"detail": ...}`.
"""

import contextlib
import json
import logging
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import UTC, datetime

_PACKAGES = "duplexfleet", "duplexfleet_gateway", "duplexfleet_workers", "duplexfleet_ops"

_about: ContextVar[dict[str, str] | None] = ContextVar("about", default=None)


def configure_logging(label: str, log_format: str = "text") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(label) if log_format == "json" else _Text(label))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(log_format == "json")
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)


@contextlib.contextmanager
def about(session: str, tenant: str) -> Iterator[None]:
    """Lines from within the block, and from the tasks that it starts, name this session."""
    token = _about.set({"session": session} | ({"tenant": tenant} if tenant else {}))
    try:
        yield
    finally:
        _about.reset(token)


class _Text(logging.Formatter):
    def __init__(self, label: str) -> None:
        line = f"%(asctime)s {label.replace('%', '%%'):<8} %(levelname)-7s %(message)s"
        super().__init__(line, datefmt="%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        detail = getattr(record, "detail", "")
        return super().formatMessage(record) + (detail and f": {detail}")


class _Json(logging.Formatter):
    def __init__(self, label: str) -> None:
        super().__init__()
        self._label = label

    def format(self, record: logging.LogRecord) -> str:
        subject = _about.get() or {}
        if session := getattr(record, "session", ""):
            subject = {"session": session}
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._label,
            "message": record.getMessage(),
            **subject,
        }
        if record.exc_info and (error := record.exc_info[1]) is not None:
            line["error"] = type(error).__name__
            line["stack"] = "".join(traceback.format_tb(error.__traceback__))
        return json.dumps(line)
