"""The pool that arq uses, when Redis gets a new primary."""

import asyncio

from redis.asyncio import Redis

from duplexfleet.plane.redis.connection import open_connection


async def test_a_switch_renews_each_connection_and_cuts_no_command(fleet):
    async with open_connection(fleet.settings) as connection:
        server, key = connection.server, connection.keys("slot")
        async with Redis.from_pool(server.pool(max_connections=2)) as client:
            waiting = asyncio.create_task(client.blpop([key]))
            first_id = await client.client_id()
            assert await client.client_id() == first_id
            server.switch_primary()
            assert await client.client_id() != first_id
            await client.rpush(key, "answer")
            assert (await waiting)[1] == b"answer"
