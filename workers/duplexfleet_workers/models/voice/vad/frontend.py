"""A caller's audio, resampled to 16 kHz, scored for speech, and buffered while it is needed."""

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from duplexfleet.conversation import Setup
from duplexfleet.media import audio
from duplexfleet.media.formats import PCM_16K, AudioFormat
from duplexfleet.media.partial_sample import PartialSample
from duplexfleet.media.resampling import MovableResampler, ResamplerTail
from duplexfleet_workers.models.voice.vad.segmenter import Segmenter, SegmenterEvent
from duplexfleet_workers.models.voice.vad.silero import RATE_HZ, SileroVad, VadState
from duplexfleet_workers.sdk.session import Session

MAX_RECORDED_BYTES = 120 * RATE_HZ * PCM_16K.frame_bytes


class AudioBuffer(Struct):
    """The newest audio, as 16 kHz PCM. Positions count samples from the start of the stream."""

    start: int = 0
    pcm: bytearray = field(default_factory=bytearray)

    @property
    def end(self) -> int:
        return self.start + len(self.pcm) // 2

    def between(self, start: int, end: int) -> bytes:
        return bytes(self.pcm[2 * max(start - self.start, 0) : 2 * max(end - self.start, 0)])

    def discard_before(self, position: int) -> None:
        """Also discard whatever is over `MAX_RECORDED_BYTES`."""
        discarded = max(position - self.start, (len(self.pcm) - MAX_RECORDED_BYTES) // 2, 0)
        del self.pcm[: 2 * discarded]
        self.start += discarded


class FrontendState(Struct):
    segmenter: Segmenter = field(default_factory=Segmenter)
    vad: VadState = field(default_factory=VadState)
    buffer: AudioBuffer = field(default_factory=AudioBuffer, name="tape")
    tail: ResamplerTail = ResamplerTail()
    partial_sample: PartialSample = PartialSample()


class AudioFrontend:
    """Turns one stream of audio, in any input format, into `SegmenterEvent`s.

    It owns the stream's resampler, VAD state, segmenter and buffer. The work on a helper thread
    leaves `state` alone, and `feed` updates all of it after that wait. So a checkpoint that is
    taken meanwhile has either all of a piece of audio or none of it.
    """

    def __init__(self, session: Session, vad: SileroVad, may_recognize_early: bool = False) -> None:
        self._may_recognize_early = may_recognize_early
        self._session = session
        self._vad = vad
        self.restore(FrontendState())

    async def feed(self, data: bytes, setup: Setup, is_last: bool = False) -> list[SegmenterEvent]:
        """With `is_last`, the resampler also gives up the samples that it was keeping back."""
        state = self.state
        data, partial_sample = state.partial_sample.join(data, setup.input_format)
        pcm, scores, state.vad = await self._session.run_blocking(
            self._resample_and_score, data, setup.input_format, is_last
        )
        state.tail, state.partial_sample = self._resampler.tail, partial_sample
        state.buffer.pcm += pcm
        # Where a pause is judged, the judgement needs the sound of its beginning too.
        is_judged = setup.eagerness or setup.ignores_acknowledgements
        is_early = self._may_recognize_early and not (is_judged or setup.transcribes_only)
        return [event for score in scores for event in state.segmenter.step(score, setup, is_early)]

    def checkpoint(self, needed_from: int) -> tuple[FrontendState, bytes]:
        """The state with an empty buffer, and apart from it the audio from `needed_from` on."""
        state, buffer = self.state, self.state.buffer
        start = max(needed_from, buffer.start)
        stored = replace(state, buffer=AudioBuffer(start))
        return stored, buffer.between(start, buffer.end)

    def restore(self, state: FrontendState) -> None:
        self.state = state
        self._resampler = MovableResampler(RATE_HZ, state.tail)

    def _resample_and_score(
        self, data: bytes, audio_format: AudioFormat, is_last: bool
    ) -> tuple[bytes, list[float], VadState]:
        samples = self._resampler.feed(audio.decode(data, audio_format), audio_format.rate_hz)
        if is_last:
            samples = np.concatenate([samples, self._resampler.flush()])
        return audio.encode(samples, PCM_16K), *self._vad.score(samples, self.state.vad)
