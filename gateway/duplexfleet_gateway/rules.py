"""When a connection has gone on too long or too fast. No I/O here: the time is passed in."""

import math

from duplexfleet.errors import Code
from duplexfleet.events import (
    Error,
    Opened,
    Output,
    ResponseEnded,
    ResponseStarted,
)
from duplexfleet.limits import MAX_OPEN_S

# The worker enforces the limit on opening and says why. This covers a worker that says nothing.
_OPEN_DEADLINE_S = MAX_OPEN_S + 10
_MODEL_DEADLINE_S = 300


class Activity:
    """What has passed over one connection, and whether a deadline has run out."""

    def __init__(
        self,
        idle_timeout_s: float,
        slow_client_timeout_s: float,
        now: float,
        stall_timeout_s: float = math.inf,
    ) -> None:
        self.is_open = False
        self.responses: set[int] = set()  # Those whose terminal event the client is still owed.
        self._idle_timeout_s = idle_timeout_s
        self._slow_client_timeout_s = slow_client_timeout_s
        self._stall_timeout_s = stall_timeout_s
        self._traffic_at = now
        self._is_sending = False
        self._waits_for_model = False

    def received(self, now: float) -> None:
        self._traffic_at = now

    def waiting_for_model(self, is_waiting: bool, now: float) -> None:
        """The client's input is held back, or it has finished: the silence is not its doing."""
        self._waits_for_model = is_waiting
        self._traffic_at = now

    def sending(self, now: float) -> None:
        self._is_sending = True
        self._traffic_at = now

    def sent(self, now: float) -> None:
        self._is_sending = False
        self._traffic_at = now

    def note(self, event: Output) -> None:
        match event:
            case Opened():
                self.is_open = True
            case ResponseStarted(index):
                self.responses.add(index)
            case ResponseEnded(index):
                self.responses.discard(index)

    def overdue(self, now: float) -> Error | None:
        allowed_s, error = self._deadline()
        return error if now - self._traffic_at >= allowed_s else None

    def next_check_s(self, now: float) -> float:
        """How long nothing can become overdue, whatever happens meanwhile."""
        shortest_s = min(self._idle_timeout_s, self._slow_client_timeout_s, self._stall_timeout_s)
        return min(shortest_s, self._traffic_at + self._deadline()[0] - now)

    def _deadline(self) -> tuple[float, Error]:
        if self._is_sending:
            # Input counts as a sign of life: some clients upload everything before they read.
            message = f"the client read nothing for {self._slow_client_timeout_s:g} s"
            return self._slow_client_timeout_s, Error(Code.SLOW_CLIENT, message)
        if not self.is_open:
            return _OPEN_DEADLINE_S, Error(Code.WORKER_LOST, "the worker did not open the session")
        if self._waits_for_model:
            message = f"the model neither took input nor answered for {_MODEL_DEADLINE_S} s"
            return _MODEL_DEADLINE_S, Error(Code.MODEL_ERROR, message)
        if not self.responses:
            return self._idle_timeout_s, Error(Code.IDLE_TIMEOUT, "idle timeout")
        message = f"no output, and no message from the client, for {self._stall_timeout_s:g} s"
        return self._stall_timeout_s, Error(Code.STALL_TIMEOUT, message)


class MessageRate:
    """A token bucket that holds one second of messages. Past it, reading slows; nothing is lost."""

    def __init__(self, per_s: int, now: float) -> None:
        self._per_s = per_s
        self._tokens = float(per_s)
        self._counted_at = now
        self._warned = False

    def count(self, now: float) -> tuple[float, Error | None]:
        """Count one message. Return how long to pause and, once per flood, what to report."""
        refilled = self._tokens + (now - self._counted_at) * self._per_s
        if refilled >= self._per_s:
            self._warned = False
        self._tokens = min(refilled, self._per_s) - 1
        self._counted_at = now
        if self._tokens >= 0:
            return 0.0, None
        message = (
            f"over the limit of {self._per_s} messages a second; the rest are read more slowly"
        )
        warning = None if self._warned else Error(Code.RATE_LIMITED, message)
        self._warned = True
        return -self._tokens / self._per_s, warning
