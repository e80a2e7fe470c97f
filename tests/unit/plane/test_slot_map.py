"""Which node a process asks for the slot map."""

from duplexfleet.plane.redis.cluster import SlotMap


async def asked_after_start(primaries, processes=50):
    share, asked = 16_384 // primaries, []
    ranges = [[n * share, (n + 1) * share - 1, [b"node", n]] for n in range(primaries)]

    async def ask(address):
        asked.append(address)
        return ranges

    for _ in range(processes):
        slot_map = SlotMap([("node", 0)], ask, lambda: None)
        for _ in range(3):
            await slot_map.refresh()
    assert asked[1::3] == asked[2::3]
    return set(asked[1::3])


async def test_a_large_clusters_processes_do_not_all_ask_one_node():
    assert len(await asked_after_start(primaries=64)) > 10
    assert await asked_after_start(primaries=4) == {("node", 0)}
