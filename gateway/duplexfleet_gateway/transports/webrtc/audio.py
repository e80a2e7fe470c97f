"""One call's audio, on its way between RTP and PCM."""

from collections.abc import Callable

import numpy as np

from duplexfleet_gateway.transports.webrtc.framing import Framer, OutgoingFrame
from duplexfleet_gateway.transports.webrtc.opus import (
    FRAME_TICKS,
    PCM_BYTES_PER_S,
    TICKS_PER_S,
    Decoder,
    Encoder,
    Piece,
)
from duplexfleet_gateway.transports.webrtc.reorder import MAX_WAITING_PACKETS
from duplexfleet_gateway.transports.webrtc.rtp import RtpStreams

# A frame costs Redis and the worker the same whatever its length, so packets go in pairs.
_MIN_DECODED_TICKS = 2 * FRAME_TICKS
# These keep one call's burst from delaying the others in its batch.
_MAX_DECODED_TICKS, _MAX_ENCODED_FRAMES = 10 * FRAME_TICKS, 10
_MAX_UNSENT_FRAMES = 50
_QUIET_PEAK = 500  # Of 32,768: about -36 dB, which is below speech.


class CallAudio:
    """A `CodecUser` that owns one call's RTP streams, its encoder and its decoder.

    `on_pcm` gets the client's audio, 40 ms or more at a time, and `on_packet` the RTP packets for
    the client.
    """

    def __init__(
        self,
        payload_type: int,
        now_s: float,
        on_pcm: Callable[[bytes], None],
        on_packet: Callable[[bytes], None],
        on_failure: Callable[[], None],
    ) -> None:
        self.streams = RtpStreams(payload_type, now_s)
        self.framer = Framer(now_s)
        self._on_pcm = on_pcm
        self._on_packet = on_packet
        self._on_failure = on_failure
        self._decoder, self._encoder = Decoder(), Encoder()
        self._ready: list[Piece] = []
        # From `collect` until `deliver`, these four belong to the codec thread.
        self._to_decode: list[Piece] = []
        self._to_encode: list[OutgoingFrame] = []
        self._decoded = b""
        self._encoded: list[bytes] = []

    @property
    def has_room(self) -> bool:
        return len(self.framer.frames) < _MAX_UNSENT_FRAMES

    @property
    def is_all_sent(self) -> bool:
        return not (self.framer.frames or self._to_encode)

    def collect(self, now_s: float) -> bool:
        # While a backlog is decoded, newer packets stay in the reorder buffer, which is bounded.
        if len(self._ready) < MAX_WAITING_PACKETS:
            self._ready += self.streams.received.take(now_s)
        count = ticks = 0
        while count < len(self._ready) and ticks < _MAX_DECODED_TICKS:
            ticks += self._ready[count].ticks
            count += 1
        if ticks >= _MIN_DECODED_TICKS:
            self._to_decode, self._ready = self._ready[:count], self._ready[count:]
        self.framer.add_trailing_silence(now_s)
        if frames := self.framer.frames:
            self._to_encode = [
                frames.popleft() for _ in range(min(len(frames), _MAX_ENCODED_FRAMES))
            ]
        return bool(self._to_decode or self._to_encode)

    def convert(self) -> None:
        self._encoded = [self._encoder.encode(frame.pcm) for frame in self._to_encode]
        self._decoded = self._decoder.decode(self._to_decode) if self._to_decode else b""

    def deliver(self, now_s: float) -> None:
        frames, self._to_encode, self._to_decode = self._to_encode, [], []
        for frame, payload in zip(frames, self._encoded, strict=True):
            self._on_packet(self.streams.write(payload, frame.at_ticks, frame.follows_pause))
        if pcm := self._decoded:
            # A model that runs in real time would keep any extra audio as delay for the rest of
            # the call. So it is taken out of the caller's next pauses.
            received, ticks = self.streams.received, len(pcm) * TICKS_PER_S // PCM_BYTES_PER_S
            if received.ahead_ticks(now_s) >= ticks and _is_quiet(pcm):
                received.take_back(ticks)
            else:
                self._on_pcm(pcm)

    def fail(self) -> None:
        self._to_decode, self._to_encode = [], []
        self._on_failure()


def _is_quiet(pcm: bytes) -> bool:
    samples = np.frombuffer(pcm, "<i2")
    return bool(samples.max() < _QUIET_PEAK and samples.min() > -_QUIET_PEAK)
