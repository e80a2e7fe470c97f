"""The video kind's flags."""

from typing import Literal

from pydantic import Field

from duplexfleet.limits import MAX_CLIP_S
from duplexfleet.process.settings import DecoderSettings
from duplexfleet_workers.sdk.settings import TorchSettings

PREVIEW = "preview"
GPU_DEFAULT = "BestWishYsh/Helios-Distilled"


class VideoSettings(TorchSettings, DecoderSettings):
    max_pixels: int = Field(default=1280 * 720, ge=64 * 64, description="in one generated frame")
    max_steps: int = Field(default=50, ge=1, description="most denoising steps that one may ask")
    max_length_s: float = Field(
        default=MAX_CLIP_S, gt=0, description="longest video that a caller may ask for, in seconds"
    )
    max_open_ended_s: float | None = Field(
        default=None, gt=0, description="seconds at which a video with no length is ended"
    )
    ahead_chunks: float = Field(
        default=1.0, ge=0, description="how many chunks before its playback a chunk is begun"
    )
    compile_blocks: Literal["auto", "on", "off"] = Field(
        default="auto", description="compile Helios's transformer at the start; auto: on CUDA"
    )
