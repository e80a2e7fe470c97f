"""What is common to both engines of Whisper: its tokens, its spectrogram and the interface."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor
from transformers import AutoTokenizer, WhisperFeatureExtractor

SAMPLES_PER_POSITION = 320
FRAMES_PER_POSITION = 2

_ISO_CODES = {"jw": "jv"}


class WhisperTokens:
    """A checkpoint's text and control tokens. Any thread may use it."""

    def __init__(self, tokenizer: Any, config: Any) -> None:
        if getattr(config, "no_timestamps_token_id", None) is None:
            raise ValueError("its generation_config.json does not list Whisper's control tokens")
        self.start: int = config.decoder_start_token_id
        self.end: int = config.eos_token_id  # Text comes before it, and control tokens after.
        self.no_speech: int = config.no_timestamps_token_id - 1
        self.suppressed: list[int] = config.suppress_tokens or []
        self.suppressed_first: list[int] = config.begin_suppress_tokens or []
        self.languages: dict[str, int] = {}  # Empty if it knows only English.
        if getattr(config, "is_multilingual", False):
            codes = {name.strip("<|>"): token for name, token in config.lang_to_id.items()}
            self.languages = {_ISO_CODES.get(code, code): token for code, token in codes.items()}
        self._config = config
        # The most control tokens in a `decoder_prefix`.
        self.max_prefix_tokens = 5 if self.languages else 3
        # This tokenizer lacks the added tokens. Timestamps are not marked as special, so with the
        # full tokenizer a caller's prompt could spell them.
        full = tokenizer.backend_tokenizer
        self._text_tokenizer = Tokenizer(full.model)
        self._text_tokenizer.pre_tokenizer = full.pre_tokenizer
        self._text_tokenizer.decoder = full.decoder

    def encode_text(self, text: str) -> list[int]:
        return list(self._text_tokenizer.encode(text.encode(errors="replace").decode()).ids)

    def decode_text(self, tokens: Sequence[int]) -> str:
        return str(self._text_tokenizer.decode(tokens))

    def decoder_prefix(self, prompt: Sequence[int], language: str) -> list[int]:
        """All that comes before the transcript's first token."""
        config = self._config
        prompt_tokens = [config.prev_sot_token_id, *prompt] if prompt else []
        task = [self.languages[language], config.task_to_id["transcribe"]] if self.languages else []
        return [*prompt_tokens, self.start, *task, config.no_timestamps_token_id]


@dataclass(frozen=True)
class TokenSpan:
    """Consecutive tokens of one sequence, from position `start`.

    Each layer of its caches is laid out as [key or value, 1, head, position, channel].
    """

    tokens: Sequence[int]
    start: int
    cache: Tensor
    cross_cache: Sequence[Tensor]
    slot: int = 0  # Where its caches are, if they are a part of a preallocated one.


class WhisperNetwork(ABC):
    """Owns Whisper's weights, and no state of any phrase. `model` is transformers' own."""

    def __init__(self, folder: str, model: Any) -> None:
        self.device: torch.device = model.device
        self.tokens = WhisperTokens(AutoTokenizer.from_pretrained(folder), model.generation_config)
        self.window_positions: int = model.config.max_source_positions
        self.context_tokens: int = model.config.max_target_positions
        self.encoder_layers: int = model.config.encoder_layers
        self.dtype: torch.dtype = model.dtype
        self._decoder_layers: int = model.config.decoder_layers
        self._heads: int = model.config.decoder_attention_heads
        self._channels: int = model.config.d_model // self._heads
        extractor = WhisperFeatureExtractor.from_pretrained(folder)
        self._mel_filters = np.ascontiguousarray(extractor.mel_filters.T, np.float32)
        self._hann_window = np.hanning(extractor.n_fft + 1)[:-1].astype(np.float32)

    def features(self, samples: NDArray[np.float32], positions: int) -> NDArray[np.float32]:
        """The log-mel spectrogram, [mel, frame], padded with silence to `positions`.

        Any thread may call it. It avoids torch and BLAS, whose threads would slow the model's.
        """
        size, hop = len(self._hann_window), SAMPLES_PER_POSITION // FRAMES_PER_POSITION
        padded = np.pad(samples, (0, min(size, positions * SAMPLES_PER_POSITION - len(samples))))
        frames = sliding_window_view(np.pad(padded, size // 2, "reflect"), size)[:-1:hop]
        spectrum = np.abs(np.fft.rfft(frames * self._hann_window)) ** 2
        power = np.einsum("mf,tf->mt", self._mel_filters, spectrum)
        power = np.pad(power, [(0, 0), (0, positions * FRAMES_PER_POSITION - len(frames))])
        level = np.log10(np.maximum(power, 1e-10))
        features: NDArray[np.float32] = np.maximum(level, level.max() - 8) / 4 + 1
        return features

    def new_cache(self, tokens: int) -> Tensor:
        shape = self._decoder_layers, 2, 1, self._heads, tokens, self._channels
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    @abstractmethod
    def embed(self, features: Sequence[NDArray[np.float32]]) -> Tensor:
        """The encoder's input, [phrase, position, width]."""

    @abstractmethod
    def encode(self, layer: int, hidden: Tensor) -> Tensor:
        """Run one layer of the encoder and, after the last, its closing norm."""

    @abstractmethod
    def cross_attention_caches(self, encoded: Tensor) -> list[list[Tensor]]:
        """For each phrase and decoder layer, the keys and values of the audio."""

    @abstractmethod
    def decode(self, spans: Sequence[TokenSpan]) -> Tensor:
        """Write each span to its cache, and score the token after it: [span, vocabulary]."""
