"""A gateway's part in a worker's loss: finding the session another while the socket stays open."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from time import monotonic

from duplexfleet.errors import Code
from duplexfleet.events import Error, Input, Output
from duplexfleet.plane.channel import Channel
from duplexfleet.plane.handover import Handover, Placing
from duplexfleet.plane.leases import Ending
from duplexfleet.plane.pipe import RedisUnavailableError

log = logging.getLogger(__name__)

ENDINGS = {
    Ending.PEER_LEFT: Error(Code.WORKER_LOST, "the worker that served this session was lost"),
    Ending.LEASE_LOST: Error(Code.REDIS_UNAVAILABLE, "the session's lease could not be renewed"),
    Ending.REPLACED: Error(
        Code.SESSION_REPLACED, "the session has been resumed on another connection"
    ),
}

_RETRY_S = 0.25
_GUILTY = Error(
    Code.SESSION_CRASHED,
    "the session's worker was lost, and so were the two on which it was tried again",
)


async def recover(
    channel: Channel[Input, Output],
    handover: Handover,
    timeout_s: float,
    on_failover: Callable[[], None] = lambda: None,
) -> Error:
    """Returns only when the session cannot go on."""
    while True:
        await channel.peer_missing.wait()
        give_up_at = monotonic() + timeout_s
        while channel.peer_missing.is_set():
            with contextlib.suppress(RedisUnavailableError):
                match placing := await handover.name_heir():
                    case Placing.GUILTY:
                        return _GUILTY
                    case Placing.PLACED:
                        log.info("session %s: its worker is lost; moving it", channel.lease.session)
                        on_failover()
                        give_up_at = max(give_up_at, monotonic() + _RETRY_S)
                    case Placing.UNDER_WAY:
                        give_up_at += _RETRY_S
                    case _ if monotonic() >= give_up_at:
                        return _lost(placing, timeout_s)
            await asyncio.sleep(_RETRY_S)


def _lost(placing: Placing, timeout_s: float) -> Error:
    cause = "Redis has lost its checkpoint"
    if placing is Placing.NO_SLOT:
        cause = f"no other had a free slot within {timeout_s:g} s"
    return Error(Code.WORKER_LOST, f"the worker that served this session was lost, and {cause}")
