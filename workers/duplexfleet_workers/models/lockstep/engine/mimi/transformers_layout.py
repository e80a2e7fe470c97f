"""Reading Mimi from a folder in transformers' layout, in which `kyutai/mimi` is published.

It has the tensors of Kyutai's own file (see `layout.py`) under other names, except that each
attention layer's input projection is split in three, and two of those are in another order.
"""

import json  # Not `duplexfleet.json`: the engine runs with only torch, numpy and safetensors.
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from duplexfleet_workers.models.lockstep.engine.mimi.layout import (
    MimiConfig,
    Shapes,
    check_shapes,
    mimi_shapes,
)

_CONFIG_FILE = "config.json"
_WEIGHTS_FILE = "model.safetensors"

# The fields of `MimiConfig`, by their names in the config file.
_SIZES = {
    "hidden_size": "width",
    "num_filters": "filters",
    "num_hidden_layers": "layers",
    "num_attention_heads": "heads",
    "intermediate_size": "hidden",
    "sliding_window": "context_steps",
    "codebook_dim": "code_width",
    "num_quantizers": "stored_codebooks",
}
# These change the sound but no tensor's shape, and the codec has only the published values.
_FIXED_SETTINGS = {
    "sampling_rate": 24_000,
    "use_causal_conv": True,
    "pad_mode": "constant",
    "trim_right_ratio": 1.0,
    "hidden_act": "gelu",
    "norm_eps": 1e-5,
    "rope_theta": 10_000,
    "rope_type": "default",
}
# Applied in this order, these turn one of Kyutai's names into transformers'.
_RENAMINGS = {
    r"\.model\.": ".layers.",
    r"(\.conv|\.convtr)+\.": ".conv.",
    r"\.transformer\.": ".",
    r"\.out_proj\.": ".o_proj.",
    r"\.linear(\d)": r".mlp.fc\1",
    r"\.norm1": ".input_layernorm",
    r"\.norm2": ".post_attention_layernorm",
    r"\.layer_scale_1": ".self_attn_layer_scale",
    r"\.layer_scale_2": ".mlp_layer_scale",
    r"\.rvq_first": ".semantic_residual_vector_quantizer",
    r"\.rvq_rest": ".acoustic_residual_vector_quantizer",
    r"\.vq\.": ".",
    r"\._": ".",
    r"\.embedding_sum": ".embed_sum",
}
_JOINED_PROJECTIONS = "in_proj_weight"


def is_mimi_folder(folder: Path) -> bool:
    """Whether the folder's config says that it holds Mimi alone."""
    try:
        settings = json.loads((folder / _CONFIG_FILE).read_bytes())
    except (OSError, ValueError):
        return False  # Moshi needs no config, and its loader reports a damaged one.
    return isinstance(settings, dict) and settings.get("model_type") == "mimi"


def read_mimi_folder(folder: Path) -> tuple[MimiConfig, dict[str, Tensor]]:
    """Return the sizes, and the weights in Kyutai's layout, of a folder that `is_mimi_folder`.

    Raises `OSError`, or a `ValueError` that names the setting or the tensor that does not fit.
    """
    config = _config_of(json.loads((folder / _CONFIG_FILE).read_bytes()))
    if not (path := folder / _WEIGHTS_FILE).is_file():
        raise FileNotFoundError(f"{folder} lacks {_WEIGHTS_FILE}")
    try:
        stored = load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from error

    sources: dict[str, list[str]] = {}
    stored_shapes: Shapes = {}
    for name, (outputs, *rest) in mimi_shapes(config).items():
        parts = sources[name] = _stored_names(name)
        stored_shapes |= dict.fromkeys(parts, (outputs // len(parts), *rest))
    check_shapes(_WEIGHTS_FILE, stored, stored_shapes)
    return config, {
        name: _joined([stored[part] for part in parts], config.heads)
        for name, parts in sources.items()
    }


def _config_of(settings: Mapping[str, Any]) -> MimiConfig:
    """A setting that is left out has the published value, in transformers as here."""
    # transformers 5 saves the rotary settings in a group, and earlier releases beside the others.
    if isinstance(rotary := settings.get("rope_parameters"), dict):
        settings = {**settings, **rotary}
    for name, supported in _FIXED_SETTINGS.items():
        if (value := settings.get(name, supported)) != supported:
            raise ValueError(f"{_CONFIG_FILE} has {name} as {value!r}; only {supported!r} works")
    sizes = {name: settings[name] for name in _SIZES if name in settings}
    for name, size in sizes.items():
        if type(size) is not int or size < 1:
            raise ValueError(f"{_CONFIG_FILE} has {name} as {size!r}, not a positive integer")
    return MimiConfig(**{_SIZES[name]: size for name, size in sizes.items()}, keeps_oldest_key=True)


def _stored_names(name: str) -> list[str]:
    """The names of the tensors that make up the one that Kyutai calls `name`."""
    for pattern, replacement in _RENAMINGS.items():
        name = re.sub(pattern, replacement, name)
    if name.endswith(_JOINED_PROJECTIONS):
        return [name.replace(_JOINED_PROJECTIONS, f"{part}_proj.weight") for part in "qkv"]
    return [name]


def _joined(parts: list[Tensor], heads: int) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    # The rotary embedding turns pairs of channels. transformers takes a pair from the two halves of
    # a head, and Kyutai from neighbours.
    *rotated, values = parts
    paired = [part.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2) for part in rotated]
    return torch.cat([*paired, values])
