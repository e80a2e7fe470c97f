"""The settings of a call in which the model listens and speaks at once, a frame at a time.

They travel inside events and checkpoints, so names and defaults are part of the stored format.
"""

from duplexfleet.conversation import Record
from duplexfleet.formats import AudioFormat

RATE_HZ = 24_000
FRAME_SAMPLES = 1920
FRAME_S = FRAME_SAMPLES / RATE_HZ
FLOAT_24K = AudioFormat("pcm_f32le", RATE_HZ)


class LockstepSetup(Record, frozen=True, tag=True):
    """An empty voice or persona is the worker's default. A missing seed is drawn at random."""

    voice: str = ""
    persona: str = ""
    is_live: bool = True  # Else no frame is ever dropped, and no silence is filled in.
    output_format: AudioFormat = FLOAT_24K
    text_temperature: float = 0.7  # 0 takes the likeliest token.
    text_top_k: int = 25
    audio_temperature: float = 0.8
    audio_top_k: int = 250
    text_seed: int | None = None
    audio_seed: int | None = None
