"""Spoken test input, made with Piper."""

import functools
import json
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from piper import PiperConfig, PiperVoice, SynthesisConfig

from duplexfleet.media.audio import resample


@functools.cache
def _voice(name):
    path = f"en/en_US/{name}/medium/en_US-{name}-medium.onnx"
    config = json.loads(Path(hf_hub_download("rhasspy/piper-voices", f"{path}.json")).read_bytes())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # More would spin on cores that other tests need.
    network = onnxruntime.InferenceSession(
        hf_hub_download("rhasspy/piper-voices", path), options, ["CPUExecutionProvider"]
    )
    return PiperVoice(network, PiperConfig.from_dict(config))


@functools.cache
def _spoken(text, voice):
    without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0, volume=0.7)
    chunks = list(_voice(voice).synthesize(text, without_noise))
    gap = np.zeros(chunks[0].sample_rate // 4, np.float32)
    parts = [part for chunk in chunks for part in (gap, chunk.audio_float_array)]
    return np.concatenate(parts[1:]), chunks[0].sample_rate


def say(text, rate_hz=16_000, voice="john"):
    """The same samples at every call, with a quarter of a second between sentences."""
    return resample(*_spoken(text, voice), rate_hz).copy()


def silence(seconds, rate_hz=16_000):
    return np.zeros(round(seconds * rate_hz), np.float32)


def words(text):
    """What is left to compare when case and punctuation are set aside."""
    return "".join(c if c.isalnum() else " " for c in text.lower().replace("'", "")).split()
