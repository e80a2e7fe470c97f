"""The parts of the WebRTC benchmarks that need no fleet."""

import numpy as np

from duplexfleet.media import audio
from duplexfleet.media.formats import PCM_24K
from duplexfleet_bench.webrtc import opus
from duplexfleet_bench.webrtc.opus import PACKET_TICKS, HeardPacket


def test_heard_packets_are_decoded_where_their_timestamps_say():
    tone = 0.3 * np.sin(np.arange(24_000, dtype=np.float32) / 10)
    packets = opus.encode(audio.encode(tone, PCM_24K))
    heard = [HeardPacket(0, n * PACKET_TICKS, payload) for n, payload in enumerate(packets)]
    del heard[20:30]

    samples = opus.decode([*reversed(heard), heard[3]])

    levels = samples.reshape(len(packets), 480).std(axis=1)
    assert min(levels[2:19].min(), levels[35:49].min()) > 0.15
    assert levels[21:29].max() < 0.001
