"""A sideband while the processes and the Redis between it and its call are killed."""

import signal

from tests.support.echoing_voice import ECHOING
from tests.support.in_process import InProcessFleet
from tests.support.redis_setups import with_sentinel
from tests.support.sidebands import events_until, open_call, sideband_to, text_added, user_item
from tests.support.waiting import eventually
from tests.support.wire import types

ADDED = "conversation.item.added"


async def test_it_closes_when_the_calls_gateway_dies(fleet):
    fleet.worker(*ECHOING, in_process=True)
    doomed = fleet.gateway("--gateway-grace", 0)
    other = fleet.gateway(in_process=True)
    async with open_call(doomed) as call, sideband_to(other, call.id) as sideband:
        doomed.signal(signal.SIGKILL)
        assert [event["error"]["code"] for event in await sideband.rest()] == ["connection_lost"]
        assert sideband.socket.close_code == 1011
        await eventually(lambda: not fleet.keys("sideband:*"))
        async with sideband_to(other, call.id) as late:
            assert late.greeting["error"]["code"] == "call_not_found"
    # The dead gateway could not delete the call's own keys.
    assert all(fleet.redis.client.pttl(key) != -1 for key in fleet.keys("session:*"))


async def test_events_arrive_once_through_a_failover_that_loses_the_sidebands_keys(tmp_path):
    with (
        with_sentinel(tmp_path) as (primary, _, sentinel),
        InProcessFleet(primary, tmp_path) as fleet,
    ):
        fleet.redis_url = f"redis+sentinel://127.0.0.1:{sentinel.port}/fleet"
        fleet.worker(*ECHOING)
        own, other = fleet.gateway(), fleet.gateway()
        sentinel.wait_for_line(r"\+slave")
        async with open_call(own) as call:
            primary.client.execute_command("ACL", "SETUSER", "default", "-psync", "-sync")
            primary.client.client_kill_filter(_type="slave")
            async with sideband_to(other, call.id) as sideband:
                await sideband.send("conversation.item.create", item=user_item("before"))
                assert text_added(await sideband.until(ADDED)) == "before"
                primary.popen.kill()
                await sideband.send("conversation.item.create", item=user_item("during"))
                assert text_added(await sideband.until(ADDED)) == "during"
                await sideband.send("conversation.item.create", item=user_item("after"))
                assert text_added(await sideband.until(ADDED)) == "after"
                texts = [text_added(await events_until(call, ADDED)) for _ in range(3)]
                assert texts == ["before", "during", "after"]
                assert "error" not in types(call.events)
