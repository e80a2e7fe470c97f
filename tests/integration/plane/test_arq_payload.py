"""Our Lua queues a job without calling arq, so these tests hold it to what arq itself writes."""

import asyncio
import contextlib
from datetime import UTC, datetime

import msgspec
import pytest
from arq import ArqRedis
from arq.constants import job_key_prefix
from arq.jobs import deserialize_result, serialize_result

from duplexfleet import json
from duplexfleet.plane.jobs import AttemptOutcome, JobLimits, JobStore
from duplexfleet.plane.jobs.formats import Render
from duplexfleet.plane.jobs.queues import SERIALIZERS
from duplexfleet.plane.redis.keys import CONTROL
from duplexfleet.plane.tenants.credentials import OPERATOR

HOUR_MS = 3_600_000
# What commit 8e173e9 gives to arq. Its runners may share a fleet with ours.
HANDED_ON = {
    "job_serializer": msgspec.json.Encoder(enc_hook=repr).encode,
    "job_deserializer": msgspec.json.decode,
}


@pytest.fixture
async def store(fleet):
    async with JobStore(fleet.settings).connected() as store:
        yield store


async def queued(store, attempt):
    """A job that waits for its attempt of this number."""
    async with store.draft(OPERATOR, JobLimits(10**6, 10**6, HOUR_MS, HOUR_MS)) as draft:
        job = await draft.submit(Render("a"), "video")
    for earlier in range(1, attempt):
        claim = store.claim(job.id)
        await claim.take(earlier, HOUR_MS)
        await claim.end_attempt(AttemptOutcome.RETURNED, None, max_tries=1)
    return await store.find(job.id)


def only_entry(fleet, queue):
    """Remove what arq has of the one job in `queue`, and return it."""
    client = fleet.redis.client
    ((arq_id, score),) = client.zpopmin(queue, 2)
    key = job_key_prefix + arq_id.decode()
    assert client.pttl(key) > 0
    return arq_id.decode(), score, client.getdel(key)


@pytest.mark.parametrize("attempt", [1, 2])
@pytest.mark.parametrize("serializers", [SERIALIZERS, HANDED_ON], ids=["ours", "released"])
async def test_lua_writes_the_queue_entry_and_payload_that_arq_would(
    fleet, store, monkeypatch, serializers, attempt
):
    job = await queued(store, attempt)
    (queue,) = fleet.keys("job-queue:*")
    arq_id, score, payload = only_entry(fleet, queue)
    assert arq_id == f"{fleet.key('job', job.id)}:{attempt}"
    enqueued_at_ms = json.decode(payload)["et"]
    assert job.created_at <= enqueued_at_ms < job.created_at + HOUR_MS

    monkeypatch.setattr("arq.connections.timestamp_ms", lambda: enqueued_at_ms)
    # Our score is the job's place in seconds, which arq reads as a time in milliseconds.
    due = datetime.fromtimestamp(job.created_at / 1000 / 1000, UTC)
    options = {"_job_id": arq_id, "_queue_name": queue, "_defer_until": due, "_expires": 60}
    server = fleet.redis.owner(CONTROL) if fleet.is_on_cluster else fleet.redis
    arq = ArqRedis(host="127.0.0.1", port=server.port, **serializers)
    async with contextlib.aclosing(arq):
        await arq.enqueue_job("run", job.id, attempt, **options)
    arqs_id, arqs_score, arqs_payload = only_entry(fleet, queue)

    assert arq_id == arqs_id
    assert score == pytest.approx(arqs_score, abs=1)  # arq's is a whole number, and ours is not.
    # Lua writes an object's fields in no fixed order, so the texts themselves may differ.
    decode = serializers["job_deserializer"]
    assert decode(payload) == decode(arqs_payload)


@pytest.mark.parametrize("result", [None, TimeoutError("slow"), asyncio.CancelledError()])
def test_a_result_is_written_as_the_last_release_writes_it(result, caplog):
    call = "run", ("job_1", 1), {}, 1, 1000, result is None, result, 1001, 1002, "ref", "q", "id"
    ours = serialize_result(*call, serializer=SERIALIZERS["job_serializer"])
    assert ours == serialize_result(*call, serializer=HANDED_ON["job_serializer"])
    read = deserialize_result(ours, deserializer=SERIALIZERS["job_deserializer"])
    assert read.result == (None if result is None else repr(result))
    assert caplog.records == []  # arq logs a serializer's failure, and writes something else.
