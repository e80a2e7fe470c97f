"""One stream of a caller's audio: brought to 16 kHz, scored for speech, and kept while needed."""

from collections.abc import Iterator

from msgspec import Struct, field

from duplexfleet.conversation import Setup
from duplexfleet.formats import PCM_16K, AudioFormat
from duplexfleet.media import audio
from duplexfleet_workers.models.voice.hearing.turns import Finding, Segmenter
from duplexfleet_workers.models.voice.hearing.vad import RATE_HZ, Vad, VadState
from duplexfleet_workers.runtime.session import Session

MAX_RECORDED_BYTES = 120 * RATE_HZ * PCM_16K.frame_bytes


def seconds_of(data: bytes, layout: AudioFormat) -> Iterator[bytes]:
    """Slices of a second, so that a large upload takes turns with other callers' audio."""
    audio.check_whole(data, layout)
    size = layout.rate_hz * layout.frame_bytes
    return (data[start : start + size] for start in range(0, len(data), size))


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


class Ear:
    def __init__(self, session: Session, vad: Vad, state: EarState | None = None) -> None:
        self.state = state or EarState()
        self._session = session
        self._vad = vad
        self._rate_hz = RATE_HZ
        self._resampler = audio.Resampler(RATE_HZ, RATE_HZ)

    async def hear(self, data: bytes, setup: Setup, is_last: bool = False) -> list[Finding]:
        """With `is_last`, nothing is held back for the audio that follows."""
        state = self.state
        pcm, scores, state.vad = await self._session.run_blocking(
            self._analyse, data, setup.input_format, is_last
        )
        state.tape.pcm += pcm
        return [finding for score in scores for finding in state.segmenter.step(score, setup)]

    def checkpoint(self, setup: Setup) -> EarState:
        """Without the audio that no phrase will need."""
        segmenter, tape = self.state.segmenter, self.state.tape
        start = max(segmenter.needed_from(setup), tape.start)
        needed = Tape(start, bytearray(tape.between(start, tape.end)))
        return EarState(segmenter, self.state.vad, needed)

    def _analyse(
        self, data: bytes, layout: AudioFormat, is_last: bool
    ) -> tuple[bytes, list[float], VadState]:
        samples = audio.decode(data, layout)
        if layout.rate_hz != self._rate_hz:
            self._rate_hz = layout.rate_hz
            self._resampler = audio.Resampler(layout.rate_hz, RATE_HZ)
        samples = self._resampler.feed(samples, is_last)
        return audio.encode(samples, PCM_16K), *self._vad.score(samples, self.state.vad)
