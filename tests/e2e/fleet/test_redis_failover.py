"""A new primary, while the old one lives on and keeps its connections."""

import asyncio

from redis.exceptions import ConnectionError as RedisConnectionError

from tests.support.counting import counting
from tests.support.in_process import InProcessFleet
from tests.support.jobs import Jobs
from tests.support.proxy import redis_proxy
from tests.support.redis_setups import with_replica, with_sentinel
from tests.support.waiting import eventually, until
from tests.support.wire import b64, dial


def subscribers(redis, fleet):
    try:
        return len(redis.client.pubsub_channels(f"{fleet.prefix}:*:entries"))
    except RedisConnectionError:
        return None  # Sentinel closes every connection to the replica that it promotes.


async def test_every_connection_follows_an_address_that_has_moved(tmp_path):
    with with_replica(tmp_path) as (old, new), InProcessFleet(old, tmp_path) as fleet:
        async with redis_proxy(old) as address:
            fleet.redis_url = address.url
            workers = await asyncio.to_thread(fleet.workers, 2, "echo")
            gateway, _idle = [await asyncio.to_thread(fleet.gateway) for _ in range(2)]
            await asyncio.to_thread(fleet.runner)
            async with counting(gateway) as resumable, counting(gateway, resume=False):
                new.client.replicaof("NO", "ONE")
                address.target_port, fleet.redis = new.port, new
                old.client.replicaof("127.0.0.1", new.port)
                await eventually(lambda: subscribers(new, fleet) == 5)
                await resumable.goes_on()
                assert subscribers(old, fleet) == 0
                # A connection that is idle is made again only when it is next used.
                await eventually(lambda: all(int(c["idle"]) > 1 for c in fleets_clients(old)))
                assert {r["worker_fence"] for r in fleet.sessions().values()} == {"1"}
                # A move reads on every connection, so it shows that none has stayed behind.
                old.client.replicaof("NO", "ONE")
                old.client.flushall()
                await asyncio.to_thread(fleet.command, "drain", workers[0].id)
                await resumable.goes_on()
                assert {r["worker"] for r in fleet.sessions().values()} == {workers[1].id}


def fleets_clients(redis):
    return [c for c in redis.client.client_list(_type="normal") if c["cmd"] != "client|list"]


async def test_a_planned_sentinel_switch_is_followed_before_the_old_primary_is_demoted(tmp_path):
    with with_sentinel(tmp_path) as (old, new, sentinel), InProcessFleet(old, tmp_path) as fleet:
        fleet.redis_url = f"redis+sentinel://127.0.0.1:{sentinel.port}/fleet"
        fleet.workers(2, "echo")
        gateway = fleet.gateway()
        # Sentinel can then never demote it, so nothing but Sentinel's word shows the switch.
        old.client.execute_command("ACL", "SETUSER", "default", "-slaveof", "-replicaof")
        until(lambda: [r["flags"] for r in sentinel.client.sentinel_slaves("fleet")] == ["slave"])
        async with counting(gateway) as resumable, counting(gateway, resume=False):
            await eventually(
                lambda: sentinel.client.sentinel_slaves("fleet")[0]["master-link-status"] == "ok"
            )
            sentinel.client.execute_command("SENTINEL", "FAILOVER", "fleet")
            await eventually(lambda: subscribers(new, fleet) == 3)
            fleet.redis = new
            await resumable.goes_on()
            with Jobs(gateway) as http:
                minted = http.post("realtime/client_secrets", json={})
            assert (minted.status_code, len(fleet.keys("secret:*"))) == (200, 1)
            assert {r["worker_fence"] for r in fleet.sessions().values()} == {"1"}
        assert (old.client.info()["role"], subscribers(old, fleet)) == ("master", 0)


async def test_a_replica_gets_each_frame_once(tmp_path):
    with with_replica(tmp_path) as (primary, _), InProcessFleet(primary, tmp_path) as fleet:
        fleet.worker("echo")
        async with dial(fleet.gateway(), model="echo") as wire:
            before = primary.client.info()["master_repl_offset"]
            for _ in range(100):
                await wire.append("audio", b64(bytes(20_000)))
                await wire.until("response.delta")
            replicated_bytes = primary.client.info()["master_repl_offset"] - before
    assert 1 < replicated_bytes / (2 * 100 * 20_000) < 1.2
