"""Piper's voices."""

import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from piper import PiperConfig, PiperVoice, SynthesisConfig

from duplexfleet.errors import SetupError
from duplexfleet.media.audio import NO_SAMPLES, Samples, resample
from duplexfleet_workers.models import hub

RATE_HZ = 24_000  # Voices differ, and this is what nearly every caller asks for.

_REPOSITORY = "rhasspy/piper-voices"
_NAME = re.compile(r"(([a-z]+)_[A-Z]+)-(\w+)-(\w+)")
_FLAG = "--tts-voice"
_VOLUME = 0.85  # Of full scale, which leaves room for the overshoot of resampling.
_SENTENCE_GAP_S = 0.2


class Voice:
    def __init__(self, name_or_file: str, threads: int) -> None:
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
        self.speak("Ready.", 1.0)  # The first call is slow.

    def speak(self, text: str, speed: float) -> Samples:
        config = self._piper.config
        manner = SynthesisConfig(length_scale=config.length_scale / speed, volume=_VOLUME)
        parts = [chunk.audio_float_array for chunk in self._piper.synthesize(text, manner)]
        if text.endswith((".", "!", "?")):
            parts.append(np.zeros(round(_SENTENCE_GAP_S / speed * config.sample_rate), np.float32))
        return resample(np.concatenate([NO_SAMPLES, *parts]), config.sample_rate, RATE_HZ)


def load_voices(listed: str, device: torch.device) -> list[Voice]:
    # Beside a GPU, callers are spoken to side by side. On a CPU they take turns at all the cores.
    threads = torch.get_num_threads() if device.type == "cpu" else 1
    return [Voice(name.strip(), threads) for name in listed.strip(", ").split(",")]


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
