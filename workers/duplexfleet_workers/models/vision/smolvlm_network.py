"""SmolVLM2's tensors: frames to embeddings, and embeddings and a question to a prompt."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from duplexfleet_workers.models.common.devices import without_cudnn_attention
from duplexfleet_workers.models.common.text.decoder import PromptPart, TextDecoder
from duplexfleet_workers.models.common.text.tokens import Vocabulary

Pixels = NDArray[np.uint8]  # [side, side, RGB]
FrameEncoder = Callable[[Sequence[Pixels]], list[Tensor]]

HALF_PIXEL_RANGE = 127.5  # The encoder takes values from -1 to 1.


class SmolVLMNetwork:
    """Owns SmolVLM2's weights: the picture encoder, and the language model inside a decoder.

    It prepares frames and prompts itself, because transformers' processor needs torchvision and
    splits each frame into tiles.
    """

    def __init__(
        self,
        encoder: FrameEncoder,
        decoder: TextDecoder,
        vocabulary: Vocabulary,
        device: torch.device,
        size_px: int,
    ) -> None:
        self.decoder = decoder
        self.vocabulary = vocabulary
        self.device = device
        self.size_px = size_px
        self._encoder = encoder
        self._prompt_start = self.vocabulary.markup("<|im_start|>User:")
        self._before_frame = self.vocabulary.markup("<fake_token_around_image><global-img>")
        self._after_frame = self.vocabulary.markup("<fake_token_around_image>")
        self._prompt_end = self.vocabulary.markup("<end_of_utterance>\nAssistant:")

    def encode(self, frames: Sequence[Pixels]) -> list[Tensor]:
        """One [token, width] embedding per frame."""
        return self._encoder(frames)

    def prompt(self, embeddings: Sequence[Tensor], question: str) -> list[PromptPart]:
        parts: list[PromptPart] = [self._prompt_start]
        for embedding in embeddings:
            parts += [self._before_frame, embedding, self._after_frame]
        return [*parts, self.vocabulary.plain(question), self._prompt_end]


class TorchFrameEncoder:
    """The encoder of `model` on transformers' layers: the exact path, and the only one on a GPU."""

    def __init__(self, model: Any) -> None:
        self._encoder: Any = model.model.vision_model
        self._connector = model.model.connector
        self._device, self._dtype = model.device, model.dtype

    @torch.inference_mode()
    @without_cudnn_attention()  # The number of frames varies.
    def __call__(self, frames: Sequence[Pixels]) -> list[Tensor]:
        batch = torch.from_numpy(np.stack(frames)).to(self._device).permute(0, 3, 1, 2)
        values = (batch.float() / HALF_PIXEL_RANGE - 1).to(self._dtype)
        embeddings = self._connector(self._encoder(values).last_hidden_state)
        # Each is copied. As a view, one cached frame would keep the whole batch in memory.
        return [embedding.clone() for embedding in embeddings]


def mean_embedding(embedding: Tensor) -> NDArray[np.float32]:
    """A frame's content as one unit vector, whatever its layout."""
    mean = torch.nn.functional.normalize(embedding.float().mean(0), dim=0)
    return mean.cpu().numpy()
