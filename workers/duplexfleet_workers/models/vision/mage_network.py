"""Mage-VL's tensors. Its code comes with the checkpoint; this file holds all that we assume of it.

The checkpoint's public gate takes raw segments and encodes each of them again at every call. We
call the two steps that it is made of, and keep each segment's result from the first.
"""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoProcessor

from duplexfleet_workers.models.common.devices import without_cudnn_attention
from duplexfleet_workers.models.common.text.checkpoints import decoder_for
from duplexfleet_workers.models.common.text.decoder import PromptPart
from duplexfleet_workers.models.common.text.tokens import Vocabulary

_VIDEO_BLOCK = "<|vision_start|><|video_pad|><|vision_end|>"
_QUESTION_PLACEHOLDER = "\0question\0"
_CODEC_PIXELS = 150_000
_CODEC_TIMEOUT_S = 60
_MAX_CLIP_TOKENS = 8192  # For all of a clip's frames. Eight frames of 720p fit without shrinking.
_PIXELS_PER_TOKEN = 32 * 32

MIN_CODEC_FRAMES = 8


@dataclass(frozen=True)
class MageSegment:
    """One clip as the checkpoint's processor gives it."""

    token_ids: Tensor  # Its part of a prompt: timestamps, and a placeholder per merged patch.
    patches: dict[str, Tensor]


class MageNetwork:
    """Owns the checkpoint's model and processor.

    The `read_` methods and `prompt` may run on any thread, and the rest on the model's thread.
    """

    def __init__(
        self, folder: str, device: torch.device, dtype: torch.dtype, attention: str = "sdpa"
    ) -> None:
        self._processor = AutoProcessor.from_pretrained(folder, trust_remote_code=True)
        # `load_whole` cannot be used, because this checkpoint's own `from_pretrained` fails when
        # it is asked which weights are missing.
        model = AutoModelForCausalLM.from_pretrained(
            folder, trust_remote_code=True, dtype=dtype, attn_implementation=attention
        )
        self._model = model.to(device).eval()
        # The checkpoint would load its gate, and import mamba-ssm for it, only at the first use.
        self._gate = model.model._load_streammind_gate()
        self._processor_lock = threading.Lock()
        self._max_frame_pixels = self._processor.video_processor.max_pixels or math.inf
        self.device = device
        self.vocabulary = Vocabulary(self._processor.tokenizer)
        self.decoder = decoder_for(model, model.model.language_model)
        content = [{"type": "video"}, {"type": "text", "text": _QUESTION_PLACEHOLDER}]
        template: str = self._processor.apply_chat_template(
            [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
        )
        opening, rest = template.split(_VIDEO_BLOCK)
        self._before_question, closing = rest.split(_QUESTION_PLACEHOLDER)
        self._prompt_start = self.vocabulary.markup(opening)
        self._prompt_end = self.vocabulary.markup(closing)

    def read_frames(
        self, video: str | list[Any], num_frames: int, target_fps: float
    ) -> MageSegment:
        """`video` is pictures, or the path of a file, which gives at most `num_frames` of them."""
        share_pixels = _MAX_CLIP_TOKENS * _PIXELS_PER_TOKEN // num_frames
        # The processor stores these options on itself during a call, so calls must not overlap.
        with self._processor_lock:
            # A call's own `max_pixels` is read only by the codec backend.
            self._processor.video_processor.max_pixels = min(self._max_frame_pixels, share_pixels)
            # Given a rate, the processor ignores `num_frames`, and only `max_frames` limits it.
            return self._read(
                video, video_backend="frames", max_frames=num_frames, target_fps=target_fps
            )

    def read_codec(self, path: Path) -> MageSegment:
        """Read a clip with the codec backend, which leaves files in the folder of `path`.

        The processor's default is a cache that keeps every clip for ever, so we give it a folder
        that the caller removes.
        """
        config = {
            "patch": 16,
            "max_pixels": _CODEC_PIXELS,
            "cache_root": path.parent,
            "timeout_seconds": _CODEC_TIMEOUT_S,
        }
        return self._read(
            str(path), video_backend="codec", codec_config=config, max_pixels=_CODEC_PIXELS
        )

    def _read(self, video: Any, **options: Any) -> MageSegment:
        inputs = self._processor(
            text=[_VIDEO_BLOCK], videos=[video], return_tensors="pt", padding=False, **options
        )
        names = ("pixel_values", "image_grid_thw", "patch_positions")
        patches = {name: inputs[name] for name in names if name in inputs}
        patches["pixel_values"] = patches["pixel_values"].to(self._model.dtype)
        return MageSegment(inputs["input_ids"][0], patches)

    @torch.inference_mode()
    @without_cudnn_attention()
    def gate_features(self, segment: MageSegment) -> Tensor:
        """Return the gate's input for one segment, as [1, frame, 1, width].

        The gate begins by averaging each frame's patches, so we keep only that mean. Clips of
        different sizes can then be scored together.
        """
        tokens: Tensor = self._model.model._streammind_vision_tokens(**self._on_device(segment))
        return tokens.mean(dim=2, keepdim=True)

    @torch.inference_mode()
    @without_cudnn_attention()
    def gate_score(self, features: Sequence[Tensor]) -> float:
        ends = list(accumulate(part.shape[1] for part in features))
        logits = self._gate(torch.cat(list(features), dim=1), response_positions=ends)
        return _open_probability(logits)

    @torch.inference_mode()
    @without_cudnn_attention()
    def public_gate_score(self, segments: Sequence[MageSegment]) -> float:
        patches = [self._on_device(segment) for segment in segments]
        return _open_probability(self._model.streammind_gate_forward_segments(patches))

    @torch.inference_mode()
    @without_cudnn_attention()
    def embed(self, segment: MageSegment) -> Tensor:
        """Return the segment's part of a prompt.

        The gate's encoding cannot be reused for this, because the checkpoint makes that one with
        rotary frequencies of a lower precision.
        """
        token_ids = segment.token_ids.to(self.device)
        embeddings: Tensor = self._model.get_input_embeddings()(token_ids)
        features = torch.cat(self._model.model.get_image_features(**self._on_device(segment)))
        embeddings[token_ids == self._model.config.image_token_id] = features.to(embeddings.dtype)
        return embeddings

    def prompt(self, segments: Sequence[Tensor], question: str) -> list[PromptPart]:
        question_ids = self.vocabulary.plain(self._before_question + question)
        return [self._prompt_start, *segments, question_ids, self._prompt_end]

    def _on_device(self, segment: MageSegment) -> dict[str, Tensor]:
        return {name: tensor.to(self.device) for name, tensor in segment.patches.items()}


def _open_probability(logits: Tensor) -> float:
    """`logits` is [1, frame, silent or speak]; the verdict is that of the last frame."""
    return float(logits[0, -1].float().softmax(-1)[1])
