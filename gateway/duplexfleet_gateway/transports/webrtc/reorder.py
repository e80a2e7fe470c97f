"""Putting a client's audio packets in order, and accounting for the time between them. No I/O."""

from dataclasses import dataclass
from typing import NamedTuple

from duplexfleet_gateway.transports.webrtc.opus import (
    FRAME_TICKS,
    SHORTEST_FRAME_TICKS,
    TICKS_PER_S,
    Piece,
    packet_ticks,
)

REORDER_WAIT_S = 0.08
SILENCE_AFTER_S = 0.25
MAX_WAITING_PACKETS = 128

_MAX_GAP_TICKS = TICKS_PER_S  # The clock fills longer pauses, so a larger jump is not real time.
# After a stall of the gateway itself, packets may be waiting unread. Small steps give them time.
_MAX_FILL_TICKS = 4 * FRAME_TICKS
# A tiny packet can stand for much audio, so a sender is held to a little more than real time.
_MAX_SPEED, _MAX_BURST_TICKS = 1.5, 5 * TICKS_PER_S
_MAX_COUNTED_LOSS = 3000  # A larger jump is a sender that renumbered its packets (RFC 3550, A.1).


@dataclass
class Counts:
    """What has happened to a stream since its counts were last taken."""

    received: int = 0
    lost: int = 0  # Given up on. If one still comes, it also counts as late.
    late: int = 0
    concealed_s: float = 0.0
    dropped_s: float = 0.0


class _Waiting(NamedTuple):
    timestamp: int
    payload: bytes
    arrived_at_s: float


class ReorderBuffer:
    """Turns one client's RTP packets into an unbroken run of pieces.

    A model listens, and not a loudspeaker, so a packet that is in order is passed on at once. Only
    those behind a missing one wait, for at most `REORDER_WAIT_S`, and then all go together. So no
    delay is left over from a loss.

    Turn detection counts time in audio. If packets stop, silence therefore follows the clock, and
    is set against the gap in the timestamps when they return. If there is no such gap, the packets
    were only held up. They are passed on all the same, and `take_back` removes the extra time.
    """

    def __init__(self) -> None:
        self.counts = Counts()
        self._source: int | None = None
        self._waiting: dict[int, _Waiting] = {}  # By sequence number, with its wraps counted.
        self._next_number = 0
        self._next_timestamp: int | None = None
        self._started_at_s = self._heard_at_s = 0.0
        self._passed_ticks = 0
        self._filled_ticks = 0  # Silence by the clock since the last packet.
        self._extra_ticks = 0  # Such silence that no gap has accounted for.
        self._allowed_ticks, self._allowed_at_s = float(_MAX_BURST_TICKS), 0.0

    def add(self, source: int, number: int, timestamp: int, payload: bytes, now_s: float) -> None:
        if source != self._source:
            if self._source is None:
                self._started_at_s = self._heard_at_s = self._allowed_at_s = now_s
            self._source, self._next_number, self._next_timestamp = source, number, None
            self._waiting.clear()
        self.counts.received += 1
        ahead = _signed(number - self._next_number, bits=16)
        if ahead < 0:
            self.counts.late += 1
        elif len(self._waiting) < MAX_WAITING_PACKETS:
            self._waiting.setdefault(self._next_number + ahead, _Waiting(timestamp, payload, now_s))

    def take(self, now_s: float) -> list[Piece]:
        """Return the audio that is ready. Call it often, whether or not packets arrive."""
        pieces: list[Piece] = []
        while waiting := self._waiting:
            number = self._next_number
            if number not in waiting:
                if now_s - min(each.arrived_at_s for each in waiting.values()) < REORDER_WAIT_S:
                    return pieces
                number = min(waiting)
            pieces += self._release(number, now_s)
        if not pieces and self._source is not None:
            quiet_ticks = int((now_s - self._heard_at_s - SILENCE_AFTER_S) * TICKS_PER_S)
            ticks = min(quiet_ticks - self._filled_ticks, _MAX_FILL_TICKS)
            if ticks >= FRAME_TICKS:
                pieces.append(Piece(ticks - ticks % FRAME_TICKS))
                self._filled_ticks += pieces[0].ticks
                self._passed_ticks += pieces[0].ticks
        return pieces

    def ahead_ticks(self, now_s: float) -> int:
        """How far the audio is ahead of the clock because silence stood in for delayed packets."""
        elapsed_ticks = int((now_s - self._started_at_s) * TICKS_PER_S)
        return min(self._extra_ticks, self._passed_ticks - elapsed_ticks)

    def take_back(self, ticks: int) -> None:
        """Note that so much of what was taken has been left out."""
        self._extra_ticks -= ticks
        self._passed_ticks -= ticks

    def _release(self, number: int, now_s: float) -> list[Piece]:
        timestamp, payload, _ = self._waiting.pop(number)
        missing, self._next_number = number - self._next_number, number + 1
        if missing <= _MAX_COUNTED_LOSS:
            self.counts.lost += missing
        if not (ticks := packet_ticks(payload)):
            return []
        gap_ticks = 0
        if self._next_timestamp is not None:
            gap_ticks = max(_signed(timestamp - self._next_timestamp, bits=32), 0)
        self._extra_ticks += max(self._filled_ticks - gap_ticks, 0)
        gap_ticks = min(max(gap_ticks - self._filled_ticks, 0), _MAX_GAP_TICKS)
        gap_ticks -= gap_ticks % SHORTEST_FRAME_TICKS
        is_lost = missing > 0 and not self._filled_ticks
        self._next_timestamp, self._heard_at_s, self._filled_ticks = timestamp + ticks, now_s, 0
        if not self._is_allowed(gap_ticks + ticks, now_s):
            self.counts.dropped_s += ticks / TICKS_PER_S
            return []
        self._passed_ticks += gap_ticks + ticks
        if is_lost:
            self.counts.concealed_s += gap_ticks / TICKS_PER_S
        gap = [Piece(gap_ticks, is_lost=is_lost)] if gap_ticks else []
        return [*gap, Piece(ticks, payload)]

    def _is_allowed(self, ticks: int, now_s: float) -> bool:
        earned_ticks = (now_s - self._allowed_at_s) * _MAX_SPEED * TICKS_PER_S
        self._allowed_ticks = min(self._allowed_ticks + earned_ticks, _MAX_BURST_TICKS)
        self._allowed_at_s = now_s
        if ticks > self._allowed_ticks:
            return False
        self._allowed_ticks -= ticks
        return True


def _signed(difference: int, bits: int) -> int:
    """The difference between two counters that wrap around."""
    half = 1 << (bits - 1)
    return (difference + half) % (2 * half) - half
