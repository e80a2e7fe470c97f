"""The settings of a worker, and those that every model has."""

from typing import Literal

from pydantic import Field

from duplexfleet.limits import KIB, MIB
from duplexfleet.settings import MonitorSettings, PlaneSettings, Settings


class WorkerSettings(PlaneSettings, MonitorSettings):
    slots: int | None = Field(
        default=None, ge=1, description="sessions that the worker takes; the model has a default"
    )
    step_timeout_s: float | None = Field(
        default=None,
        gt=0,
        description="seconds in one model step after which the worker counts as stuck",
    )
    max_unread_bytes: int = Field(
        default=64 * MIB,
        ge=512 * KIB,
        description="output that may wait for one client before it pauses",
    )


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
        description="precision of the weights; auto is bfloat16 on CUDA, else float32",
    )
