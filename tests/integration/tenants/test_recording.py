"""What Redis keeps of a session: nothing unless asked, and then within bounds."""

from tests.support.waiting import eventually
from tests.support.wire import dial, spoken


async def test_recordings_are_bounded_in_size_and_number_and_outlast_their_streams(fleet_on_each):
    fleet = fleet_on_each
    fleet.worker("echo", "--retention", 0, wait=False)
    bounds = "--max-recordings", 2, "--max-recording-bytes", 4096, "--retention", 0
    plain, recording = fleet.gateway("--retention", 0), fleet.gateway("--record", *bounds)
    await eventually(plain.models)
    client = fleet.redis.client

    def recorded():
        sessions = (key.removesuffix(":recording") for key in fleet.keys("session:*:recording"))
        return sorted(client.hget(session, "name").decode() for session in sessions)

    async def say(gateway, name, text="hello"):
        async with dial(gateway, model="echo", session_id=name) as wire:
            await wire.say(text)
            assert spoken(await wire.finish()) == text
        await eventually(lambda: not fleet.keys("session:*:in"))

    await say(plain, "unrecorded")
    assert fleet.keys("session:*") == []
    await say(recording, "first")
    await say(recording, "long", "words " * 10_000)
    assert recorded() == ["first", "long"]
    for key in fleet.keys("session:*"):
        assert (client.memory_usage(key) < 16_000, 3000 < client.ttl(key) <= 3600) == (True, True)
    async with dial(recording, model="echo", session_id="open"):
        assert recorded() == ["long", "open"]
        async with dial(recording, model="echo"), dial(recording, model="echo", session_id="late"):
            assert (len(recorded()), "late" in recorded()) == (2, False)
