"""Winning back the delay that a stall has left in a call whose model never stops speaking."""

import math

import numpy as np

from duplexfleet.media import audio
from duplexfleet.media.formats import AudioFormat
from duplexfleet_gateway.dialects.playout import FRAME_MS

_WINDOW_S = 5.0
_KEPT_S = 0.04  # Audio may come this much later than the latest so far, and still be in time.
_QUIET_PEAK = 0.015  # About -36 dB, which is below speech.


class SpareDelay:
    """Shortens a model's pauses by as much as its audio has been waiting for no purpose.

    Such a model makes audio no faster than it is played. After a stall, everything that follows
    would therefore wait behind the backlog for the rest of the call. Some waiting is useful, since
    it covers uneven arrivals, so only what even the latest arrival in a window had is spare.
    """

    def __init__(self, audio_format: AudioFormat) -> None:
        self._format = audio_format
        self._frame_bytes = audio_format.rate_hz * FRAME_MS // 1000 * audio_format.frame_bytes
        self._window_ends_at = -math.inf
        self._least_wait_s = math.inf
        self._spare_s = 0.0

    def shorten(self, frames: bytes, wait_s: float, now: float) -> bytes:
        """Return what is to be played of new frames, which have `wait_s` of audio ahead of them."""
        self._least_wait_s = min(self._least_wait_s, wait_s)
        self._spare_s = min(self._spare_s, wait_s - _KEPT_S)
        if now >= self._window_ends_at:
            self._spare_s = self._least_wait_s - _KEPT_S
            self._window_ends_at, self._least_wait_s = now + _WINDOW_S, math.inf
        count = min(int(self._spare_s * 1000 / FRAME_MS), len(frames) // self._frame_bytes)
        if count <= 0 or np.abs(audio.decode(frames, self._format)).max() >= _QUIET_PEAK:
            return frames
        self._spare_s -= count * FRAME_MS / 1000
        self._least_wait_s -= count * FRAME_MS / 1000
        return frames[count * self._frame_bytes :]
