"""One stream of a caller's audio: brought to 16 kHz, scored for speech, and kept while needed."""

import numpy as np
from msgspec import Struct, field

from duplexfleet.conversation import Setup
from duplexfleet.formats import PCM_16K, AudioFormat
from duplexfleet.media import audio
from duplexfleet_workers.models.resampling import MovableResampler, Tail
from duplexfleet_workers.models.voice.hearing.turns import Finding, Segmenter
from duplexfleet_workers.models.voice.hearing.vad import RATE_HZ, Vad, VadState
from duplexfleet_workers.runtime.session import Session

MAX_RECORDED_BYTES = 120 * RATE_HZ * PCM_16K.frame_bytes


class Tape(Struct):
    """The newest audio, as 16 kHz PCM. Positions count samples."""

    start: int = 0
    pcm: bytearray = field(default_factory=bytearray)

    @property
    def end(self) -> int:
        return self.start + len(self.pcm) // 2

    def between(self, start: int, end: int) -> bytes:
        return bytes(self.pcm[2 * max(start - self.start, 0) : 2 * max(end - self.start, 0)])

    def erase_before(self, position: int) -> None:
        erased = max(position - self.start, (len(self.pcm) - MAX_RECORDED_BYTES) // 2, 0)
        del self.pcm[: 2 * erased]
        self.start += erased


class EarState(Struct):
    segmenter: Segmenter = field(default_factory=Segmenter)
    vad: VadState = field(default_factory=VadState)
    tape: Tape = field(default_factory=Tape)
    tail: Tail = Tail()


class Ear:
    def __init__(self, session: Session, vad: Vad) -> None:
        self._session = session
        self._vad = vad
        self.restore(EarState())

    async def hear(self, data: bytes, setup: Setup, is_last: bool = False) -> list[Finding]:
        """With `is_last`, nothing is held back for the audio that follows."""
        state = self.state
        pcm, scores, state.vad = await self._session.run_blocking(
            self._analyse, data, setup.input_format, is_last
        )
        state.tail = self._resampler.tail
        state.tape.pcm += pcm
        return [finding for score in scores for finding in state.segmenter.step(score, setup)]

    def checkpoint(self, needed_from: int) -> tuple[EarState, bytes]:
        """The tape's audio comes apart, since it only grows while the rest changes."""
        state, tape = self.state, self.state.tape
        start = max(needed_from, tape.start)
        stored = EarState(state.segmenter, state.vad, Tape(start), state.tail)
        return stored, tape.between(start, tape.end)

    def restore(self, state: EarState) -> None:
        self.state = state
        self._resampler = MovableResampler(RATE_HZ, state.tail)

    def _analyse(
        self, data: bytes, layout: AudioFormat, is_last: bool
    ) -> tuple[bytes, list[float], VadState]:
        samples = self._resampler.feed(audio.decode(data, layout), layout.rate_hz)
        if is_last:
            samples = np.concatenate([samples, self._resampler.drain()])
        return audio.encode(samples, PCM_16K), *self._vad.score(samples, self.state.vad)
