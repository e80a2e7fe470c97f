"""Carrying a script's calls to a cluster's other shards. `lua/lib/shards.lua` is the other half.

A shard is the keys under one hash tag: control, or one partition. A script can touch only one. It
hands back what it wants done on the others, as *questions*, whose answers it needs before it can
finish, and as *updates*, which have no answer. Without a cluster none of this is used.
"""

import asyncio
import contextlib
import itertools
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from duplexfleet.plane.redis.errors import RedisUnavailableError
from duplexfleet.plane.redis.scripts import Argument, Script, Updates
from duplexfleet.process.tasks import Spawner

CALL = Script("redis", "call")

# A shard that is away must not hold up a script on another, so a question waits only this long.
_QUESTION_TIMEOUT_S = 1.0
_NO_ANSWER = b""
_MAX_ROUNDS = 64
_CALLS_PER_COMMAND = 128
_RETRY_PAUSE_S = 0.1
# Whatever an update frees also expires by itself, within this time. So it is not tried for longer.
_UPDATE_LIFE_S = 30.0


class Shard(Protocol):
    def shard(self, tag: str) -> "Shard": ...

    def note_failure(self) -> None: ...

    async def evaluate(self, script: Script, args: Sequence[Argument]) -> Any: ...


class _Call(NamedTuple):
    tag: bytes
    name: bytes  # Of a Lua function. In a question, a colon and a session's id follow.
    packed_arguments: bytes


class _QueuedUpdate(NamedTuple):
    call: _Call
    expires_at: float
    tried: asyncio.Event


class RemoteCalls:
    """Runs scripts that span shards. It owns the updates that have yet to reach their shards.

    Those reach each shard in the order in which this object learnt of them, so a reservation that
    this process has freed is never taken again by its own earlier renewal.
    """

    def __init__(self, connection: Shard, tasks: Spawner) -> None:
        self._connection, self._tasks = connection, tasks
        self._queues: dict[bytes, deque[_QueuedUpdate]] = {}

    async def run_script(
        self,
        shard: Shard,
        script: Script,
        args: Sequence[Argument],
        updates: Updates,
        question_timeout_s: float = _QUESTION_TIMEOUT_S,
    ) -> Any:
        """Run it again from its start, with the answers so far, until it has no more questions."""
        answers: list[Argument] = []
        for _ in range(_MAX_ROUNDS):
            reply = await shard.evaluate(script, [*args, *answers, len(answers) // 2])
            questions, wanted_updates, result = reply
            await self._update(shard, [_Call(*row) for row in wanted_updates], updates)
            if not questions:
                return result
            by_shard = _by_shard(_Call(*row) for row in questions)
            asked = (self._ask(shard, calls, question_timeout_s) for calls in by_shard)
            for answered in await asyncio.gather(*asked):
                answers += answered
        raise RedisUnavailableError

    async def _call(
        self,
        caller: Shard,
        calls: Sequence[_Call],
        updates: Updates,
        question_timeout_s: float = _QUESTION_TIMEOUT_S,
    ) -> list[bytes]:
        """The calls are all for one shard, and go there at the priority of `caller`."""
        args = [word for call in calls for word in (call.name, call.packed_arguments)]
        shard = caller.shard(calls[0].tag.decode())
        results: list[bytes] = await self.run_script(shard, CALL, args, updates, question_timeout_s)
        return results

    async def _ask(self, caller: Shard, calls: Sequence[_Call], timeout_s: float) -> list[Argument]:
        results = [_NO_ANSWER] * len(calls)
        try:
            async with asyncio.timeout(timeout_s):
                # If it has questions of its own, it must have time to go on without their answers.
                results = await self._call(caller, calls, Updates.IN_BACKGROUND, timeout_s / 4)
        except TimeoutError:
            caller.shard(calls[0].tag.decode()).note_failure()
        except RedisUnavailableError:
            pass
        pairs = zip((call.name for call in calls), results, strict=True)
        return [word for pair in pairs for word in pair]

    async def _update(self, caller: Shard, calls: Sequence[_Call], updates: Updates) -> None:
        if updates is Updates.REQUIRED:
            for batch in _by_shard(calls):
                await self._call(caller, batch, updates)
            return
        queued = list(map(self._enqueue, calls))
        if updates is Updates.TRIED_FIRST:
            for update in queued:
                await update.tried.wait()

    def _enqueue(self, call: _Call) -> _QueuedUpdate:
        if call.tag not in self._queues:
            self._queues[call.tag] = deque()
            self._tasks.spawn(lambda: self._deliver(call.tag))
        update = _QueuedUpdate(call, time.monotonic() + _UPDATE_LIFE_S, asyncio.Event())
        self._queues[call.tag].append(update)
        return update

    async def _deliver(self, tag: bytes) -> None:
        queue = self._queues[tag]
        while queue:
            batch = [update.call for update in itertools.islice(queue, _CALLS_PER_COMMAND)]
            try:
                await self._call(self._connection, batch, Updates.IN_BACKGROUND)
            except RedisUnavailableError as error:
                if error.is_about_data:
                    await self._deliver_singly(batch)
                else:
                    await self._wait_for_retry(queue)
                    continue
            for _ in batch:
                queue.popleft().tried.set()
        del self._queues[tag]

    async def _deliver_singly(self, calls: Sequence[_Call]) -> None:
        """An update that fails on damaged keys is dropped, or it would hold up all the others."""
        for call in calls:
            with contextlib.suppress(RedisUnavailableError):
                await self._call(self._connection, [call], Updates.IN_BACKGROUND)

    async def _wait_for_retry(self, queue: deque[_QueuedUpdate]) -> None:
        for update in itertools.takewhile(lambda u: not u.tried.is_set(), reversed(queue)):
            update.tried.set()
        while queue and queue[0].expires_at < time.monotonic():
            queue.popleft()
        await asyncio.sleep(_RETRY_PAUSE_S)


def _by_shard(calls: Iterable[_Call]) -> list[list[_Call]]:
    shards = defaultdict(list)
    for call in calls:
        shards[call.tag].append(call)
    return list(shards.values())
