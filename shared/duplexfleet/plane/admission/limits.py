"""The limits that an operator changes while the fleet runs."""

import asyncio
import contextlib
from collections.abc import Mapping

from duplexfleet.plane.admission import scripts
from duplexfleet.plane.redis.connection import PipelinedConnection, RedisUnavailableError, as_fields

_ANNOUNCE_EVERY_S = 2.0
_ANNOUNCEMENT_TTL_MS = 6000


class RuntimeLimits:
    """Limits by name. Each replaces the gateways' own flag, and stops only new sessions."""

    MAX_SESSIONS = "max_sessions"
    MAX_WAITING = "max_waiting"
    MODEL_PREFIX = "model:"  # It is followed by a model's id, or by a kind for each of its models.

    def __init__(self, connection: PipelinedConnection) -> None:
        self._connection = connection

    @property
    def _key(self) -> str:
        return self._connection.keys("limits")

    async def read(self) -> dict[str, int]:
        stored = as_fields(await self._connection.command("HGETALL", self._key))
        return {name: int(stored[name]) for name in sorted(stored)}

    async def change(self, changes: Mapping[str, int | None]) -> None:
        """`None` takes a limit away, so that the gateways' own flag applies again."""
        for name, limit in changes.items():
            if limit is None:
                await self._connection.command("HDEL", self._key, name)
            else:
                await self._connection.command("HSET", self._key, name, limit)

    async def announce_flag(self, max_sessions: int | None) -> None:
        """Keep a gateway's --max-sessions in Redis while it runs, so that `top` knows of it too."""
        while max_sessions:
            with contextlib.suppress(RedisUnavailableError):
                await scripts.announce_limit(self._connection, max_sessions, _ANNOUNCEMENT_TTL_MS)
            await asyncio.sleep(_ANNOUNCE_EVERY_S)
