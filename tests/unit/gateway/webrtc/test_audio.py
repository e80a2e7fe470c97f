"""A call's audio in both directions, on a clock that the test moves."""

import random

import av
import numpy as np
import pytest
from aiortc.rtp import RtcpPacket, RtpPacket
from hypothesis import given
from hypothesis import strategies as st

from duplexfleet.media.ogg_opus import decode_packet, new_decoder
from duplexfleet_bench.webrtc.opus import SILENCE, encode
from duplexfleet_gateway.transports.webrtc.audio import CallAudio
from duplexfleet_gateway.transports.webrtc.inbox import MAX_AUDIO_S, Inbox
from duplexfleet_gateway.transports.webrtc.opus import Decoder, Piece, packet_ticks
from duplexfleet_gateway.transports.webrtc.reorder import ReorderBuffer
from tests.support.media_server import RATE_HZ, tone

OPUS = 111
TONE = encode(tone(2))[:100]


class Call:
    """Runs a `CallAudio` as the codec thread does, in steps of 10 ms."""

    def __init__(self):
        self.now_s, self.frames, self.sent = 0.0, [], []
        self.audio = CallAudio(OPUS, 0.0, self.frames.append, self.sent.append, pytest.fail)
        self.counts = self.audio.streams.received.counts

    @property
    def samples(self):
        return np.frombuffer(b"".join(self.frames), "<i2")

    @property
    def heard_s(self):
        return len(self.samples) / RATE_HZ

    def run_until(self, end_s):
        while self.now_s < end_s - 1e-6:
            self.now_s += 0.01
            if self.audio.collect(self.now_s):
                self.audio.convert()
                self.audio.deliver(self.now_s)

    def arrive(self, at_s, number, payload, frame=None, ssrc=1):
        """Both counters wrap within a second."""
        self.run_until(at_s)
        timestamp = ((number if frame is None else frame) - 30) * 960 % 2**32
        packet = RtpPacket(OPUS, 0, (number - 20) % 2**16, timestamp, ssrc, payload)
        self.audio.streams.read(packet.serialize(), self.now_s)


def heard(arrivals, end_s):
    call = Call()
    for arrival in sorted(arrivals):
        call.arrive(*arrival)
    call.run_until(end_s)
    return call


def test_jitter_changes_no_sample():
    rng = random.Random(1)
    steady = heard([(n * 0.02, n, p) for n, p in enumerate(TONE)], 2.1)
    shaken = heard([(n and n * 0.02 + rng.uniform(0, 0.08), n, p) for n, p in enumerate(TONE)], 2.1)
    assert steady.heard_s == 2
    assert shaken.heard_s >= 1.98
    assert np.array_equal(shaken.samples, steady.samples[: len(shaken.samples)])
    assert min(map(len, shaken.frames + steady.frames)) == len(tone(0.04))


def test_a_lost_packet_is_concealed_and_is_ignored_if_it_comes_after_all():
    call = heard([(n * 0.02 + 0.3 * (n == 50), n, p) for n, p in enumerate(TONE)], 2.1)
    assert call.heard_s in (1.98, 2)  # The last packet may be waiting for a second one.
    assert call.samples[50 * 480 + 240 : 51 * 480].max() > 3000
    assert (call.counts.lost, call.counts.late, call.counts.concealed_s) == (1, 1, 0.02)


def test_delay_stays_flat_for_five_minutes_of_loss_and_jitter():
    rng, buffer, passed_s, delays_s = random.Random(2), ReorderBuffer(), 0, []
    arrivals = [(n * 0.02 + rng.uniform(0, 0.08), n) for n in range(15_000) if rng.random() > 0.05]
    arrivals.sort(reverse=True)
    for now_s in np.arange(0.01, 300, 0.01):
        while arrivals and arrivals[-1][0] <= now_s:
            at_s, number = arrivals.pop()
            buffer.add(1, number, number * 960, SILENCE, at_s)
        passed_s += sum(piece.ticks for piece in buffer.take(now_s)) / 48_000
        delays_s.append(now_s - passed_s)
    assert np.mean(delays_s[-3000:]) == pytest.approx(np.mean(delays_s[:3000]), abs=0.01)
    assert max(delays_s) < 0.3
    assert buffer.counts.late <= 2  # Those that the first packet overtook.


@pytest.mark.parametrize("every", [1, 5, 20, 150], ids=["steady", "sparse", "dtx", "muted"])
def test_time_goes_on_while_a_sender_leaves_out_its_silence(every):
    call = Call()
    for number, frame in enumerate(range(0, 301, every)):
        call.run_until(frame * 0.02)
        assert call.heard_s > call.now_s - 0.32
        call.arrive(frame * 0.02, number, SILENCE, frame)
    call.run_until(6.05)
    assert call.heard_s == pytest.approx(6.02, abs=0.021)
    assert call.counts.lost == 0


def test_speech_that_was_held_up_is_all_heard_and_leaves_no_delay():
    packets = TONE + [SILENCE] * 100
    call = heard([(max(n * 0.02, 1.5 * (n > 25)), n, p) for n, p in enumerate(packets)], 4.02)
    loud_s = 0.02 * sum(frame.max() > 3000 for frame in call.samples.reshape(-1, 480))
    assert loud_s == pytest.approx(2, abs=0.05)
    assert call.heard_s == pytest.approx(4, abs=0.06)


def test_a_sender_whose_clock_stood_still_loses_neither_speech_nor_pauses():
    packets = TONE + [SILENCE] * 50
    call = heard([(n * 0.02 + 2 * (n > 25), n, p) for n, p in enumerate(packets)], 5.02)
    assert call.heard_s == pytest.approx(3 + 2 - 0.25, abs=0.06)


def test_a_new_source_is_followed():
    call = heard(
        [(n * 0.02, n - 5000 * (n > 49), p, None, n // 50) for n, p in enumerate(TONE)], 2.1
    )
    assert call.heard_s == 2


def test_a_sender_cannot_make_much_more_audio_than_time_has_passed():
    call = heard([(n / 1000, n, SILENCE, n * 1000) for n in range(1000)], 1)
    assert call.heard_s < 7
    assert call.counts.dropped_s > 0


@given(st.binary(min_size=1, max_size=40))
def test_a_packet_lasts_as_long_as_libopus_finds_and_gives_that_much_even_if_damaged(payload):
    ticks = packet_ticks(payload)
    try:
        assert len(decode_packet(new_decoder(), payload)) == ticks
    except av.FFmpegError:
        assert 0 <= ticks <= 5760
    if ticks:
        pieces = [Piece(960, TONE[0]), Piece(ticks, payload), Piece(1080, is_lost=True)]
        assert len(Decoder().decode(pieces)) == 960 + ticks + 1080


@given(
    st.lists(
        st.tuples(
            st.integers(-3, 9) | st.integers(0, 2**16),
            st.binary(max_size=4) | st.sampled_from(TONE),
            st.integers(-3, 9) | st.integers(0, 2**32),
            st.integers(1, 2),
        ),
        max_size=12,
    ),
    st.binary(max_size=60),
)
def test_any_packets_give_bounded_audio_and_a_valid_report(packets, noise):
    call = Call()
    for at, packet in enumerate(packets):
        call.arrive(at * 0.03, *packet)
        for start in b"", b"\x80\xc8", b"\x90\x6f":
            call.audio.streams.read(start + noise, call.now_s)
    call.run_until(0.5)
    assert call.heard_s < 6.5
    assert RtcpPacket.parse(call.audio.streams.write_report(call.now_s))


def test_timestamps_run_on_through_a_pause_and_a_marker_follows_it():
    call = Call()
    for start_s in 1, 3:
        for frame in range(10):
            call.run_until(start_s + frame * 0.02 + 0.01 * (frame % 3))  # Pacing is never exact.
            call.audio.framer.add(tone(0.02), call.now_s + 0.001)
    call.run_until(3.25)
    packets = [RtpPacket.parse(packet) for packet in call.sent]
    frames = [(packet.timestamp - packets[0].timestamp) / 960 for packet in packets]
    assert frames[:10] == list(range(10))
    assert frames[15:] == list(range(100, 110))  # Five frames of silence lie between.
    assert [at for at, packet in enumerate(packets) if packet.marker] == [0, 10, 15]
    assert set(np.diff([packet.sequence_number for packet in packets])) == {1}


def test_audio_that_does_not_fill_a_frame_is_still_sent():
    call = Call()
    call.audio.framer.add(tone(0.03), 0)
    call.run_until(1)
    pieces = [Piece(960, RtpPacket.parse(packet).payload) for packet in call.sent]
    samples = np.frombuffer(Decoder().decode(pieces), "<i2")
    assert samples[560:760].max() > 5000
    assert samples[-480:].max() < 100


def test_while_nobody_receives_the_oldest_audio_is_dropped_and_no_event():
    inbox, seconds = Inbox(), [bytes([n]) * 2 * RATE_HZ for n in range(MAX_AUDIO_S + 2)]
    inbox.put_text("first")
    assert sum(map(inbox.put_audio, seconds)) == 2
    assert [inbox.take() for _ in range(MAX_AUDIO_S + 1)] == ["first", *seconds[2:]]
    assert not inbox
