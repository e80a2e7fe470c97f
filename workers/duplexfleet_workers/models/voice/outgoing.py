"""From a model's pieces to a response's content, with its audio in the caller's format."""

import contextlib
from collections.abc import AsyncGenerator

from duplexfleet.conversation import Setup
from duplexfleet.errors import Code, FleetError
from duplexfleet.events import Audio, CallDelta, Content, Text
from duplexfleet.media import audio
from duplexfleet.media.audio import Samples
from duplexfleet_workers.models.voice.replies.seam import AudioSpec, Piece
from duplexfleet_workers.runtime.session import Session

_MAX_DELTA_S = 1  # Clients limit the size of a message, commonly to 1 MiB.


async def contents_of(
    session: Session, pieces: AsyncGenerator[Piece, None], spec: AudioSpec, setup: Setup
) -> AsyncGenerator[Content, None]:
    converter = _Converter(spec, setup)
    async with contextlib.aclosing(pieces):
        async for piece in pieces:
            if isinstance(piece, CallDelta):  # The spoken item ends here.
                for tail in converter.flush():
                    yield tail
            if isinstance(piece, Text | CallDelta):
                yield piece
            elif setup.speaks:
                for delta in await session.run_blocking(converter.convert, piece):
                    yield delta
    for tail in converter.flush():
        yield tail


class _Converter:
    def __init__(self, spec: AudioSpec, setup: Setup) -> None:
        self._is_cumulative = spec.is_cumulative
        self._layout = setup.output_format
        self._resampler = audio.Resampler(spec.rate_hz, self._layout.rate_hz)
        self._seen_samples = 0

    def convert(self, waveform: Samples) -> list[Audio]:
        if self._is_cumulative:
            if len(waveform) < self._seen_samples:
                message = "the model declares cumulative audio, but its waveform has shrunk"
                raise FleetError(Code.RESPONSE_FAILED, message)
            waveform, self._seen_samples = waveform[self._seen_samples :], len(waveform)
        return self._deltas(self._resampler.feed(audio.as_samples(waveform)))

    def flush(self) -> list[Audio]:
        return self._deltas(self._resampler.feed(audio.NO_SAMPLES, is_last=True))

    def _deltas(self, samples: Samples) -> list[Audio]:
        size = _MAX_DELTA_S * self._layout.rate_hz
        return [
            Audio(audio.encode(samples[start : start + size], self._layout), self._layout)
            for start in range(0, len(samples), size)
        ]
