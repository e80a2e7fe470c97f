"""A recording, transcribed or answered."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator

import numpy as np

from duplexfleet import events
from duplexfleet.conversation import Change, Setup
from duplexfleet.errors import Code, FleetError
from duplexfleet.events import Audio, Delta, Input, Output, Text
from duplexfleet.formats import PCM_16K, PCM_24K, AudioFormat
from duplexfleet.lockstep import LockstepSetup
from duplexfleet.media import audio
from duplexfleet.media.audio_files import decode_file, encode_wav
from duplexfleet.plane.jobs.formats import Answer, Segment, Transcribe
from duplexfleet_workers.jobs.turn import Product, Turn, unanswered

_PIECE_S = 5
_HEARING_SHARE = 0.5  # Of an answer's progress. Nobody knows how long the reply will be.
_MARK = events.Configure(Change())  # It changes nothing, and is confirmed when its turn comes.


async def transcribe(turn: Turn, spec: Transcribe) -> Product:
    pieces = await _upload_in_pieces(turn, PCM_16K)
    length_ms = PCM_16K.duration_ms(sum(map(len, pieces)))
    setup = Setup(transcribes_only=True, input_format=PCM_16K)
    change = Change.of(language=spec.language, recognition_prompt=spec.prompt)
    starts_ms: dict[str, int] = {}
    ends_ms: dict[str, int] = {}
    texts: dict[str, str] = {}
    async with turn.session(setup, [*_marked(change, pieces), events.Finish()]) as outputs:
        async for event in _following(turn, outputs, len(pieces), share=1):
            match event:
                case events.SpeechStarted(item_id, start_ms):
                    starts_ms[item_id] = start_ms
                case events.SpeechStopped(item_id, end_ms):
                    ends_ms[item_id] = end_ms
                case events.TranscriptDone(item_id, text) if text:
                    texts[item_id] = text
    segments = tuple(
        Segment(starts_ms[item] / 1000, round(ends_ms.get(item, length_ms)) / 1000, text)
        for item, text in texts.items()
    )
    # A voice worker's id is that of its language model, which had no part in this.
    return Product.of_text(" ".join(texts.values()), segments=segments)


async def answer(turn: Turn, spec: Answer) -> Product:
    is_lockstep = "lockstep" in (turn.job.kind, spec.model)
    return await (_answer_in_lockstep if is_lockstep else _answer_after_hearing)(turn, spec)


class _Reply:
    def __init__(self, turn: Turn) -> None:
        self.size_bytes = 0
        self._turn = turn
        self._sound: list[bytes] = []
        self._words: list[str] = []

    def add(self, content: events.Content) -> None:
        match content:
            case Audio(data):
                self._sound.append(data)
                self.size_bytes += len(data)
            case Text(text):
                self._words.append(text)
                self.size_bytes += len(text)
        self._turn.check_size(self.size_bytes)

    def product(self, transcript: str | None = None) -> Product:
        file = encode_wav(b"".join(self._sound), PCM_24K.rate_hz)
        text = "".join(self._words).strip()
        return Product.of(
            file, "audio/wav", model=self._turn.model, text=text, transcript=transcript
        )


async def _answer_after_hearing(turn: Turn, spec: Answer) -> Product:
    pieces = await _upload_in_pieces(turn, PCM_16K)
    setup = Setup(input_format=PCM_16K, detects_turns=False, reports_transcripts=True)
    change = Change.of(language=spec.language, instructions=spec.instructions, voice=spec.voice)
    inputs = [*_marked(change, pieces), events.Commit(responds=True), events.Finish()]
    reply, transcript, is_whole = _Reply(turn), "", False
    async with turn.session(setup, inputs) as outputs:
        async for event in _following(turn, outputs, len(pieces), _HEARING_SHARE):
            match event:
                case events.TranscriptDone():
                    transcript = event.text
                case events.ResponseStarted():  # After a move, the next worker begins it again.
                    reply = _Reply(turn)
                case Delta():
                    reply.add(event.content)
                case events.ResponseEnded():
                    is_whole = event.status == "completed"
    if not is_whole:
        raise unanswered()
    if not transcript and not reply.size_bytes:
        raise FleetError(Code.INVALID_AUDIO, "there is no speech in the file", "file")
    return await asyncio.to_thread(reply.product, transcript)


async def _answer_in_lockstep(turn: Turn, spec: Answer) -> Product:
    """The answer runs beside the recording from its first moment, and on into the silence."""
    if spec.language:
        raise FleetError(Code.INVALID_EVENT, "a lockstep model takes no language", "language")
    pieces = await _upload_in_pieces(turn, PCM_24K, spec.listen_seconds)
    size_bytes, reply = sum(map(len, pieces)), _Reply(turn)
    turn.check_size(size_bytes)
    setup = LockstepSetup(spec.voice, spec.instructions, is_live=False, output_format=PCM_24K)
    inputs: list[Input] = [*(Audio(piece, PCM_24K) for piece in pieces), events.Finish()]
    async with turn.session(setup, inputs) as outputs:
        async for event in outputs:
            if isinstance(event, Delta):
                reply.add(event.content)
                turn.progress = min(reply.size_bytes / size_bytes, 1)
    return await asyncio.to_thread(reply.product)


async def _upload_in_pieces(turn: Turn, layout: AudioFormat, silence_s: float = 0) -> list[bytes]:
    file = await turn.upload()
    return await turn.decoding.run("audio", _pieces, file, layout, silence_s, turn.decoding.check)


def _pieces(
    file: bytes, layout: AudioFormat, silence_s: float, check: Callable[[], None]
) -> list[bytes]:
    silence = np.zeros(round(silence_s * layout.rate_hz), np.float32)
    step = _PIECE_S * layout.rate_hz
    return [
        audio.encode(samples[at : at + step], layout)
        for samples in (decode_file(file, layout.rate_hz, check), silence)
        for at in range(0, len(samples), step)
    ]


def _marked(change: Change, pieces: list[bytes]) -> Iterator[Input]:
    yield events.Configure(change)
    for piece in pieces:
        yield Audio(piece)
        yield _MARK


async def _following(
    turn: Turn, outputs: AsyncIterator[Output], pieces: int, share: float
) -> AsyncIterator[Output]:
    """Follow the hearing of a marked recording. A setting that was not honoured is an error."""
    heard = 0
    async for event in outputs:
        match event:
            case events.Configured(notices=[notice, *_]):
                message = f"{notice.field}: {notice.message}"
                raise FleetError(Code.INVALID_EVENT, message, notice.field)
            case events.Configured():
                turn.progress = share * min(heard / pieces, 1)
                heard += 1
            case events.TranscriptFailed(error=error):
                raise FleetError(error.code, error.message)
        yield event
