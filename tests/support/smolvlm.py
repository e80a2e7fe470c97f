"""SmolVLM2 on its real weights, where a picture takes seconds to encode and so is encoded once."""

import contextlib
import functools
import json
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from duplexfleet_workers.models import hub
from duplexfleet_workers.models.vision import loading
from duplexfleet_workers.models.vision.smolvlm_network import SmolVLMNetwork

_POSITIONS = "model.vision_model.embeddings.position_embedding.weight"
_embeddings = {}


class _RememberingNetwork(SmolVLMNetwork):
    def encode(self, frames):
        keys = [(self.device, self._model.dtype, frame.tobytes()) for frame in frames]
        for key, frame in zip(keys, frames, strict=True):
            if key not in _embeddings:
                (_embeddings[key],) = super().encode([frame])
        return [_embeddings[key].clone() for key in keys]


@contextlib.contextmanager
def one_network():
    """Models that are loaded inside share a network, so only one of them may work at a time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "SmolVLMNetwork", functools.cache(_RememberingNetwork))
        yield


def write_half_size(folder):
    """The same weights for pictures of half the width and height, at a fifth of the cost.

    It keeps every other position, as transformers itself does for a picture of that size.
    """
    real = Path(hub.download(loading.CPU_DEFAULT))
    config = json.loads((real / "config.json").read_text())
    vision = config["vision_config"]
    side = vision["image_size"] // vision["patch_size"]
    vision["image_size"] //= 2
    weights = load_file(real / "model.safetensors")
    grid = weights[_POSITIONS].unflatten(0, (side, side))
    weights[_POSITIONS] = grid[::2, ::2].flatten(0, 1)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    for file in real.iterdir():
        if not (folder / file.name).exists():
            (folder / file.name).symlink_to(file)
    return str(folder)
