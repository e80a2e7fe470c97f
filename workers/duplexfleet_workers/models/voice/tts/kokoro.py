"""Kokoro's voices, which sound more natural than Piper's and take several times the work."""

import re
import unicodedata
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from duplexfleet import json
from duplexfleet.errors import SetupError
from duplexfleet.media.audio import Samples
from duplexfleet_workers.models.common import hub
from duplexfleet_workers.models.common.onnx.sessions import open_session
from duplexfleet_workers.models.voice.tts.local_voice import (
    RATE_HZ,
    VOICE_FLAG,
    LocalVoice,
    PhonemeChunk,
)
from duplexfleet_workers.models.voice.tts.phonemes import Phonemizer

DEFAULT_MODEL = "onnx-community/Kokoro-82M-v1.0-ONNX"

_MODEL_FLAG = "--tts-model"
_VOICE_NAME = re.compile(r"[a-z][fm]_\w+")
_STYLES_SHAPE = 510, 256  # A voice has one style vector for each length of input.
# The first letter of a voice's name gives its language. Kokoro's Japanese and Chinese voices were
# not trained on espeak's phonemes, so they are left out.
_ESPEAK_VOICES = {
    "a": "en-us",
    "b": "en-gb-x-rp",
    "e": "es",
    "f": "fr",
    "h": "hi",
    "i": "it",
    "p": "pt-br",
}
# Kokoro learnt diphthongs and affricates as one symbol each, where espeak writes two.
_SYMBOLS = {"aɪ": "I", "aʊ": "W", "eɪ": "A", "oʊ": "O", "əʊ": "Q", "ɔɪ": "Y", "dʒ": "ʤ", "tʃ": "ʧ"}  # noqa: RUF001
_AUDIBLE = 0.005
_LEAD_IN_S = 0.05


def is_kokoro_voice(name_or_file: str) -> bool:
    return name_or_file.endswith(".bin") or bool(_VOICE_NAME.fullmatch(name_or_file))


class KokoroNetwork:
    """The network that all of Kokoro's voices share. Its methods block.

    Creating one raises `SetupError` if the checkpoint cannot be loaded.
    """

    def __init__(self, name: str, threads: int) -> None:
        tokenizer, weights = (
            _checkpoint_file(name, file, _MODEL_FLAG)
            for file in ("tokenizer.json", "onnx/model.onnx")
        )
        try:
            self._ids: dict[str, int] = json.decode(tokenizer.read_bytes())["model"]["vocab"]
            self._network = open_session(weights, threads)
        except Exception as error:
            raise SetupError(
                f"cannot load {_MODEL_FLAG} {name} ({type(error).__name__}): it needs Kokoro's "
                "tokenizer.json and onnx/model.onnx"
            ) from error

    def synthesize(self, phonemes: PhonemeChunk, styles: Samples, speed: float) -> Samples:
        ids = [self._ids[phoneme] for phoneme in phonemes if phoneme in self._ids]
        inputs = {
            "input_ids": np.array([[0, *ids, 0]], np.int64),
            "style": styles[np.newaxis, max(len(ids) - 1, 0)],
            "speed": np.array([speed], np.float32),
        }
        samples: Samples = self._network.run(None, inputs)[0].ravel()
        return samples


class KokoroVoice(LocalVoice):
    """A Kokoro voice: a table of styles for the shared network."""

    engine = "Kokoro"
    has_short_steps = False

    def __init__(
        self, name_or_file: str, model: str, network: KokoroNetwork, phonemizer: Phonemizer
    ) -> None:
        self.name = Path(name_or_file).stem
        if not _VOICE_NAME.fullmatch(self.name) or self.name[0] not in _ESPEAK_VOICES:
            raise SetupError(
                f"{VOICE_FLAG} {name_or_file} must be named like af_heart, where the first letter "
                f"gives the language and is one of {', '.join(_ESPEAK_VOICES)}"
            )
        self._espeak_voice = _ESPEAK_VOICES[self.name[0]]
        self.language = self._espeak_voice.partition("-")[0]
        self._styles = _load_styles(name_or_file, model)
        self._network = network
        self._phonemizer = phonemizer
        self.phonemize("Ready.")  # This starts the phonemizer, so that no caller waits for that.

    def phonemize(self, text: str) -> list[list[str]]:
        sentences = []
        for phonemes in self._phonemizer.sentences(self._espeak_voice, text):
            # Piper takes accents apart from their letters, but Kokoro has this one whole.
            sentence = "".join(phonemes).replace(unicodedata.normalize("NFD", "ç"), "ç")
            for pair, symbol in _SYMBOLS.items():
                sentence = sentence.replace(pair, symbol)
            sentences.append(list(sentence.strip()))
        return sentences

    def synthesize(self, phonemes: PhonemeChunk, speed: float) -> Samples:
        samples = self._network.synthesize(phonemes, self._styles, speed)
        # Kokoro begins with a silence, which the caller would have to wait through.
        start = int(np.argmax(np.abs(samples) > _AUDIBLE)) - round(_LEAD_IN_S * RATE_HZ)
        return np.clip(samples[max(start, 0) :], -1, 1)


def _load_styles(name_or_file: str, model: str) -> Samples:
    if name_or_file.endswith(".bin"):
        file = Path(name_or_file).expanduser()
    else:
        file = _checkpoint_file(model, f"voices/{name_or_file}.bin", VOICE_FLAG)
    try:
        return np.fromfile(file, "<f4").reshape(-1, _STYLES_SHAPE[1])[range(_STYLES_SHAPE[0])]
    except (OSError, ValueError, IndexError) as error:
        raise SetupError(
            f"cannot load {VOICE_FLAG} {name_or_file} ({type(error).__name__}): {file} must be one "
            "of Kokoro's .bin files"
        ) from error


def _checkpoint_file(model: str, file: str, flag: str) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        return folder / file
    with hub.fetching(f"{model}/{file}", flag):
        return Path(hf_hub_download(model, file))
