"""SmolVLM2 on its real weights, where a picture takes seconds to encode and so is encoded once."""

import contextlib
import functools
import json
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from duplexfleet_workers.models.common import hub
from duplexfleet_workers.models.common.text.checkpoints import decoder_for
from duplexfleet_workers.models.common.text.onnx_network import OnnxNetwork
from duplexfleet_workers.models.vision import loading, smolvlm_loading
from duplexfleet_workers.models.vision.smolvlm_network import SmolVLMNetwork

_POSITIONS = "model.vision_model.embeddings.position_embedding.weight"


class _CachingNetwork(SmolVLMNetwork):
    def __init__(self, *args):
        super().__init__(*args)
        self._embeddings = {}

    def encode(self, frames):
        keys = [frame.tobytes() for frame in frames]
        for key, frame in zip(keys, frames, strict=True):
            if key not in self._embeddings:
                (self._embeddings[key],) = super().encode([frame])
        return [self._embeddings[key].clone() for key in keys]


@contextlib.contextmanager
def shared_networks():
    """Load each SmolVLM2 network once inside this block, and encode each picture once with it.

    All the networks share one text decoder, since `write_half_size` changes only the vision
    encoder. So only one of the models that are loaded here may generate at a time.
    """
    decoders = {}

    def shared_decoder(model, body, make_network):
        key = model.device, model.dtype, make_network is None
        if key not in decoders:
            decoders[key] = decoder_for(model, body, make_network and make_network())
        return decoders[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "load_smolvlm", functools.cache(smolvlm_loading.load_smolvlm))
        patch.setattr(smolvlm_loading, "SmolVLMNetwork", _CachingNetwork)
        patch.setattr(smolvlm_loading, "OnnxNetwork", lambda *a: functools.partial(OnnxNetwork, *a))
        patch.setattr(smolvlm_loading, "decoder_for", shared_decoder)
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
