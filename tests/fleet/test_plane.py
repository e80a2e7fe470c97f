"""The Redis contract itself, with both ends of a session in this process."""

import asyncio
import contextlib
import random
import types

from duplexfleet import envelope
from duplexfleet.events import Audio, Delta, Text
from duplexfleet.plane import registry, scripts
from duplexfleet.plane.admission import Request, admit
from duplexfleet.plane.leases import GATEWAY_SIDE
from duplexfleet.plane.link import Link
from duplexfleet.plane.pipe import open_pipe
from duplexfleet.plane.writer import Write
from duplexfleet_workers.runtime.settings import WorkerSettings
from duplexfleet_workers.runtime.worker import worker_side
from tests.support.waiting import eventually

ADVERT = registry.Advert("kind", "model", 500, True, registry.Details())
(ENTRY,) = envelope.pack(Text("entry"))


@contextlib.asynccontextmanager
async def linked(fleet):
    settings = WorkerSettings(redis_url=fleet.redis_url, redis_prefix=fleet.prefix)
    async with (
        Link(settings, GATEWAY_SIDE).connected() as gateway,
        Link(settings, worker_side(settings)).connected() as worker,
    ):
        yield types.SimpleNamespace(gateway=gateway, worker=worker)


async def place(links, name="name"):
    await registry.advertise(links.worker, ADVERT, [])
    return await admit(links.gateway, Request(name, "model"))


@contextlib.asynccontextmanager
async def session(links, name="name"):
    lease = await place(links, name)
    async with links.gateway.attach(lease) as front, links.worker.attach(lease) as back:
        yield front, back


async def append(link, side, lease, seq, fence=None):
    fence = fence or lease.fence
    write = Write(seq, [(seq, ENTRY)]).arguments()
    holder = side, link.process_id, lease.session, fence
    refused = await link.control.script(scripts.APPEND, *holder, *write)
    return not refused


async def test_a_repeated_write_is_stored_once_and_a_stale_fence_never(fleet):
    async with linked(fleet) as links:
        lease = await place(links)
        assert [await append(links.worker, "worker", lease, seq) for seq in (1, 1, 2, 1)] == [
            True
        ] * 4
        fleet.redis.client.hincrby(links.worker.keys("session", lease.session), "worker_fence")
        assert not await append(links.worker, "worker", lease, 3)
        assert await append(links.worker, "worker", lease, 3, fence=lease.fence + 1)
        stored = fleet.redis.client.xrange(links.worker.keys("output", lease.session))
    assert [entry_id for entry_id, _ in stored] == [b"1-0", b"2-0", b"3-0"]


async def test_a_lapsed_lease_is_not_honoured_until_it_is_asserted_again(fleet):
    async with linked(fleet) as links:
        lease = await place(links)
        fleet.redis.client.hset(links.worker.keys("session", lease.session), "worker_until", 1)
        assert not await append(links.worker, "worker", lease, 1)
        assert fleet.keys("session:*:out") == []
        async with links.gateway.attach(lease) as front, links.worker.attach(lease) as back:
            back.post(Delta(1, Text("late")))
            assert await front.receive() == Delta(1, Text("late"))


async def test_late_input_creates_no_state_and_every_key_expires(fleet):
    async with linked(fleet) as links:
        async with session(links) as (front, back):
            back.post(Delta(1, Text("output")))
            await front.receive()
        assert not await append(links.gateway, "gateway", front.lease, 1)
        assert fleet.keys("session:*:in") == []
        for key in fleet.keys("*"):
            limit_ms = 7 * 86_400_000 if key.endswith((":models", ":kinds")) else 60_000
            assert 0 < fleet.redis.client.pttl(key) <= limit_ms, key
        fleet.redis.client.delete(*fleet.keys())  # As when they have expired.
        for side, link in vars(links).items():
            holder, claim = (side, link.process_id), (front.lease.session, 1)
            assert not await append(link, side, front.lease, 1)
            await link.control.script(scripts.SYNC, *holder, 3000, *claim, 1, 0, 0, 0)
            await link.control.script(scripts.LEAVE, *holder, *claim, 1, 60_000)
        assert fleet.keys() == []


async def test_a_live_sessions_keys_are_kept_and_its_streams_trimmed(fleet):
    client = fleet.redis.client
    async with linked(fleet) as links, session(links) as (front, back):
        for number in range(500):
            front.post(Text(str(number)))
            assert await back.receive() == Text(str(number))
        stream = links.worker.keys("input", back.lease.session)
        client.pexpire(stream, 20_000)
        client.hset(links.worker.keys("session", back.lease.session), "kept_until", 0)
        await eventually(lambda: client.pttl(stream) > 30_000 and client.xlen(stream) == 32)


async def test_entries_that_redis_lost_are_written_again(fleet):
    async with linked(fleet) as links, session(links) as (front, back):
        back.keep_checkpoints(None)  # So it needs them all.
        front.post(Text("one"))
        await back.receive()
        key = links.worker.keys("session", back.lease.session)
        fleet.redis.client.hset(key, "gateway_wrote", 0)
        fleet.redis.client.delete(f"{key}:in")
        front.post(Text("two"))
        assert await back.receive() == Text("two")
        assert fleet.redis.client.xlen(f"{key}:in") == 2


async def test_a_large_entry_publishes_only_its_id(fleet):
    async with linked(fleet) as links, session(links) as (front, back):
        with contextlib.closing(fleet.redis.client.pubsub()) as tap:
            tap.subscribe(links.gateway.keys("doorbell", links.gateway.process_id))
            tap.get_message(timeout=10)
            back.post(Delta(1, Audio(bytes(50_000))))
            assert await front.receive() == Delta(1, Audio(bytes(50_000)))
            assert len(tap.get_message(timeout=10)["data"]) < 100


async def test_connections_do_not_grow_with_sessions(disposable_fleet):
    async with linked(disposable_fleet) as links, contextlib.AsyncExitStack() as stack:
        for number in range(200):
            front, back = await stack.enter_async_context(session(links, f"s{number}"))
            front.post(Audio(bytes(100_000)))
            back.post(Delta(1, await back.receive()))
            await front.receive()
        assert len(disposable_fleet.redis.client.client_list()) == 4 + 4 + 1  # And the test's.


async def test_a_thousand_reads_cancelled_at_random_never_get_anothers_data(fleet):
    chance, outcomes = random.Random(0), []
    for number in range(50):
        fleet.redis.client.set(f"{fleet.prefix}:{number}", str(number) * 5000, ex=60)

    async def reader(pipe, number):
        for _ in range(40):
            read = asyncio.create_task(pipe.command("GET", f"{fleet.prefix}:{number}"))
            if chance.random() < 0.6:
                for _ in range(chance.randrange(1, 5)):
                    await asyncio.sleep(0)
                read.cancel()
            await asyncio.wait([read])
            outcomes.append(
                None if read.cancelled() else read.result() == str(number).encode() * 5000
            )

    async with open_pipe(fleet.settings) as pipe:
        await asyncio.gather(*(reader(pipe, number) for number in range(50)))
    assert outcomes.count(None) >= 1000
    assert set(outcomes) == {None, True}


async def test_a_backlog_that_nobody_will_read_is_deleted_at_once(fleet):
    async with linked(fleet) as links, session(links) as (front, back):
        for _ in range(200):
            front.post(Text("unread"))
            back.post(Delta(1, Text("unread")))
        await asyncio.gather(front.flush(), back.flush())
    streams = fleet.keys("session:*:in") + fleet.keys("session:*:out")
    assert list(map(fleet.redis.client.xlen, streams)) == [32, 32]
