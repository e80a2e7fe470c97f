"""The parts of the WebRTC benchmarks that need no fleet."""

import asyncio
import random
import socket

import numpy as np
import pytest

from duplexfleet.media import audio
from duplexfleet.media.formats import PCM_24K
from duplexfleet_bench.harness import HOST
from duplexfleet_bench.webrtc import opus
from duplexfleet_bench.webrtc.opus import PACKET_S, PACKET_TICKS, HeardPacket
from duplexfleet_bench.webrtc.relay import Impairment, LossyRelay
from duplexfleet_bench.webrtc.round_trips import LoopedSpeech, returned_seconds


def test_heard_packets_are_decoded_where_their_timestamps_say():
    tone = 0.3 * np.sin(np.arange(24_000, dtype=np.float32) / 10)
    packets = opus.encode(audio.encode(tone, PCM_24K))
    heard = [HeardPacket(0, n * PACKET_TICKS, payload) for n, payload in enumerate(packets)]
    del heard[20:30]

    samples = opus.decode([*reversed(heard), heard[3]])

    levels = samples.reshape(len(packets), 480).std(axis=1)
    assert min(levels[2:19].min(), levels[35:49].min()) > 0.15
    assert levels[21:29].max() < 0.001


def test_a_round_trip_is_found_from_the_sound_whatever_the_packets_numbers():
    speech, began_at = LoopedSpeech.from_corpus(), 100.0
    # Two seconds come back 0.2 s late. After 0.4 s of silence, the rest is 0.6 s late. The last
    # second was said too long ago to count.
    said = speech.packets(2000, 100) + [opus.SILENCE] * 20 + speech.packets(2100, 130)
    said += speech.packets(1400, 50)
    heard = [
        HeardPacket(began_at + (2000 + n) * PACKET_S + 0.2, n * PACKET_TICKS, payload)
        for n, payload in enumerate(said)
        if n % 20 != 7
    ]

    found = [second.round_trip_s for second in returned_seconds(heard, speech, began_at)]

    assert found == [*(pytest.approx(s, abs=0.002) for s in (0.2, 0.2, 0.6, 0.6, 0.6)), None]


def test_an_impairment_loses_its_share_and_delays_by_up_to_twice_its_jitter():
    rng = random.Random(0)
    draws = [Impairment(0.05, 0.04).draw_delay_s(rng) for _ in range(10_000)]
    delays_s = [delay_s for delay_s in draws if delay_s is not None]

    assert len(delays_s) == pytest.approx(9500, abs=80)
    assert np.percentile(delays_s, (0, 50, 100)) == pytest.approx((0, 0.04, 0.08), abs=0.002)


async def test_the_relay_loses_the_same_packets_each_way_for_the_same_seed():
    loop = asyncio.get_running_loop()

    async def numbers_that_pass(relay, sender, to, receiver):
        relay.set_impairment(Impairment(0.5))
        for number in range(40):
            sender.sendto(bytes([number]), to)
        while relay.packets < 40:
            await asyncio.sleep(0.001)
        passed = 40 - round(40 * relay.lost_percent / 100)
        received = [await loop.sock_recvfrom(receiver, 8) for _ in range(passed)]
        return {data[0] for data, _ in received}, received[0][1]

    async def both_ways(seed):
        with (
            socket.socket(type=socket.SOCK_DGRAM) as caller,
            socket.socket(type=socket.SOCK_DGRAM) as target,
        ):
            for end in caller, target:
                end.bind((HOST, 0))
                end.setblocking(False)
            relay = LossyRelay(target.getsockname(), seed)
            with relay.listening(HOST) as front:
                inward, upstream = await numbers_that_pass(relay, caller, front, target)
                outward, source = await numbers_that_pass(relay, target, upstream, caller)
        assert source == front
        return inward, outward

    inward, outward = await both_ways(1)

    assert 10 < len(inward) < 30
    assert 10 < len(outward) < 30
    assert inward != outward
    assert await both_ways(1) == (inward, outward) != await both_ways(2)
