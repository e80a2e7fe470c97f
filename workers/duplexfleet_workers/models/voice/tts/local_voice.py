"""What the local speech engines have in common."""

from abc import ABC, abstractmethod

from duplexfleet.media.audio import Samples

RATE_HZ = 24_000  # Every voice speaks at this rate, which nearly every caller asks for.
VOICE_FLAG = "--tts-voice"

_MAX_CHUNK_PHONEMES = 160  # About ten seconds.

PhonemeChunk = list[str]  # Phonemes that are spoken in one step.


class LocalVoice(ABC):
    """One loaded voice, which all sessions share. Its methods block.

    Creating one raises `SetupError` if the voice cannot be loaded.
    """

    engine: str
    name: str
    language: str
    # Whether a chunk takes so little time that the other stages can wait for it.
    has_short_steps: bool

    @abstractmethod
    def phonemize(self, text: str) -> list[list[str]]:
        """The phonemes of each sentence."""

    @abstractmethod
    def synthesize(self, phonemes: PhonemeChunk, speed: float) -> Samples: ...

    def phoneme_chunks(self, text: str, speed: float) -> list[PhonemeChunk]:
        """The phonemes of `text`, in chunks that each make at most about ten seconds of speech.

        Even a short text can be long to say, as numbers are. A step cannot be cancelled, and on the
        model thread a long one would stall every other session.
        """
        limit, phoneme_chunks = round(_MAX_CHUNK_PHONEMES * min(speed, 1)), []
        for rest in self.phonemize(text):
            while len(rest) > limit:
                end = max((at for at in range(1, limit) if rest[at] == " "), default=limit)
                phoneme_chunks.append(rest[:end])
                rest = rest[end:]
            phoneme_chunks.append(rest)
        return [phonemes for phonemes in phoneme_chunks if phonemes]
