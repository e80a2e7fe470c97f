"""The seam between the video kind and whatever makes the pictures."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from duplexfleet.video import VideoSetup
from duplexfleet_workers.models.video.interaction.handler import Handler
from duplexfleet_workers.models.video.settings import VideoSettings

Frames = NDArray[np.uint8]  # Frames by height by width by RGB.
Conditions = Mapping[str, Any]  # By modality. A lazy handler has none until it is first used.


class Clip(ABC):
    """One session's video. Every method runs on the model's thread."""

    @abstractmethod
    def generate(self, conditions: Conditions) -> Generator[None, None, Frames]:
        """Return the next chunk. Yield between steps: other sessions may have their turn there,
        and a session that is stopped goes no further."""

    def checkpoint(self) -> bytes:
        """What the next chunk depends on. Called before the first chunk, and after each."""
        return b""

    def restore(self, checkpoint: bytes) -> None:
        """Called on a new clip, which was opened with the same setup but no picture."""


class VideoPipeline(ABC):
    """Loaded once per worker."""

    id: str
    description: str = ""
    handlers: Mapping[str, Handler[Any, Any]]  # By modality.
    chunk_frames: int
    latent_frames: int  # In a chunk. The camera has a pose for each.
    defaults = VideoSetup(width=640, height=384, fps=16.0)
    size_step_px: int = 2  # Width and height are multiples of it.
    # Those that it reads of `negative_prompt`, `image`, `steps`, `guidance_scale`, and the keys
    # of the options. A caller who gives any other is told that it has no effect.
    honours: frozenset[str] = frozenset()
    default_slots: int = 8

    def __init__(self, settings: VideoSettings) -> None:
        """Load the weights. This runs on the model's thread, so it may block."""

    def complete(self, setup: VideoSetup) -> VideoSetup:
        """Check the options, and work out what depends on them; the server's limits are applied
        to the result. Raise `FleetError` to turn the session away. It must not block."""
        return setup

    @abstractmethod
    def open(self, setup: VideoSetup, picture: Image.Image | None) -> Clip:
        """`setup` has its size, rate and seed. This runs on the model's thread."""
