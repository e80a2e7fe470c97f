"""A session's timeline, read from Redis once or followed to the session's end."""

import asyncio
import math
from collections.abc import AsyncIterator
from time import monotonic

from duplexfleet.plane.onlooker import Onlooker
from duplexfleet.plane.pipe import Pipe, RedisUnavailableError
from duplexfleet.plane.sessions import SessionInfo, read_session
from duplexfleet.timeline import Line, Timeline

_POLL_S = 0.1  # A stream keeps 32 entries behind its reader, so up to 320 a second are all seen.
_OUTAGE_S = 30.0
_SETTLING_S = 6.0  # After an outage, both sides have this long to tell Redis of the session again.


class TimelineReader:
    def __init__(self, pipe: Pipe, session: SessionInfo) -> None:
        self.session = session  # As it was last seen.
        self._pipe = pipe
        self._onlooker = Onlooker(pipe, session.id)
        self._timeline = Timeline(session.opened_at_ms)

    async def lines(self) -> AsyncIterator[list[Line]]:
        """Those up to `session` that have not been given yet, some at a time."""
        async for moments in self._onlooker.news(self.session):
            if moments:
                yield list(map(self._timeline.add, moments))

    async def follow(self) -> AsyncIterator[list[Line]]:
        """Until the session has closed. Like the session, it outlasts an outage of Redis."""
        reached_at, failed_at = monotonic(), -math.inf
        while True:
            try:
                if latest := await read_session(self._pipe, self.session.id):
                    self.session = latest
                    async for lines in self.lines():
                        yield lines
            except RedisUnavailableError:
                if (failed_at := monotonic()) - reached_at > _OUTAGE_S:
                    raise
            else:
                reached_at = monotonic()
                is_gone = latest is None or latest.state == "lost"
                if self.session.state == "closed" or (
                    is_gone and reached_at - failed_at > _SETTLING_S
                ):
                    return
            await asyncio.sleep(_POLL_S)
