"""Piper's voices."""

import re
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from piper import PiperConfig, PiperVoice, SynthesisConfig

from duplexfleet import json
from duplexfleet.errors import SetupError
from duplexfleet.media.audio import Samples, resample
from duplexfleet_workers.models.common import hub
from duplexfleet_workers.models.common.onnx.sessions import open_session
from duplexfleet_workers.models.voice.tts.local_voice import (
    RATE_HZ,
    VOICE_FLAG,
    LocalVoice,
    PhonemeChunk,
)
from duplexfleet_workers.models.voice.tts.phonemes import Phonemizer

_REPOSITORY = "rhasspy/piper-voices"
_VOICE_NAME = re.compile(r"(([a-z]+)_[A-Z]+)-(\w+)-(\w+)")
_VOLUME = 0.85  # Of full scale, which leaves room for the overshoot of resampling.
_QUIETEST_PEAK = 0.05  # Limits the gain, so that near-silence is not amplified into noise.
_SENTENCE_GAP_S = 0.2
_ISO_CODES = {"cmn": "zh", "nb": "no"}  # Where espeak and the recognisers name a language apart.


def is_piper_voice(name_or_file: str) -> bool:
    return name_or_file.endswith(".onnx") or bool(_VOICE_NAME.fullmatch(name_or_file))


class PiperVoiceModel(LocalVoice):
    """A Piper voice, which has a network of its own."""

    engine = "Piper"
    has_short_steps = True

    def __init__(self, name_or_file: str, threads: int, phonemizer: Phonemizer) -> None:
        file = _voice_file(name_or_file)
        self._config_file = Path(f"{file}.json")
        try:
            config = PiperConfig.from_dict(json.decode(self._config_file.read_bytes()))
            network = open_session(file, threads)
        except Exception as error:
            raise SetupError(
                f"cannot load {VOICE_FLAG} {name_or_file} ({type(error).__name__}): it needs "
                "Piper's .onnx file, with its .onnx.json beside it"
            ) from error
        self.name = file.stem
        language = config.espeak_voice.partition("-")[0]
        self.language = _ISO_CODES.get(language, language)
        self._piper = PiperVoice(network, config)
        self._phonemizer = phonemizer
        self.synthesize(self.phoneme_chunks("Ready.", 1.0)[0], 1.0)  # The first call is slow.

    def phonemize(self, text: str) -> list[list[str]]:
        return self._phonemizer.sentences(str(self._config_file), text)

    def synthesize(self, phonemes: PhonemeChunk, speed: float) -> Samples:
        config = self._piper.config
        synthesis = SynthesisConfig(length_scale=config.length_scale / speed)
        raw = self._piper.phoneme_ids_to_audio(self._piper.phonemes_to_ids(phonemes), synthesis)
        assert isinstance(raw, np.ndarray)
        samples = raw * (_VOLUME / max(float(np.abs(raw).max()), _QUIETEST_PEAK))
        gap_s = _SENTENCE_GAP_S / speed * (phonemes[-1] in ".!?")
        padded = np.pad(samples, (0, round(gap_s * config.sample_rate)))
        return resample(padded, config.sample_rate, RATE_HZ)


def _voice_file(name_or_file: str) -> Path:
    if name_or_file.endswith(".onnx"):
        return Path(name_or_file).expanduser()
    parts = _VOICE_NAME.fullmatch(name_or_file)
    assert parts is not None
    locale, language, speaker, quality = parts.groups()
    path = f"{language}/{locale}/{speaker}/{quality}/{name_or_file}.onnx"
    with hub.fetching(name_or_file, VOICE_FLAG):
        hf_hub_download(_REPOSITORY, f"{path}.json")
        return Path(hf_hub_download(_REPOSITORY, path))
