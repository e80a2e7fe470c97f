"""A pipeline with a way of steering of its own: a grey screen whose brightness callers set.

duplexfleet up video --adapter examples.dimmer:Dimmer
"""

from collections.abc import Generator, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray
from PIL import Image

from duplexfleet.video import VideoSetup
from duplexfleet_workers import api


class Light(Struct, frozen=True):
    level: Annotated[float, Meta(ge=0, le=1)]


class LightHandler(api.Handler[Light, Light]):
    payload_type = command_type = state_type = Light

    def start(self, setup: VideoSetup) -> Light:
        return Light(0.5)

    def prepare(self, payload: Light) -> Light:
        return payload

    def advance(
        self, state: Light, arrivals: Sequence[api.Arrival[Light]], boundary: api.Boundary
    ) -> api.Advance[Light]:
        light = arrivals[-1].command if arrivals else state
        ids = [arrival.event_id for arrival in arrivals]
        return api.Advance(light, light.level, started=ids, completed=ids)


class Screen(api.Clip):
    def __init__(self, width: int, height: int) -> None:
        self._shape = Dimmer.chunk_frames, height, width, 3

    def generate(self, conditions: Mapping[str, Any]) -> Generator[None, None, NDArray[np.uint8]]:
        yield
        return np.full(self._shape, 255 * conditions["light"], np.uint8)


class Dimmer(api.VideoPipeline):
    id = "dimmer"
    chunk_frames, latent_frames = 8, 2

    def __init__(self, settings: api.ModelSettings) -> None:
        self.handlers = {"light": LightHandler()}

    def open(self, setup: VideoSetup, picture: Image.Image | None) -> Screen:
        return Screen(*setup.size)
