"""The Redis contract itself, with both ends of a session in this process."""

import asyncio
import contextlib
import random

from duplexfleet.events import Audio, Delta, Text
from duplexfleet.plane.admission.admit import SessionRequest, admit
from duplexfleet.plane.admission.scripts import advertise
from duplexfleet.plane.admission.status import WorkerDetails, WorkerStatus
from duplexfleet.plane.channel import envelope, scripts
from duplexfleet.plane.channel.buffers import Inbox
from duplexfleet.plane.channel.lease import Lease
from duplexfleet.plane.channel.writer import Write
from duplexfleet.plane.redis.connection import open_connection
from tests.support.plane import both_sides, linked
from tests.support.waiting import eventually

STATUS = WorkerStatus("kind", "model", 500, True, WorkerDetails())
(ENTRY,) = envelope.pack(Text("entry"))


async def admitted(links, name="name"):
    worker = links.worker
    await advertise(
        worker.control, worker.owner, STATUS, lease_ms=worker.lease_ms, owned_sessions=0
    )
    return await admit(links.gateway, SessionRequest(name, "model"))


@contextlib.asynccontextmanager
async def session(links, name="name"):
    async with both_sides(links, await admitted(links, name)) as channels:
        yield channels


async def append(link, lease, seq, fence=None):
    write = Lease(lease.session_id, fence or lease.fence), Write(seq, [(seq, ENTRY)])
    return not await scripts.append(link.control, link.owner, [write])


async def test_a_repeated_write_is_stored_once_and_a_stale_fence_never(fleet):
    async with linked(fleet) as links:
        lease = await admitted(links)
        assert [await append(links.worker, lease, seq) for seq in (1, 1, 2, 1)] == [True] * 4
        fleet.redis.client.hincrby(fleet.key("session", lease.session_id), "worker_fence")
        assert not await append(links.worker, lease, 3)
        assert await append(links.worker, lease, 3, fence=lease.fence + 1)
        stored = fleet.redis.client.xrange(fleet.key("output", lease.session_id))
    assert [entry_id for entry_id, _ in stored] == [b"1-0", b"2-0", b"3-0"]


async def test_a_lapsed_lease_is_not_honoured_until_it_is_reacquired(fleet):
    async with linked(fleet) as links:
        lease = await admitted(links)
        fleet.redis.client.hset(fleet.key("session", lease.session_id), "worker_until", 1)
        assert not await append(links.worker, lease, 1)
        assert fleet.keys("session:*:out") == []
        async with both_sides(links, lease) as (front, back):
            back.post(Delta(1, Text("late")))
            assert await front.receive() == Delta(1, Text("late"))


async def test_late_input_creates_no_state_and_every_key_expires(fleet):
    async with linked(fleet) as links:
        async with session(links) as (front, back):
            back.post(Delta(1, Text("output")))
            await front.receive()
        assert not await append(links.gateway, front.lease, 1)
        assert fleet.keys("session:*:in") == []
        for key in fleet.keys("*"):
            limit_ms = 7 * 86_400_000 if key.endswith((":models", ":kinds")) else 60_000
            assert 0 < fleet.redis.client.pttl(key) <= limit_ms, key
        fleet.redis.client.delete(*fleet.keys())  # As when they have expired.
        for link in (links.gateway, links.worker):
            assert not await append(link, front.lease, 1)
            claim = scripts.LeaseClaim(front.lease.session_id, fence=1, done_seq=1)
            await scripts.sync(link.control, link.owner, 3000, 6000, [claim])
            await scripts.leave(
                link.control, link.owner, front.lease, closes=True, retention_ms=60_000
            )
        assert fleet.keys() == []


async def test_a_live_sessions_keys_are_kept_and_its_streams_trimmed(fleet):
    client = fleet.redis.client
    async with linked(fleet) as links, session(links) as (front, back):
        for number in range(500):
            front.post(Text(str(number)))
            assert await back.receive() == Text(str(number))
        stream = fleet.key("input", back.lease.session_id)
        client.pexpire(stream, 20_000)
        client.hset(fleet.key("session", back.lease.session_id), "kept_until", 0)
        await eventually(lambda: client.pttl(stream) > 30_000 and client.xlen(stream) == 32)


async def test_entries_that_redis_lost_are_written_again(fleet):
    async with linked(fleet) as links, session(links) as (front, back):
        back.checkpointer.retain_input()  # With no checkpoint, the worker needs every entry.
        front.post(Text("one"))
        await back.receive()
        key = fleet.key("session", back.lease.session_id)
        fleet.redis.client.hset(key, "gateway_wrote", 0)
        fleet.redis.client.delete(f"{key}:in")
        front.post(Text("two"))
        assert await back.receive() == Text("two")
        assert fleet.redis.client.xlen(f"{key}:in") == 2


async def test_a_large_entry_publishes_only_its_id(fleet):
    async with linked(fleet) as links, session(links) as (front, back):
        partition = links.gateway.control.partition(front.lease.session_id)
        channel = partition.keys("notifications", links.gateway.owner.process_id)
        server = fleet.redis.owner(partition.tag) if fleet.is_on_cluster else fleet.redis
        with contextlib.closing(server.client.pubsub()) as tap:
            (tap.ssubscribe if fleet.is_on_cluster else tap.subscribe)(channel)
            tap.get_message(timeout=10)
            back.post(Delta(1, Audio(bytes(50_000))))
            assert await front.receive() == Delta(1, Audio(bytes(50_000)))
            assert len(tap.get_message(timeout=10)["data"]) < 100


async def test_entries_arrive_by_pub_sub_alone(fleet, monkeypatch):
    async with linked(fleet) as links, session(links) as (front, back):
        partition = links.worker.control.partition(back.lease.session_id)
        channel = partition.keys("entries", links.worker.owner.process_id)
        count = "SHARDNUMSUB" if fleet.is_on_cluster else "NUMSUB"
        while not (await partition.command("PUBSUB", count, channel))[1]:
            pass
        monkeypatch.setattr(Inbox, "wants_fetch", False)
        events = [Audio(bytes([size % 256]) * size) for size in (1, 4000, 0, 20_000, 7)]
        for event in events:
            front.post(event)
        assert [await back.receive() for _ in events] == events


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
        fleet.redis.client.set(fleet.key("secret", str(number)), str(number) * 5000, ex=60)

    async def reader(connection, number):
        for _ in range(60):
            read = asyncio.create_task(connection.command("GET", fleet.key("secret", str(number))))
            if chance.random() < 0.6:
                for _ in range(chance.randrange(1, 5)):
                    await asyncio.sleep(0)
                read.cancel()
            await asyncio.wait([read])
            outcomes.append(
                None if read.cancelled() else read.result() == str(number).encode() * 5000
            )

    async with open_connection(fleet.settings) as connection:
        await asyncio.gather(*(reader(connection, number) for number in range(50)))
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
