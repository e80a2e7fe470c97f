"""The plane's inner parts, for the tests of the Redis contract."""

import asyncio
import contextlib
import types
from concurrent.futures import ThreadPoolExecutor

import redis

from duplexfleet.plane.channel.channel import Channel
from duplexfleet.plane.channel.lease import GATEWAY_SIDE, worker_side
from duplexfleet.plane.channel.link import Link
from duplexfleet.plane.redis.keys import CONTROL, Keys, partition_of
from duplexfleet.plane.redis.remote_calls import RemoteCalls
from duplexfleet.plane.redis.scripts import Updates
from duplexfleet_workers.runtime.settings import WorkerSettings
from tests.support.processes import key_in

_THREAD = ThreadPoolExecutor(1)


@contextlib.asynccontextmanager
async def linked(fleet, **options):
    """A gateway's link and a worker's, both in this process."""
    settings = WorkerSettings(redis_url=fleet.redis_url, redis_prefix=fleet.prefix, **options)
    async with (
        Link(settings, GATEWAY_SIDE).connected() as gateway,
        Link(settings, worker_side(settings.max_unread_bytes)).connected() as worker,
    ):
        yield types.SimpleNamespace(gateway=gateway, worker=worker)


@contextlib.asynccontextmanager
async def both_sides(links, lease):
    """The gateway's channel and the worker's."""
    async with links.gateway.attach(lease) as front, links.worker.attach(lease) as back:
        yield Channel(front), Channel(back)


class _ImmediateCalls(RemoteCalls):
    async def _update(self, caller, calls, updates):
        await super()._update(caller, calls, Updates.REQUIRED)


class BlockingConnection:
    """Runs the scripts' typed wrappers on a blocking client, for hypothesis's state machines.

    On a cluster, a script's updates have all reached their shards when `call` returns.
    """

    def __init__(self, client, prefix, edit_source=lambda source: source, tag=CONTROL):
        self._client, self._prefix, self._edit_source = client, prefix, edit_source
        self._is_on_cluster = isinstance(client, redis.RedisCluster)
        self._keys = Keys(prefix, tag * self._is_on_cluster)

    def keys(self, name, identifier=""):
        return key_in(self._prefix, self._is_on_cluster, name, identifier)

    def all_keys(self, pattern="*"):
        match = f"{self._prefix}:v1:{'{*}:' * self._is_on_cluster}{pattern}"
        return list(self._client.scan_iter(match, count=10_000))

    def shard(self, tag):
        return BlockingConnection(self._client, self._prefix, self._edit_source, tag)

    def partition(self, session_id):
        return self.shard(partition_of(session_id))

    async def script(self, script, *args):
        if not (script.spans_shards and self._is_on_cluster):
            return await self.evaluate(script, args)
        return await _ImmediateCalls(self, None).run_script(self, script, args, script.updates)

    async def evaluate(self, script, args):
        declared = [self._keys("slot")] * self._is_on_cluster
        source = self._edit_source(script.source)
        return self._client.eval(source, len(declared), *declared, self._keys.prefix, *args)

    def call(self, wrapper, *args, **options):
        work = wrapper(self, *args, **options)
        if self._is_on_cluster:  # The test's own thread may have an event loop already.
            return _THREAD.submit(asyncio.run, work).result()
        try:
            work.send(None)
        except StopIteration as finished:
            return finished.value
        raise AssertionError("a wrapper waited for something other than its script")
