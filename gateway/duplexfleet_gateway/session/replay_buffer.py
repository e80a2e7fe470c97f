"""The frames of a resumable session, numbered and kept until its client is known to have them.

No I/O here: they are stored as parts of the gateway's checkpoint.
"""

from collections import deque
from collections.abc import Iterable, Mapping

import msgspec

from duplexfleet.errors import Code, FleetError
from duplexfleet.limits import MIB
from duplexfleet_gateway.transports.base import Frame

MAX_BYTES = 8 * MIB  # This is more than can be lost in a socket's buffers.
MAX_AGE_S = 60.0  # This applies only to a client that has never acknowledged a frame.

_PART = "frame-"  # A stored name, followed by the frame's number.
_TEXT, _BINARY = b"t", b"b"  # The first byte of such a part.
_MAX_ACK_CHARS = 256


class _Ack(msgspec.Struct, tag="session.event_ack"):
    server_event_seq: int


class _KeptFrame(msgspec.Struct, gc=False):
    seq: int
    size_bytes: int
    added_at: float


def ack_in(frame: Frame) -> int | None:
    """Return the number that the frame acknowledges, or None if it is any other frame."""
    if isinstance(frame, bytes) or len(frame) > _MAX_ACK_CHARS or "session.event_ack" not in frame:
        return None
    try:
        return msgspec.json.decode(frame, type=_Ack).server_event_seq
    except msgspec.DecodeError:
        return None


def check_kept(part_names: Iterable[str], last_seq: int, client_last_seq: int) -> None:
    """Raise unless a checkpoint with these parts has every frame after `client_last_seq`."""
    if client_last_seq > last_seq:
        message = f"only {last_seq} messages have been sent, not {client_last_seq}"
        raise FleetError(Code.INVALID_SESSION_RESUME, message)
    if client_last_seq < last_seq - sum(name.startswith(_PART) for name in part_names):
        message = f"the messages after number {client_last_seq} are no longer kept"
        raise FleetError(Code.SESSION_RESUME_EXPIRED, message)


class ReplayBuffer:
    """Numbers the frames for a client, and tracks which of them the checkpoint has to include.

    The frames themselves are in the checkpoint, one part each. A frame is dropped once the client
    has acknowledged it, or it is past the bounds above. A client that asks to resume from a dropped
    frame gets a `FleetError` from `restore`.
    """

    def __init__(self) -> None:
        self.last_seq = 0
        self._kept: deque[_KeptFrame] = deque()
        self._kept_bytes = 0
        self._is_acknowledged = False
        self._changes: dict[str, bytes | None] = {}

    def add(self, frame: Frame, inputs_received: int, now: float) -> Frame:
        """Return the frame as it is to be sent. A text frame, a JSON object, gets its number as a
        field. A binary frame is unchanged, and the client counts it."""
        self.last_seq += 1
        if isinstance(frame, str):
            stamp = f'"server_event_seq":{self.last_seq},"inputs_received":{inputs_received}'
            frame = f"{frame[:-1]},{stamp}}}"
        stored = _TEXT + frame.encode() if isinstance(frame, str) else _BINARY + frame
        self._changes[f"{_PART}{self.last_seq}"] = stored
        self._keep(self.last_seq, len(stored), now)
        return frame

    def trim(self, sent_seq: int, now: float, acknowledged_seq: int = 0) -> None:
        """Drop frames that are no longer needed. An unsent frame is always kept, and the last one
        that was sent is kept whatever its size, since it is the likeliest to be lost."""
        self._is_acknowledged |= acknowledged_seq > 0
        while self._kept and (oldest := self._kept[0]).seq <= sent_seq:
            is_surplus = self._kept_bytes > MAX_BYTES and oldest.seq < sent_seq
            is_old = now - oldest.added_at > MAX_AGE_S and not self._is_acknowledged
            if not (oldest.seq <= acknowledged_seq or is_surplus or is_old):
                return
            self._kept_bytes -= self._kept.popleft().size_bytes
            self._changes[f"{_PART}{oldest.seq}"] = None

    def take_changes(self) -> dict[str, bytes | None]:
        changes, self._changes = self._changes, {}
        return changes

    def restore(
        self, parts: Mapping[str, bytes], last_seq: int, client_last_seq: int, now: float
    ) -> list[Frame]:
        """Return the frames that follow `client_last_seq`."""
        stored = {int(n.removeprefix(_PART)): p for n, p in parts.items() if n.startswith(_PART)}
        check_kept(parts, last_seq, client_last_seq)
        self.last_seq = last_seq
        for seq in sorted(stored):
            self._keep(seq, len(stored[seq]), now)
        missed = (stored[seq] for seq in range(client_last_seq + 1, last_seq + 1))
        return [part[1:].decode() if part[:1] == _TEXT else part[1:] for part in missed]

    def _keep(self, seq: int, size_bytes: int, now: float) -> None:
        self._kept.append(_KeptFrame(seq, size_bytes, now))
        self._kept_bytes += size_bytes
