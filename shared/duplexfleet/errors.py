"""The errors that a caller or an operator is meant to read."""

from enum import StrEnum

__all__ = ["Code", "FleetError", "SetupError"]


class Code(StrEnum):
    """Stable error codes. `docs/errors.md` says what a client should do about each."""

    # A refusal: no session was opened.
    AT_CAPACITY = "at_capacity"
    CALL_NOT_FOUND = "call_not_found"
    DUPLICATE_SESSION = "duplicate_session"
    CONFIG_TIMEOUT = "config_timeout"
    INVALID_OFFER = "invalid_offer"
    INVALID_RESUME_TOKEN = "invalid_resume_token"
    INVALID_SESSION_ID = "invalid_session_id"
    INVALID_SESSION_RESUME = "invalid_session_resume"
    MODEL_NOT_ALLOWED = "model_not_allowed"
    MODEL_NOT_FOUND = "model_not_found"
    NO_WORKER = "no_worker"
    SESSION_RESUME_EXPIRED = "session_resume_expired"
    TOO_MANY_SESSIONS = "too_many_sessions"
    UNAUTHORIZED = "unauthorized"

    # One event or response failed, and the session goes on.
    CONVERSATION_ALREADY_HAS_ACTIVE_RESPONSE = "conversation_already_has_active_response"
    EVENT_ID_CONFLICT = "event_id_conflict"
    INPUT_AUDIO_BUFFER_COMMIT_EMPTY = "input_audio_buffer_commit_empty"
    INTERACTION_FAILED = "interaction_failed"
    INVALID_AUDIO = "invalid_audio"
    INVALID_EVENT = "invalid_event"
    INVALID_JSON = "invalid_json"
    INVALID_MEDIA = "invalid_media"
    ITEM_CREATE_DUPLICATE_ITEM_ID = "item_create_duplicate_item_id"
    ITEM_DELETE_INVALID_ITEM_ID = "item_delete_invalid_item_id"
    ITEM_NOT_FOUND = "item_not_found"
    ITEM_RETRIEVE_INVALID_ITEM_ID = "item_retrieve_invalid_item_id"
    ITEM_TRUNCATE_INVALID_ITEM_ID = "item_truncate_invalid_item_id"
    LIMIT_EXCEEDED = "limit_exceeded"
    MESSAGE_TOO_LARGE = "message_too_large"
    MODEL_NOT_VALIDATED = "model_not_validated"
    OUT_OF_MEMORY = "out_of_memory"
    PROCESSING_ERROR = "processing_error"
    RATE_LIMITED = "rate_limited"
    RESPONSE_CANCEL_NOT_ACTIVE = "response_cancel_not_active"
    RESPONSE_FAILED = "response_failed"
    UNKNOWN_EVENT = "unknown_event"
    UNKNOWN_VOICE = "unknown_voice"
    UNSUPPORTED_MODALITY = "unsupported_modality"

    # The session is over, or could not start.
    CONNECTION_LOST = "connection_lost"
    IDLE_TIMEOUT = "idle_timeout"
    INTERNAL_ERROR = "internal_error"
    KICKED = "kicked"
    MODEL_ERROR = "model_error"
    PREEMPTED = "preempted"
    REDIS_UNAVAILABLE = "redis_unavailable"
    SESSION_CRASHED = "session_crashed"
    SESSION_REPLACED = "session_replaced"
    SHUTTING_DOWN = "shutting_down"
    SLOW_CLIENT = "slow_client"
    STALL_TIMEOUT = "stall_timeout"
    WORKER_LOST = "worker_lost"

    # About an HTTP request.
    AMBIGUOUS = "ambiguous"
    FORBIDDEN = "forbidden"
    METHOD_NOT_ALLOWED = "method_not_allowed"
    NOT_FOUND = "not_found"
    WAIT_TIMEOUT = "wait_timeout"

    # About a job.
    JOB_CRASHED = "job_crashed"
    JOB_EXPIRED = "job_expired"
    JOB_NOT_COMPLETED = "job_not_completed"
    JOB_NOT_FOUND = "job_not_found"
    JOB_STORAGE_FULL = "job_storage_full"
    RECORDING_NOT_FOUND = "recording_not_found"


SERVER_FAULTS = frozenset(
    {Code.AT_CAPACITY, Code.NO_WORKER, Code.REDIS_UNAVAILABLE, Code.SHUTTING_DOWN}
    | {Code.SESSION_CRASHED}
    | {Code.INTERNAL_ERROR, Code.MODEL_ERROR, Code.RESPONSE_FAILED, Code.WORKER_LOST}
)


class FleetError(Exception):
    """A failure whose message is written for the caller, and is sent as it stands."""

    def __init__(self, code: str, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.field = field
        self.request_id: str | None = None  # Of the input that caused it, where that is known.


class SetupError(Exception):
    """A command cannot run. The message is one line that says what to do."""


class MissingExtraError(SetupError):
    def __init__(self, extra: str) -> None:
        super().__init__(
            f"the `{extra}` extra is not installed: run pip install '.[{extra}]' in a clone"
        )


def excerpt(text: str, max_chars: int = 64) -> str:
    """Make a caller's text short and printable enough to stand in an error or a log line."""
    shown = "".join(char if char.isprintable() else "?" for char in text[:max_chars])
    return shown + "..." * (len(text) > max_chars)


def counted(number: int, singular: str, plural: str = "") -> str:
    """For a message: "1 session", or "2 sessions"."""
    return f"{number} {singular if number == 1 else plural or singular + 's'}"
