"""Only a few processes watch for crashes at a time."""

import contextlib

from duplexfleet.plane.admission.scripts import advertise
from duplexfleet.plane.admission.status import WorkerDetails, WorkerStatus
from duplexfleet.plane.channel.lease import GATEWAY_SIDE
from duplexfleet.plane.channel.link import Link
from duplexfleet.plane.failover import crashes
from duplexfleet.plane.failover.scripts import watch_workers
from duplexfleet.process.settings import PlaneSettings
from duplexfleet.process.tasks import running
from tests.support.waiting import eventually

STATUS = WorkerStatus("kind", "model", 1, True, WorkerDetails())


@contextlib.asynccontextmanager
async def subscribed(fleet):
    settings = PlaneSettings(redis_url=fleet.redis_url, redis_prefix=fleet.prefix, lease_ttl_s=0.5)
    async with Link(settings, GATEWAY_SIDE).connected() as link:
        await link.should_advertise.wait()
        yield link


async def is_watcher(link, lease_ms=50_000, max_watchers=1):
    terms = {"lease_ms": lease_ms, "max_watchers": max_watchers}
    return await watch_workers(link.control, link.owner.process_id, **terms) is not None


async def test_a_place_is_kept_until_its_watcher_is_unsubscribed_or_its_lease_lapses(fleet):
    async with subscribed(fleet) as second, subscribed(fleet) as third:
        async with subscribed(fleet) as first:
            answers = [await is_watcher(link) for link in (first, second, first)]
            assert answers == [True, False, True]
        await eventually(lambda: is_watcher(second, lease_ms=1))
        await eventually(lambda: is_watcher(third))
        assert not await is_watcher(second)


async def test_a_process_that_gets_a_place_notices_a_crash(fleet, monkeypatch):
    monkeypatch.setattr(crashes, "MAX_WATCHERS", 1)
    client, listings = fleet.redis.client, []

    async def noting(*args, **terms):
        listings.append(await watch_workers(*args, **terms))
        return listings[-1]

    monkeypatch.setattr(crashes.scripts, "watch_workers", noting)
    async with subscribed(fleet) as later, contextlib.AsyncExitStack() as doomed:
        worker = await doomed.enter_async_context(subscribed(fleet))
        await advertise(worker.control, worker.owner, STATUS, lease_ms=50_000, owned_sessions=0)
        async with contextlib.AsyncExitStack() as earlier:
            assert await is_watcher(await earlier.enter_async_context(subscribed(fleet)))
            async with running(crashes.expire_dead_workers(later)):
                await eventually(lambda: listings)
                assert not any(listings)
                await earlier.aclose()
                await eventually(lambda: any(listings))
                await doomed.aclose()
                await eventually(lambda: client.zcard(fleet.key("workers")) == 0)
