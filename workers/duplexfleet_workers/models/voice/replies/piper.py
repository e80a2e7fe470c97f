"""Piper's voices."""

import functools
import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from piper import PiperConfig, PiperVoice, SynthesisConfig

from duplexfleet.errors import SetupError
from duplexfleet.media.audio import Samples, resample
from duplexfleet_workers.models import hub
from duplexfleet_workers.models.voice.replies.phonemes import Phonemizer

RATE_HZ = 24_000  # Voices differ, and this is what nearly every caller asks for.

_REPOSITORY = "rhasspy/piper-voices"
_NAME = re.compile(r"(([a-z]+)_[A-Z]+)-(\w+)-(\w+)")
_FLAG = "--tts-voice"
_VOLUME = 0.85  # Of full scale, which leaves room for the overshoot of resampling.
_QUIETEST_PEAK = 0.05  # So that a breath of silence is not turned up into noise.
_SENTENCE_GAP_S = 0.2
_MAX_BREATH_PHONEMES = 160  # About ten seconds.

Breath = list[str]  # Phonemes that are spoken in one step.


class Voice:
    def __init__(self, name_or_file: str, threads: int, phonemizer: Phonemizer) -> None:
        file = _locate(name_or_file)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # A thread that spins after its work would take a core from the other stages.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            config = PiperConfig.from_dict(json.loads(Path(f"{file}.json").read_bytes()))
            network = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise SetupError(
                f"cannot load {_FLAG} {name_or_file} ({type(error).__name__}): it needs Piper's "
                ".onnx file, with its .onnx.json beside it"
            ) from error
        self.name = file.stem
        self.language = config.espeak_voice.partition("-")[0]
        self._piper = PiperVoice(network, config)
        self._phonemize = functools.partial(phonemizer.sentences, Path(f"{file}.json"))
        self.speak(self.breaths("Ready.", 1.0)[0], 1.0)  # The first call is slow.

    def breaths(self, text: str, speed: float) -> list[Breath]:
        """A short text can be long to say, as numbers are, and nobody else is served meanwhile."""
        limit, breaths = round(_MAX_BREATH_PHONEMES * min(speed, 1)), []
        for rest in self._phonemize(text):
            while len(rest) > limit:
                end = max((at for at in range(1, limit) if rest[at] == " "), default=limit)
                breaths.append(rest[:end])
                rest = rest[end:]
            breaths.append(rest)
        return [breath for breath in breaths if breath]

    def speak(self, breath: Breath, speed: float) -> Samples:
        config = self._piper.config
        manner = SynthesisConfig(length_scale=config.length_scale / speed)
        raw = self._piper.phoneme_ids_to_audio(self._piper.phonemes_to_ids(breath), manner)
        assert isinstance(raw, np.ndarray)
        samples = raw * (_VOLUME / max(float(np.abs(raw).max()), _QUIETEST_PEAK))
        gap_s = _SENTENCE_GAP_S / speed * (breath[-1] in ".!?")
        padded = np.pad(samples, (0, round(gap_s * config.sample_rate)))
        return resample(padded, config.sample_rate, RATE_HZ)


def load_voices(listed: str, device: torch.device) -> list[Voice]:
    # Beside a GPU, callers are spoken to side by side. On a CPU they take turns at all the cores.
    threads = torch.get_num_threads() if device.type == "cpu" else 1
    phonemizer = Phonemizer()
    return [Voice(name.strip(), threads, phonemizer) for name in listed.strip(", ").split(",")]


def _locate(name_or_file: str) -> Path:
    if name_or_file.endswith(".onnx"):
        return Path(name_or_file).expanduser()
    if not (parts := _NAME.fullmatch(name_or_file)):
        raise SetupError(f"{_FLAG} {name_or_file} is not like en_US-john-medium, nor an .onnx file")
    locale, language, speaker, quality = parts.groups()
    path = f"{language}/{locale}/{speaker}/{quality}/{name_or_file}.onnx"
    with hub.fetching(name_or_file, _FLAG):
        hf_hub_download(_REPOSITORY, f"{path}.json")
        return Path(hf_hub_download(_REPOSITORY, path))
