"""All that the next chunk depends on besides its prompt, and the stored form of it."""

from dataclasses import dataclass
from typing import Self

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

VERSION = 1


@dataclass(frozen=True)
class Past:
    """Its size is fixed. The latents have the transformer's precision, as only that reads them."""

    anchor: Tensor  # The video's first latent frame, which stays in view to keep it from drifting.
    history: Tensor  # The latest latent frames. Those before the video began are zeros.
    random_state: Tensor  # Of a CPU generator, which any worker can take up, whatever its device.
    chunks: int = 0
    has_anchor: bool = False

    def random(self) -> torch.Generator:
        return torch.Generator().set_state(self.random_state)

    def to_bytes(self) -> bytes:
        return safetensors.torch.save(
            {
                "version": torch.tensor(VERSION),
                "anchor": self.anchor.cpu(),
                "history": self.history.cpu(),
                "random_state": self.random_state,
                "chunks": torch.tensor(self.chunks),
                "has_anchor": torch.tensor(self.has_anchor),
            }
        )

    @classmethod
    def from_bytes(cls, data: bytes, like: Self) -> Self:
        """Raises `ValueError`, whose message names what the data is instead."""
        try:
            stored = safetensors.torch.load(data)
            if (version := int(stored["version"])) != VERSION:
                raise ValueError(f"a checkpoint of version {version}")
            past = cls(
                stored["anchor"].to(like.anchor, copy=True),
                stored["history"].to(like.history, copy=True),
                stored["random_state"].clone(),
                int(stored["chunks"]),
                bool(stored["has_anchor"]),
            )
            past.random()
        except (SafetensorError, KeyError, RuntimeError, TypeError) as error:
            raise ValueError("a checkpoint that is damaged, or is not Helios's") from error
        if (past.anchor.shape, past.history.shape) != (like.anchor.shape, like.history.shape):
            raise ValueError("a checkpoint of another size")
        return past
