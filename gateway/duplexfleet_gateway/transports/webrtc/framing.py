"""Cutting the audio for a client into frames, each with its place in time. No I/O."""

from collections import deque
from typing import NamedTuple

from duplexfleet_gateway.transports.webrtc.opus import (
    FRAME_BYTES,
    FRAME_S,
    FRAME_TICKS,
    PCM_BYTES_PER_S,
)

PAUSE_S = 0.1  # Audio that comes less late than this continues what came before it.
# The encoder and some receivers hold the last audio back until more comes, and would play it at the
# start of the next answer. So a little silence follows each run of audio.
TRAILING_FRAMES = 5


class OutgoingFrame(NamedTuple):
    pcm: bytes
    at_ticks: int  # From the start of the call.
    follows_pause: bool


class Framer:
    """Takes PCM as it is to be played. Timestamps run on through a pause, as RTP requires."""

    def __init__(self, now_s: float) -> None:
        self.frames: deque[OutgoingFrame] = deque()
        self._started_at_s = now_s
        self._next_index = 0
        self._unfinished = b""
        self._is_paused = True
        self._trailing_left = 0

    def add(self, pcm: bytes, now_s: float) -> None:
        if pcm:
            self._append(pcm, now_s)
            self._trailing_left = TRAILING_FRAMES

    def add_trailing_silence(self, now_s: float) -> None:
        """Call this often. It adds a frame whenever one is due."""
        wait_s = PAUSE_S if self._trailing_left == TRAILING_FRAMES else 0
        if self._trailing_left and self._late_s(now_s) > wait_s:
            self._finish_frame()
            self._append(bytes(FRAME_BYTES), now_s)
            self._trailing_left -= 1

    def _late_s(self, now_s: float) -> float:
        added_s = self._next_index * FRAME_S + len(self._unfinished) / PCM_BYTES_PER_S
        return now_s - self._started_at_s - added_s

    def _append(self, pcm: bytes, now_s: float) -> None:
        if self._late_s(now_s) > PAUSE_S:
            self._finish_frame()
            self._is_paused = True
        if self._is_paused:
            self._next_index = max(self._next_index, int((now_s - self._started_at_s) / FRAME_S))
        pcm = self._unfinished + pcm
        whole_bytes = len(pcm) - len(pcm) % FRAME_BYTES
        for start in range(0, whole_bytes, FRAME_BYTES):
            self._queue(pcm[start : start + FRAME_BYTES])
        self._unfinished = pcm[whole_bytes:]

    def _finish_frame(self) -> None:
        if self._unfinished:
            self._queue(self._unfinished.ljust(FRAME_BYTES, b"\0"))
            self._unfinished = b""

    def _queue(self, pcm: bytes) -> None:
        self.frames.append(OutgoingFrame(pcm, self._next_index * FRAME_TICKS, self._is_paused))
        self._next_index += 1
        self._is_paused = False
