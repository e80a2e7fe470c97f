"""One Redis connection that any number of tasks can share."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterable
from typing import Any

import hiredis
from redis.exceptions import NoScriptError, ReadOnlyError, ResponseError

from duplexfleet.errors import Code, FleetError
from duplexfleet.plane.keys import Keys
from duplexfleet.plane.scripts import Script
from duplexfleet.plane.server import FAILURES, TIMEOUT_S, RedisServer
from duplexfleet.settings import RedisSettings
from duplexfleet.tasks import running

log = logging.getLogger(__name__)

Argument = bytes | str | int


class RedisUnavailableError(FleetError):
    def __init__(self) -> None:
        super().__init__(Code.REDIS_UNAVAILABLE, "the fleet cannot reach Redis; try again shortly")


def as_fields(flat: Iterable[bytes]) -> dict[str, str]:
    """A reply in which names and values take turns, such as HGETALL's."""
    words = map(bytes.decode, flat)
    return dict(zip(words, words, strict=True))


class Pipe:
    """Sends all waiting commands as one pipeline, and gives each caller its own reply.

    Only `run` touches the connection. A caller that is cancelled abandons a future and nothing
    else, so its reply can never be taken for someone else's. Commands must be safe to repeat.
    """

    def __init__(self, server: RedisServer, keys: Keys) -> None:
        self._connection = server.connection()
        self.keys = keys
        self._waiting: list[tuple[bytes, asyncio.Future[Any]]] = []
        self._wake = asyncio.Event()
        self._complaint: str | None = None

    async def script(self, script: Script, *args: Argument) -> Any:
        reply = await self._submit("EVALSHA", script.sha, 0, self.keys.prefix, *args)
        if isinstance(reply, NoScriptError):
            reply = await self._submit("EVAL", script.source, 0, self.keys.prefix, *args)
        return self._checked(reply)

    async def command(self, *args: Argument) -> Any:
        return self._checked(await self._submit(*args))

    def _submit(self, *args: Argument) -> asyncio.Future[Any]:
        reply = asyncio.get_running_loop().create_future()
        command = hiredis.pack_command(args)  # type: ignore[arg-type]  # Its stub takes 1-tuples.
        self._waiting.append((command, reply))
        self._wake.set()
        return reply

    def _checked(self, reply: Any) -> Any:
        if not isinstance(reply, Exception):
            self._complaint = None
            return reply
        if self._complaint is None:  # One line for an outage, however many commands it fails.
            self._complaint = str(reply) or "no answer in time"
            log.warning("Redis failed: %s", self._complaint)
        raise RedisUnavailableError from reply

    async def run(self) -> None:
        try:
            while True:
                await self._wake.wait()
                self._wake.clear()
                batch, self._waiting = self._waiting, []
                replies = await self._exchange([command for command, _ in batch])
                for (_, future), reply in zip(batch, replies, strict=True):
                    if not future.done():
                        future.set_result(reply)
        finally:
            await self._connection.disconnect(nowait=True)

    async def _exchange(self, commands: list[bytes]) -> list[Any]:
        while True:
            reused = self._connection.is_connected
            try:
                async with asyncio.timeout(TIMEOUT_S):
                    if not reused:
                        await self._connection.connect()
                    await self._connection.send_packed_command(commands, check_health=False)
                    return [await self._read_reply() for _ in commands]
            except FAILURES as error:
                await self._connection.disconnect(nowait=True)
                # An old connection may have been cut while it lay idle; a new one has no excuse.
                if not reused or isinstance(error, TimeoutError):
                    return [error] * len(commands)

    async def _read_reply(self) -> Any:
        try:
            return await self._connection.read_response()
        except ReadOnlyError:
            raise  # The server is a replica now: connect again to find the primary.
        except ResponseError as error:
            return error


@contextlib.asynccontextmanager
async def open_pipe(settings: RedisSettings) -> AsyncIterator[Pipe]:
    """For a tool that looks at a fleet without joining it."""
    server = RedisServer(settings.redis_address)
    try:
        await server.check()
        pipe = Pipe(server, Keys(settings.redis_prefix))
        async with running(pipe.run()):
            yield pipe
    finally:
        await server.close()
