"""The plain data that goes into the engine and comes out of it."""

import io
import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

STREAMS = 17  # Text, the agent's eight codebooks, then the caller's eight.
MAX_TOP_K = 2048
MAX_SEED = 2**63 - 1

_VOICE_RING_COLUMNS = 4


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 is greedy, and a `top_k` of 0 sets no limit."""

    text_temperature: float = 0.7
    text_top_k: int = 25
    audio_temperature: float = 0.8
    audio_top_k: int = 250
    text_seed: int = 0
    audio_seed: int = 0

    def check(self) -> None:
        for name, temperature, top_k, seed in (
            ("text", self.text_temperature, self.text_top_k, self.text_seed),
            ("audio", self.audio_temperature, self.audio_top_k, self.audio_seed),
        ):
            if not 0 <= temperature < math.inf:
                raise ValueError(f"{name}_temperature must be finite and not negative")
            if not 0 <= top_k <= MAX_TOP_K:
                raise ValueError(f"{name}_top_k must be from 0 to {MAX_TOP_K}")
            if not 0 <= seed <= MAX_SEED:
                raise ValueError(f"{name}_seed must be from 0 to {MAX_SEED}")


@dataclass(frozen=True, eq=False)
class Voice:
    """What the temporal model read while it heard a sample of the voice."""

    embeddings: Tensor  # [position, width]
    next_tokens: NDArray[np.int64]  # [stream] The position after those.
    delayed_tokens: NDArray[np.int64]  # [stream] The one after that, of the delayed streams only.


@dataclass(frozen=True)
class Priming:
    """With neither a voice nor a persona there is no prompt at all, as Moshi expects."""

    voice: Voice | None
    persona_tokens: tuple[int, ...]  # With the <system> tags.


@dataclass(frozen=True)
class Frame:
    audio: NDArray[np.float32]  # Zeros while the delay fills.
    text_token: int
    tokens: NDArray[np.int16]  # [stream] This step's record, for `Past`.


@dataclass(frozen=True)
class Past:
    """What another engine needs to go on with a call."""

    tokens: NDArray[np.int16]  # [frame, stream] The last `Engine.history_frames` records at most.
    frames: int  # Since the prompt, in all.
    codec: bytes | None = None  # From `Engine.codec_state`.
    recent_audio: NDArray[np.float32] | None = None  # Failing that, the caller's last whole frames.


def load_voice(data: bytes, width: int) -> Voice:
    """Read one of PersonaPlex's `.pt` files, running no code from it."""
    try:
        saved = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:  # The unpickler raises nearly every kind for a damaged file.
        raise ValueError("the voice is not a PyTorch file of plain tensors") from error
    fields = saved if isinstance(saved, dict) else {}
    embeddings, ring = fields.get("embeddings"), fields.get("cache")
    if not isinstance(embeddings, Tensor) or not isinstance(ring, Tensor):
        raise ValueError("the voice lacks the tensors `embeddings` and `cache`")
    if embeddings.shape[1:] != (1, 1, width) or not len(embeddings):
        raise ValueError(
            f"the voice's embeddings are {list(embeddings.shape)}, not [frames, 1, 1, {width}]"
        )
    if not embeddings.is_floating_point() or not embeddings.isfinite().all():
        raise ValueError("the voice's embeddings are not all finite floating-point numbers")
    if ring.shape != (1, STREAMS, _VOICE_RING_COLUMNS) or ring.dtype != torch.int64:
        raise ValueError(f"the voice's cache is not int64 [1, {STREAMS}, {_VOICE_RING_COLUMNS}]")
    columns = ring[0].roll(-len(embeddings), dims=1).T.numpy()
    return Voice(embeddings.detach().reshape(-1, width), columns[0], columns[1])
