"""The interface between the video kind and a model that generates frames."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from duplexfleet.video import VideoSetup
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.video.interaction.handler import Handler
from duplexfleet_workers.models.video.settings import VideoSettings

Frames = NDArray[np.uint8]  # Frames by height by width by RGB.
Conditions = Mapping[str, Any]  # By modality. A lazy handler has none until it is first used.


class Clip(ABC):
    """One session's video. Every method runs on the model's thread. An error ends the session."""

    @abstractmethod
    def generate(self, conditions: Conditions) -> Generator[None, None, Frames]:
        """Generate the next chunk, and return its frames.

        Yield between steps. Other sessions' steps run there, and a stopped session's generator is
        closed there.
        """

    def checkpoint(self) -> bytes:
        """Return what the next chunk depends on. Called before the first chunk, and after each."""
        return b""

    def restore(self, checkpoint: bytes) -> None:
        """Called on a new clip, which was opened with the same setup but no picture."""


class VideoPipeline(ABC):
    """A video model. Each worker loads one, and opens a `Clip` from it for each session."""

    id: str
    description: str = ""
    handlers: Mapping[str, Handler[Any, Any]]  # By modality.
    chunk_frames: int
    latent_frames: int  # In a chunk. The camera has a pose for each.
    defaults = VideoSetup(width=640, height=384, fps=16.0)
    size_step_px: int = 2  # Width and height are multiples of it.
    # The optional settings that the pipeline reads: any of `negative_prompt`, `image`, `steps` and
    # `guidance_scale`, and keys of `options_json`. A caller is told that others have no effect.
    honours: frozenset[str] = frozenset()
    default_slots: int = 8

    def __init__(self, settings: VideoSettings) -> None:
        """Load the weights. This runs on the model's thread, so it may block."""

    def warm_up_device(self, checks: SelfChecks) -> None:
        """Compile and warm up for the default size, on the model's thread and with no deadline."""

    def complete(self, setup: VideoSetup) -> VideoSetup:
        """Check the options, and fill in the settings that depend on them, without blocking.

        The server's limits are applied to the result. Raise `FleetError` to refuse the session.
        """
        return setup

    @abstractmethod
    def open(self, setup: VideoSetup, picture: Image.Image | None) -> Clip:
        """Start a clip, on the model's thread. `setup` has its size, rate and seed filled in."""
