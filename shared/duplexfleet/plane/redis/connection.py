"""A connection to the fleet's Redis that any number of tasks can share."""

import asyncio
import contextlib
import copy
import logging
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any, Self

import hiredis
from redis.exceptions import NoScriptError, ResponseError

from duplexfleet.plane.redis.cluster import Address
from duplexfleet.plane.redis.errors import RedisUnavailableError
from duplexfleet.plane.redis.keys import CONTROL, Keys, partition_of
from duplexfleet.plane.redis.pipeline import Pipeline
from duplexfleet.plane.redis.protocol import SlotUnavailableError, parse_info
from duplexfleet.plane.redis.remote_calls import RemoteCalls
from duplexfleet.plane.redis.scripts import Argument, Script
from duplexfleet.plane.redis.server import RedisServer
from duplexfleet.plane.redis.startup import checked
from duplexfleet.process.settings import RedisSettings
from duplexfleet.process.tasks import Spawner, running

__all__ = [
    "Argument",
    "PipelinedConnection",
    "RedisUnavailableError",
    "as_fields",
    "open_connection",
]

log = logging.getLogger(__name__)


def as_fields(flat: Iterable[bytes]) -> dict[str, str]:
    """A reply in which names and values alternate, such as HGETALL's."""
    words = map(bytes.decode, flat)
    return dict(zip(words, words, strict=True))


class PipelinedConnection:
    """Runs commands and scripts on control's keys or, through `partition`, on a session's.

    While `run` runs, it owns a `Pipeline` to each primary that it has needed. Without a cluster
    that is one, and control and all sessions are one shard, whose tag is empty. The views that
    `partition`, `shard` and `low_priority` return share those pipelines, and are not to be run.

    A command that Redis refuses, or does not answer in time, raises `RedisUnavailableError`, and
    may or may not have run. It may also run twice. So every command must be safe to repeat.
    """

    def __init__(self, server: RedisServer, keys: Keys) -> None:
        self.server = server
        self._fleet_keys = keys
        self._tag = CONTROL
        self._is_low_priority = False
        self._tasks = Spawner()
        self._pipelines: dict[Address | None, Pipeline] = {}
        self._remote_calls = RemoteCalls(self, self._tasks)
        self._failing_tags: set[str] = set()

    @property
    def tag(self) -> str:
        """It is right only once the server has been checked, which shows if it is a cluster."""
        return self._tag if self.server.cluster else ""

    @property
    def keys(self) -> Keys:
        return self._fleet_keys.tagged(self.tag)

    def partition(self, session_id: str) -> Self:
        return self.shard(partition_of(session_id)) if self.server.cluster else self

    def shard(self, tag: str) -> Self:
        view = copy.copy(self)
        view._tag = tag
        return view

    def low_priority(self) -> Self:
        """Its commands go in order, behind the others, so that even many hardly delay those."""
        view = copy.copy(self)
        view._is_low_priority = True
        return view

    async def run(self) -> None:
        await self._tasks.run()

    async def script(self, script: Script, *args: Argument) -> Any:
        if not (script.spans_shards and self.server.cluster):
            return await self.evaluate(script, args)
        return await self._remote_calls.run_script(self, script, args, script.updates)

    def post_script(self, script: Script, *args: Argument) -> None:
        """Have a script run before any later command, and ignore its reply, even an error."""
        assert not script.spans_shards
        self._submit(("EVAL", script.source, *self._script_keys(), *args)).cancel()

    async def command(self, *args: Argument) -> Any:
        return self._checked(await self._send(args))

    async def info(self, *command: str) -> dict[str, str]:
        """The fields of INFO, or of another `command` that answers in its form."""
        return parse_info(await self.command(*command or ("INFO",)))

    async def commands(self, commands: Iterable[tuple[Argument, ...]]) -> list[Any]:
        """Send several together, without the cost of a task for each."""
        replies = [self._submit(args) for args in commands]
        return [self._checked(await reply) for reply in replies]

    async def evaluate(self, script: Script, args: Sequence[Argument]) -> Any:
        """Run a script once, on this shard alone. Others use `script`."""
        reply = await self._send(("EVALSHA", script.sha, *self._script_keys(), *args))
        if isinstance(reply, NoScriptError):
            reply = await self._send(("EVAL", script.source, *self._script_keys(), *args))
        return self._checked(reply)

    def note_failure(self) -> None:
        """On a cluster: look for a new primary of this shard, and keep new sessions off it."""
        if cluster := self.server.cluster:
            cluster.on_failure(cluster.owner(self._tag))

    def _script_keys(self) -> tuple[Argument, ...]:
        """The keys that a script declares, after their count, and then its first argument.

        On a cluster it declares one key that never exists. While a slot moves, a node refuses any
        command for a key that it lacks. So a script never starts on a shard whose keys are split
        between two nodes, where it could fail half done.
        """
        keys = self.keys
        return (1, keys("slot"), keys.prefix) if self.server.cluster else (0, keys.prefix)

    async def _send(self, args: tuple[Argument, ...]) -> Any:
        reply = await self._submit(args)
        if isinstance(reply, SlotUnavailableError) and (cluster := self.server.cluster):
            is_redirected = cluster.follow_redirection(str(reply), cluster.owner(self._tag))
            return await self._submit(args) if is_redirected else reply
        return reply

    def _submit(self, args: tuple[Argument, ...]) -> asyncio.Future[Any]:
        address = self.server.cluster.owner(self._tag) if self.server.cluster else None
        if (pipeline := self._pipelines.get(address)) is None:
            pipeline = self._pipelines[address] = Pipeline(self.server, address)
            self._tasks.spawn(pipeline.run)
        command = hiredis.pack_command(args)  # type: ignore[arg-type]  # Its stub takes 1-tuples.
        return pipeline.submit(command, self._is_low_priority)

    def _checked(self, reply: Any) -> Any:
        if not isinstance(reply, Exception):
            self._failing_tags.discard(self._tag)
            return reply
        if not isinstance(reply, ResponseError):
            self.note_failure()
        if self._tag not in self._failing_tags:  # An outage is logged once, not for each command.
            self._failing_tags.add(self._tag)
            where = f" for {{{self._tag}}}" if self.server.cluster else ""
            log.warning("Redis failed%s: %s", where, str(reply) or "no answer in time")
        raise RedisUnavailableError from reply


@contextlib.asynccontextmanager
async def open_connection(settings: RedisSettings) -> AsyncIterator[PipelinedConnection]:
    """One connection, for as long as the block runs. Raises `SetupError` if Redis is unusable."""
    async with checked(RedisServer(settings.redis_address)) as server:
        connection = PipelinedConnection(server, Keys(settings.redis_prefix))
        async with running(connection.run()):
            yield connection
