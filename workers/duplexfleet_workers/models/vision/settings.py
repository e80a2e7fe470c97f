"""The vision kind's flags. Those that vLLM-Omni's server has keep their names and defaults."""

from typing import Literal

from pydantic import Field

from duplexfleet.process.settings import DecoderSettings
from duplexfleet_workers.sdk.settings import TorchSettings


class VisionSettings(TorchSettings, DecoderSettings):
    window_size: int = Field(
        default=4, ge=1, le=64, description="windows that the gate and questions see"
    )
    gate_threshold: float = Field(
        default=0.5, ge=0, description="gate score, 0 to 1, that starts a remark"
    )
    num_frames: int = Field(default=8, ge=1, le=64, description="most frames taken from one clip")
    target_fps: float = Field(
        default=1.0, gt=0, le=240, description="frames taken per second of a clip"
    )
    max_new_tokens: int = Field(default=128, ge=1, le=4096, description="longest answer")
    # Four of Mage-VL's largest windows fit the default, with a question and its answer.
    context_tokens: int = Field(
        default=36_864, ge=128, description="on a GPU, the longest prompt and answer together"
    )
    kv_cache_gb: float | None = Field(
        default=None,
        gt=0,
        description="GPU memory for the language model's cache; by default, from what is free",
    )
    video_backend: Literal["frames", "codec"] = Field(
        default="frames", description="how Mage-VL reads a clip"
    )
    attn_impl: Literal["sdpa", "flash_attention_2", "eager"] = Field(
        default="sdpa", description="attention in the vision encoder, where torch runs it"
    )
    int8_encoder: bool = Field(
        default=False, description="keep SmolVLM2's encoder in 8 bits under --dtype float32"
    )
