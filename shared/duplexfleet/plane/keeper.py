"""Keeping a process's leases: renewing them, and asserting them again after an outage."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from duplexfleet.plane import scripts
from duplexfleet.plane.channel import Channel
from duplexfleet.plane.leases import Ending, Side
from duplexfleet.plane.pipe import Argument, Pipe

# A lease lasts three beats. If an outage has made a peer's lapse, we have missed one at least.
_LATE_BEATS = 1.8
_TRUSTED_LEASES = 2


class Keeper:
    def __init__(self, pipe: Pipe, side: Side, process_id: str, lease_ttl_s: float) -> None:
        self.lease_ms = round(lease_ttl_s * 1000)
        self.beat_s = min(1.0, lease_ttl_s / 3)
        self.may_renew: Callable[[], bool] = lambda: True
        self.slots = 0  # Of a worker.
        self._pipe = pipe
        self._holder = side.name, process_id

    async def sync(self, channels: Sequence[Channel[Any, Any]]) -> None:
        """Renew the leases, and learn how far each peer has written and read."""
        if not self.may_renew():
            return
        were_ours = [channel.is_ours for channel in channels]
        args = (word for channel in channels for word in _claim(channel))
        states = await self._pipe.script(scripts.SYNC, *self._holder, self.lease_ms, *args)
        for channel, was_ours, state in zip(channels, were_ours, states, strict=True):
            if not state and channel.is_ours:
                channel.doubt()
            elif not state:
                channel.end(Ending.LEASE_LOST)
            else:
                self._renewed(channel, after_a_gap=False)
                if was_ours:
                    _learn(channel, *state)

    async def reassert(self, channel: Channel[Any, Any]) -> None:
        """No write of this channel may be under way."""
        if not self.may_renew():
            return
        writer, record = channel.writer, channel.lease.record
        session, fence, *claim = _claim(channel)
        bases = writer.outbox.released_seq, writer.checkpoints.base_generation
        with writer.kept_still():
            verdict = await self._pipe.script(
                scripts.REASSERT,
                *(*self._holder, session, fence, self.lease_ms, self.slots, *claim, *bases),
                *(record.fields() if record else ()),
            )
            if verdict == b"rewrite":
                writer.rewind()
        if verdict in (b"replaced", b"lost"):
            channel.end(Ending.REPLACED if verdict == b"replaced" else Ending.LEASE_LOST)
        else:
            channel.is_in_doubt = False
            self._renewed(channel, after_a_gap=True)

    def _renewed(self, channel: Channel[Any, Any], after_a_gap: bool) -> None:
        now = time.monotonic()
        if after_a_gap or now - channel.renewed_at > _LATE_BEATS * self.beat_s:
            # What kept us from Redis has probably kept the peer away too.
            channel.trusts_peer_until = now + _TRUSTED_LEASES * self.lease_ms / 1000
            channel.peer_missing.clear()
        channel.renewed_at = now


def _claim(channel: Channel[Any, Any]) -> tuple[Argument, ...]:
    lease, writer = channel.lease, channel.writer
    confirmed = writer.outbox.stored_seq, writer.checkpoints.stored.generation
    return lease.session, lease.fence, channel.done_seq, *confirmed, channel.peer_fence


def _learn(
    channel: Channel[Any, Any], presence: bytes, wrote: int, read: int, fence: int, dismissal: bytes
) -> None:
    if dismissal:
        channel.dismiss(dismissal.decode())
    channel.peer_fence = fence
    channel.peer_wrote(wrote)
    channel.peer_read(read)
    if presence == b"left":
        channel.end(Ending.PEER_LEFT)
    elif presence == b"present":
        channel.peer_missing.clear()
    elif time.monotonic() > channel.trusts_peer_until:
        channel.peer_missing.set()
