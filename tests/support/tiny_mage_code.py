"""The remote code of a tiny checkpoint that has Mage-VL's interface, and none of its ability.

It is copied into the checkpoint's folder, so it imports nothing from this project.
"""

import itertools
import re
from types import SimpleNamespace

import av
import numpy as np
import torch
from torch import nn
from transformers import (
    AutoTokenizer,
    BatchFeature,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
    Qwen3Config,
    Qwen3Model,
)
from transformers.modeling_outputs import CausalLMOutputWithPast

WIDTH, PATCH, MERGED = 32, 16, 4
CODEC = 16, 150_000, 150_000
MAX_FRAMES, MAX_PIXELS = 384, 4_000_000


class TinyMageConfig(PreTrainedConfig):
    model_type = "mage_vl"
    sub_configs = {"text_config": Qwen3Config}  # noqa: RUF012

    def __init__(self, text_config=None, image_token_id=0, gate_drift=0.0, **options):
        self.text_config = Qwen3Config(**(text_config or {}))
        self.image_token_id = image_token_id
        self.gate_drift = gate_drift
        super().__init__(**options)


class Gate(nn.Module):
    """Opens when the last frame is much brighter or darker than the frames before it."""

    def forward(self, vision_tokens, response_positions=None):
        assert response_positions[-1] == vision_tokens.shape[1]
        brightness = vision_tokens.mean(dim=2)[..., 0].float()
        so_far = brightness.cumsum(1) / torch.arange(1, brightness.shape[1] + 1)
        speak = 20 * (brightness - so_far).abs() - 3
        return torch.stack([torch.zeros_like(speak), speak], dim=-1)


class Body(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.visual = nn.Linear(3 * PATCH * PATCH * MERGED, WIDTH)
        self.language_model = Qwen3Model(config.text_config)

    def get_image_features(self, pixel_values, image_grid_thw, patch_positions=None):
        merged = pixel_values.reshape(len(pixel_values) // MERGED, -1)
        features = self.visual(merged) + patch_positions[::MERGED, :1] / 100
        features[:, 0] = merged.mean(dim=1)
        return list(features.split((image_grid_thw.prod(-1) // MERGED).tolist()))

    def _streammind_vision_tokens(self, pixel_values, image_grid_thw, patch_positions=None):
        frames = self.get_image_features(pixel_values, image_grid_thw, patch_positions)
        return torch.stack(frames)[None]

    def _load_streammind_gate(self):
        return Gate()


class TinyMage(PreTrainedModel, GenerationMixin):
    config_class = TinyMageConfig
    _supports_sdpa = True

    def __init__(self, config):
        super().__init__(config)
        self.model = Body(config)
        self.lm_head = nn.Linear(WIDTH, config.text_config.vocab_size, bias=False)
        self.post_init()

    @classmethod
    def from_pretrained(cls, folder, *args, **options):
        """Like Mage-VL's, it takes the result for a model, whatever the options."""
        loaded = super().from_pretrained(folder, *args, **options)
        loaded.model.gate_folder = str(folder)
        return loaded

    def get_input_embeddings(self):
        return self.model.language_model.get_input_embeddings()

    def streammind_gate_forward_segments(self, segments):
        tokens = [self.model._streammind_vision_tokens(**segment) for segment in segments]
        ends = list(itertools.accumulate(part.shape[1] for part in tokens))
        logits = Gate()(torch.cat(tokens, dim=1), response_positions=ends)
        return logits + torch.tensor([0, self.config.gate_drift])

    def forward(
        self,
        input_ids,
        attention_mask=None,
        pixel_values=None,
        image_grid_thw=None,
        patch_positions=None,
        **_,
    ):
        embeddings = self.get_input_embeddings()(input_ids)
        features = self.model.get_image_features(pixel_values, image_grid_thw, patch_positions)
        embeddings[input_ids == self.config.image_token_id] = torch.cat(features)
        hidden = self.model.language_model(inputs_embeds=embeddings).last_hidden_state
        return CausalLMOutputWithPast(logits=self.lm_head(hidden))

    def prepare_inputs_for_generation(self, input_ids, **kwargs):
        names = ("pixel_values", "image_grid_thw", "patch_positions")
        return {"input_ids": input_ids} | {name: kwargs[name] for name in names}


class TinyMageProcessor:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.video_processor = SimpleNamespace(max_pixels=MAX_PIXELS)

    @classmethod
    def from_pretrained(cls, folder, **_):
        return cls(AutoTokenizer.from_pretrained(folder, trust_remote_code=True))

    @classmethod
    def register_for_auto_class(cls, *_):
        pass

    def apply_chat_template(self, messages, tokenize, add_generation_prompt):
        video = "<|vision_start|><|video_pad|><|vision_end|>"
        turn = "".join(part.get("text", video) for part in messages[0]["content"])
        return f"<|im_start|>user\n{turn}<|im_end|>\n<|im_start|>assistant\n"

    def __call__(self, text, videos, return_tensors, padding, video_backend, **options):
        clips = [self._frames(video, video_backend, options) for video in videos]
        blocks = iter(clips)
        prompt = re.sub(
            re.escape("<|vision_start|><|video_pad|><|vision_end|>"),
            lambda _: "".join(
                f"<{at:.1f} seconds><|vision_start|>{'<|image_pad|>' * (len(p) // MERGED)}"
                "<|vision_end|>"
                for at, p in next(blocks)
            ),
            text[0],
        )
        frames = list(itertools.chain(*clips))
        inputs = dict(self.tokenizer([prompt], return_tensors=return_tensors))
        inputs["pixel_values"] = torch.cat([patches for _, patches in frames])
        inputs["image_grid_thw"] = torch.tensor([[1, len(p) // 2, 2] for _, p in frames])
        inputs["patch_positions"] = torch.cat(
            [torch.full((len(p), 3), round(at)) for at, p in frames]
        )
        return BatchFeature(inputs)

    def _frames(self, video, video_backend, options):
        max_pixels = MAX_PIXELS
        if isinstance(video, list):
            timed = list(enumerate(video))
        else:
            with av.open(
                video, format="mp4"
            ) as container:  # Blind to rotation, as many readers are.
                timed = [(frame.time, frame.to_image()) for frame in container.decode(video=0)]
                fps = container.streams.video[0].average_rate
            if video_backend == "codec":
                config = options["codec_config"]
                assert (config["patch"], config["max_pixels"], options["max_pixels"]) == CODEC
                assert len(timed) >= 8
                (config["cache_root"] / "canvas.jpg").touch()
                timed = timed[-1:]
            else:
                timed = self._sampled(timed, len(timed) / fps, **options)
                max_pixels = self.video_processor.max_pixels
        return [(at, self._patches(picture, max_pixels)) for at, picture in timed]

    def _sampled(self, timed, length_s, num_frames=8, max_frames=MAX_FRAMES, target_fps=None, **_):
        """As in Mage-VL, a rate wins over `num_frames`, and a call's `max_pixels` is ignored."""
        count = min(max(int(length_s * target_fps), 1), max_frames) if target_fps else num_frames
        indices = np.linspace(0, len(timed) - 1, min(count, len(timed))).round()
        return [timed[int(index)] for index in indices]

    def _patches(self, picture, max_pixels):
        """As in Mage-VL, a token stands for 32 by 32 pixels, so a larger frame has more of them."""
        tokens = max(min(picture.width * picture.height, max_pixels) // (MERGED * PATCH**2), 1)
        rows = 2 * tokens
        pixels = np.array(picture.resize((2 * PATCH, rows * PATCH)), dtype=np.float32) / 255
        return torch.from_numpy(pixels).reshape(2 * rows, -1)
