"""Whisper on ONNX Runtime with 8-bit weights, which is the default on a CPU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import WhisperForConditionalGeneration

from duplexfleet_workers.models.common.onnx.cache import open_converted
from duplexfleet_workers.models.common.weights import load_whole
from duplexfleet_workers.models.voice.stt import whisper_graphs as graphs
from duplexfleet_workers.models.voice.stt.whisper_network import TokenSpan, WhisperNetwork


class OnnxWhisper(WhisperNetwork):
    """Converts a checkpoint at its first use, and keeps only its embeddings in torch.

    Each phrase runs by itself, so its words never depend on another caller's. Raises `ValueError`
    for a checkpoint that the graphs cannot express.
    """

    def __init__(self, folder: str) -> None:
        def converted(name: str, write: Callable[..., None], *parts: Any) -> Any:
            return open_converted(folder, f"{graphs.VERSION}-{name}", partial(write, *parts))

        model = load_whole(WhisperForConditionalGeneration, folder, dtype=torch.float32)
        if (activation := model.config.activation_function) != "gelu":
            raise ValueError(f"its activation, {activation}, needs --dtype float32")
        super().__init__(folder, model)
        encoder, decoder = model.model.encoder, model.model.decoder
        self._embedder = converted("embedder", graphs.write_embedder, encoder)
        self._encoder = [
            converted(f"encoder{index}", graphs.write_encoder_layer, encoder, index)
            for index in range(self.encoder_layers)
        ]
        self._cross_projector = converted("cross", graphs.write_cross_projector, decoder)
        self._decoder = converted("decoder", graphs.write_decoder, decoder, model.proj_out)
        self._decoder_inputs = [each.name for each in self._decoder.get_inputs()]
        self._token_embeddings: Tensor = decoder.embed_tokens.weight
        self._position_embeddings: Tensor = decoder.embed_positions.weight

    def embed(self, features: Sequence[NDArray[np.float32]]) -> Tensor:
        return _joined([_run(self._embedder, phrase)[0] for phrase in features])

    def encode(self, layer: int, hidden: Tensor) -> Tensor:
        return _joined([_run(self._encoder[layer], phrase)[0] for phrase in hidden.numpy()])

    def cross_attention_caches(self, encoded: Tensor) -> list[list[Tensor]]:
        caches = (_run(self._cross_projector, phrase) for phrase in encoded.numpy())
        return [[torch.from_numpy(layer) for layer in cache] for cache in caches]

    def decode(self, spans: Sequence[TokenSpan]) -> Tensor:
        return _joined([self._decode_span(span) for span in spans])

    def _decode_span(self, span: TokenSpan) -> NDArray[np.float32]:
        start, end, cache = span.start, span.start + len(span.tokens), span.cache.numpy()
        hidden = self._token_embeddings[list(span.tokens)] + self._position_embeddings[start:end]
        inputs = [hidden[None].numpy()]
        for own, audio in zip(cache, span.cross_cache, strict=True):
            inputs += [*own[..., :start, :], *audio.numpy()]
        named = dict(zip(self._decoder_inputs, inputs, strict=True))
        scores, *present = self._decoder.run(None, named)
        for index, keys_or_values in enumerate(present):
            cache[index // 2, index % 2, ..., start:end, :] = keys_or_values[..., start:, :]
        return np.asarray(scores[0])


def _run(session: Any, phrase: NDArray[np.float32]) -> list[NDArray[np.float32]]:
    return list(session.run(None, {"input": phrase[None]}))


def _joined(arrays: Sequence[NDArray[np.float32]]) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays))
