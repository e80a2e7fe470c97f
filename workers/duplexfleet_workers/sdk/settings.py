"""The settings that every model has."""

from typing import Literal

from pydantic import Field

from duplexfleet.process.settings import Settings


class ModelSettings(Settings):
    """A model subclasses this to add flags of its own."""

    model: str | None = Field(
        default=None, min_length=1, description="checkpoint: a hub name or a folder"
    )
    device: str = Field(
        default="auto",
        pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$",
        description="auto, cpu, cuda, cuda:N or mps",
    )
    adapter: str | None = Field(
        default=None, description="MODULE:ATTRIBUTE of a model class, or of the kind's own hooks"
    )
    trust_remote_code: bool = Field(
        default=False, description="run the code that comes with a checkpoint"
    )


class TorchSettings(ModelSettings):
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto",
        description="precision of the weights; auto is bfloat16 on CUDA, mostly 8 bits on a CPU",
    )
