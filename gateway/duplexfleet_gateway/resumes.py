"""Handing a session from one connection to the next, on this gateway or another."""

import asyncio
from collections.abc import Coroutine, Iterable, Mapping
from dataclasses import dataclass
from time import monotonic
from typing import Any

from duplexfleet.errors import Code
from duplexfleet.events import Error
from duplexfleet.plane.handover import Handover
from duplexfleet.plane.leases import ChannelEndedError
from duplexfleet.plane.pipe import RedisUnavailableError
from duplexfleet.tasks import first_of, wait_up_to
from duplexfleet_gateway.connection import ClientGoneError, Connection
from duplexfleet_gateway.dialects.base import Resumption
from duplexfleet_gateway.dialects.fields import as_json, whole_number
from duplexfleet_gateway.relay import LAST_WORDS_S, SHUTTING_DOWN, GatewayChannel, Relay

_MOVE_CLOSE = 1012, "resume"
_REPLACED_CLOSE = 4409, Code.SESSION_REPLACED
# A client that was told to move may come back here, if there is no other gateway or the load
# balancer has not noticed yet. It is waited for this long, and then left alone for as long.
_MOVE_S = 5.0


def resumption_in(query: Mapping[str, str]) -> Resumption | None:
    if "resume_token" not in query:
        return None
    last_seq, attempt = (
        whole_number(query.get(name, default), name, Code.INVALID_SESSION_RESUME)
        for name, default in (("last_seq", ""), ("resume_attempt", "0"))
    )
    return Resumption(query["resume_token"], last_seq, attempt)


async def inherit(handover: Handover) -> dict[str, bytes]:
    """Return the last gateway's checkpoint. Its side of the session is ours from then on."""
    try:
        parts = await handover.load()
        await handover.take_up()
    except ChannelEndedError:  # Redis has forgotten it, or another connection was quicker.
        raise RedisUnavailableError from None
    return parts


@dataclass(frozen=True)
class ResumableCall:
    """When its connection ends, the session is held for the next, unless it is certainly over."""

    connection: Connection
    relay: Relay
    channel: GatewayChannel
    draining: asyncio.Event
    stop: asyncio.Event

    async def run(self, work: Iterable[Coroutine[Any, Any, Error | None]]) -> Error:
        """Return the error with which this gateway ends the session for good.

        In any other case the client has left, or has been seen off: raise `ClientGoneError`.
        """
        connection, channel = self.connection, self.channel
        channel.leaves_for_good = False
        try:
            error = await first_of(*work, self._time_to_move())
        except ClientGoneError:
            channel.leaves_for_good = await connection.has_parted()
            await self._store()
            raise
        if error is None or self.relay.exchange.outcome is not None:
            await self._store()  # The worker has ended it, but the end may not arrive.
            await self.relay.close(error, admitted=True)
            channel.leaves_for_good = await connection.has_parted()
        elif error.code == Code.SESSION_REPLACED:
            await _briefly(connection.send(as_json({"type": "session.replaced"})))
            await _briefly(connection.close(*_REPLACED_CLOSE))
        elif error.code in (Code.SHUTTING_DOWN, Code.SLOW_CLIENT):
            await self._store()
            await _briefly(connection.close(*_MOVE_CLOSE))
            if self.draining.is_set():
                await first_of(wait_up_to(channel.ended, _MOVE_S), self.stop.wait())
        else:
            channel.leaves_for_good = True
            return error
        raise ClientGoneError

    async def _store(self) -> None:
        """Leave Redis with all that the next gateway needs."""
        if not self.channel.leaves_for_good:
            self.channel.save()
            await first_of(self.channel.flush(), self._last_moment())

    async def _last_moment(self) -> None:
        await self.stop.wait()
        await asyncio.sleep(LAST_WORDS_S / 2)

    async def _time_to_move(self) -> Error:
        stays_until = monotonic() + _MOVE_S * self.draining.is_set()
        await self.draining.wait()
        await asyncio.sleep(stays_until - monotonic())
        return SHUTTING_DOWN


async def _briefly(sending: Coroutine[Any, Any, None]) -> None:
    await first_of(sending, asyncio.sleep(LAST_WORDS_S / 2))
