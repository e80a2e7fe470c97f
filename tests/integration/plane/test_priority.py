"""Commands of low priority, which share a connection with the renewals of leases."""

import asyncio

from duplexfleet.plane.redis.connection import open_connection


async def test_a_command_overtakes_all_but_one_pipeline_of_low_priority(fleet):
    async with open_connection(fleet.settings) as control:
        low, counter = control.low_priority(), control.keys.prefix + "count"
        await control.command("PING")
        crowd = [asyncio.create_task(low.command("INCR", counter)) for _ in range(1000)]
        await asyncio.sleep(0)
        overtaken_by = int(await control.command("GET", counter) or 0)
        assert await asyncio.gather(*crowd) == list(range(1, 1001))
        assert overtaken_by <= 64
