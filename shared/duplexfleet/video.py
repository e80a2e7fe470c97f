"""The settings of a video that is steered while it is generated.

They travel inside events and checkpoints, so names and defaults are part of the stored format.
"""

from duplexfleet.conversation import Notice, Record

__all__ = ["VideoSetup"]


class VideoSetup(Record, frozen=True, tag=True):
    """What is `None` is left to the pipeline. With no length, the video goes on until stopped."""

    prompt: str = ""
    negative_prompt: str | None = None
    image: bytes | None = None  # A picture's file, to start from.
    width: int | None = None
    height: int | None = None
    fps: float | None = None
    num_frames: int | None = None
    seconds: float | None = None  # Counts only without `num_frames`.
    seed: int | None = None
    steps: int | None = None
    guidance_scale: float | None = None
    options_json: bytes = b"{}"  # An object, whose keys only a pipeline knows.

    # The worker's answer.
    chunk_frames: int | None = None
    ahead_s: float | None = None  # How long before its playback a chunk is begun.
    modalities: tuple[str, ...] = ()  # What an interaction may steer.
    notices: tuple[Notice, ...] = ()  # What was asked for and has no effect.

    @property
    def size(self) -> tuple[int, int]:
        """Width and height, once the worker has settled them."""
        assert self.width is not None
        assert self.height is not None
        return self.width, self.height
