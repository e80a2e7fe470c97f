"""Mage-VL's tensors. Its code comes with the checkpoint; this file holds all that we assume of it.

The checkpoint's public gate takes raw segments and encodes each of them again at every call. We
call the two steps that it is made of, and keep each segment's result from the first.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoProcessor

from duplexfleet_workers.models.text.checkpoints import decoder_for
from duplexfleet_workers.models.text.decoder import PromptPart
from duplexfleet_workers.models.text.tokens import Vocabulary

_VIDEO_BLOCK = "<|vision_start|><|video_pad|><|vision_end|>"
_QUESTION_MARK = "\0question\0"
_CODEC_PIXELS = 150_000
_CODEC_TIMEOUT_S = 60

MIN_CODEC_FRAMES = 8


@dataclass(frozen=True)
class Segment:
    """One clip as the checkpoint's processor gives it."""

    token_ids: Tensor  # Its part of a prompt: timestamps, and a placeholder per merged patch.
    patches: dict[str, Tensor]


class MageNetwork:
    def __init__(
        self, folder: str, device: torch.device, dtype: torch.dtype, attention: str = "sdpa"
    ) -> None:
        self._processor = AutoProcessor.from_pretrained(folder, trust_remote_code=True)
        # Not `load_whole`: its own `from_pretrained` fails if asked which weights are missing.
        model = AutoModelForCausalLM.from_pretrained(
            folder, trust_remote_code=True, dtype=dtype, attn_implementation=attention
        )
        self._model = model.to(device).eval()
        self._sampling = threading.Lock()
        self.device = device
        self.vocabulary = Vocabulary(self._processor.tokenizer)
        self.decoder = decoder_for(model, model.model.language_model)
        content = [{"type": "video"}, {"type": "text", "text": _QUESTION_MARK}]
        template: str = self._processor.apply_chat_template(
            [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
        )
        opening, rest = template.split(_VIDEO_BLOCK)
        self._between, closing = rest.split(_QUESTION_MARK)
        self._opening = self.vocabulary.markup(opening)
        self._closing = self.vocabulary.markup(closing)

    def read_frames(self, video: str | list[Any], num_frames: int, target_fps: float) -> Segment:
        """`video` is a file's path, or pictures."""
        with self._sampling:  # The processor keeps these options on itself for the call.
            return self._read(
                video, video_backend="frames", num_frames=num_frames, target_fps=target_fps
            )

    def read_codec(self, path: Path) -> Segment:
        """It writes beside `path`. By default it would keep every clip in a cache for ever."""
        config = {
            "patch": 16,
            "max_pixels": _CODEC_PIXELS,
            "cache_root": path.parent,
            "timeout_seconds": _CODEC_TIMEOUT_S,
        }
        return self._read(
            str(path), video_backend="codec", codec_config=config, max_pixels=_CODEC_PIXELS
        )

    def _read(self, video: Any, **options: Any) -> Segment:
        inputs = self._processor(
            text=[_VIDEO_BLOCK], videos=[video], return_tensors="pt", padding=False, **options
        )
        names = ("pixel_values", "image_grid_thw", "patch_positions")
        patches = {name: inputs[name] for name in names if name in inputs}
        patches["pixel_values"] = patches["pixel_values"].to(self._model.dtype)
        return Segment(inputs["input_ids"][0], patches)

    @torch.inference_mode()
    def gate_features(self, segment: Segment) -> Tensor:
        """[1, frame, 1, width]. The gate begins by averaging each frame's patches, so we keep only
        that mean, and clips of different sizes can then be scored together."""
        tokens: Tensor = self._model.model._streammind_vision_tokens(**self._on_device(segment))
        return tokens.mean(dim=2, keepdim=True)

    @torch.inference_mode()
    def gate_score(self, features: Sequence[Tensor]) -> float:
        ends = list(accumulate(part.shape[1] for part in features))
        gate = self._model.model._load_streammind_gate()
        return _speak_probability(gate(torch.cat(list(features), dim=1), response_positions=ends))

    @torch.inference_mode()
    def public_gate_score(self, segments: Sequence[Segment]) -> float:
        patches = [self._on_device(segment) for segment in segments]
        return _speak_probability(self._model.streammind_gate_forward_segments(patches))

    @torch.inference_mode()
    def embed(self, segment: Segment) -> Tensor:
        """The segment's part of a prompt. It cannot share the gate's encoding, which the checkpoint
        makes with rotary frequencies of a lower precision."""
        token_ids = segment.token_ids.to(self.device)
        embeddings: Tensor = self._model.get_input_embeddings()(token_ids)
        features = torch.cat(self._model.model.get_image_features(**self._on_device(segment)))
        embeddings[token_ids == self._model.config.image_token_id] = features.to(embeddings.dtype)
        return embeddings

    def prompt(self, segments: Sequence[Tensor], question: str) -> list[PromptPart]:
        asked = self.vocabulary.plain(self._between + question)
        return [self._opening, *segments, asked, self._closing]

    def _on_device(self, segment: Segment) -> dict[str, Tensor]:
        return {name: tensor.to(self.device) for name, tensor in segment.patches.items()}


def _speak_probability(logits: Tensor) -> float:
    """`logits` is [1, frame, silent or speak]; the verdict is that of the last frame."""
    return float(logits[0, -1].float().softmax(-1)[1])
