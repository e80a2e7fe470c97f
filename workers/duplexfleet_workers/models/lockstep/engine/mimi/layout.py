"""Mimi's sizes, and the names and shapes of the tensors in Kyutai's checkpoint."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

FRAME_SAMPLES = 1920  # 80 ms at 24 kHz.
CODEBOOKS = 8
CODEBOOK_ENTRIES = 2048
STEPS_PER_FRAME = 2  # The transformers run at 25 Hz, the codes at 12.5 Hz.
STRIDES = (4, 5, 6, 8)  # From samples to steps. The decoder takes them in reverse.

DOWNSAMPLE = "downsample.conv.conv.conv.weight"
UPSAMPLE = "upsample.convtr.convtr.convtr.weight"
QUANTISERS = ("quantizer.rvq_first", "quantizer.rvq_rest")  # Semantic, then acoustic.

# Other releases of the `moshi` package save the same tensors under these endings.
_PUBLISHED_ENDINGS = {
    ".in_projs.0.weight": ".in_proj_weight",
    ".in_proj.weight": ".in_proj_weight",
    ".out_projs.0.weight": ".out_proj.weight",
    ".inited": "._initialized",
    ".cluster_size": ".cluster_usage",
    ".embed_avg": ".embedding_sum",
    ".embed_sum": ".embedding_sum",
}

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class MimiConfig:
    """The defaults are those of the published model."""

    width: int = 512
    filters: int = 64  # Channels at the sample rate. They double with every stride.
    layers: int = 8
    heads: int = 8
    hidden: int = 2048
    context_steps: int = 250
    code_width: int = 256
    stored_codebooks: int = 32  # Only the first `CODEBOOKS` are used.
    # Mimi was trained with every step attending to `context_steps` keys, and so it runs on a whole
    # clip. In Kyutai's streaming code a frame's second step overwrites the oldest key of its first,
    # which changes some codes. Moshi is served with that code, so it is the default.
    keeps_oldest_key: bool = False

    @property
    def ring_steps(self) -> int:
        """How many steps' keys and values a row holds, which is always whole frames."""
        return self.context_steps + STEPS_PER_FRAME * self.keeps_oldest_key

    def __post_init__(self) -> None:
        if self.width % (2 * self.heads):
            raise ValueError(f"a width of {self.width} does not make {self.heads} even heads")
        if self.context_steps <= 0 or self.context_steps % STEPS_PER_FRAME:
            raise ValueError(f"a context of {self.context_steps} steps is not whole frames")
        if self.stored_codebooks < CODEBOOKS:
            raise ValueError(f"Mimi needs {CODEBOOKS} codebooks, not {self.stored_codebooks}")


TINY_MIMI = MimiConfig(
    width=32,
    filters=2,
    layers=2,
    heads=2,
    hidden=64,
    context_steps=20,
    code_width=16,
    stored_codebooks=CODEBOOKS,
)


def codebook_names(count: int) -> list[str]:
    semantic, acoustic = QUANTISERS
    layers = [(semantic, 0), *((acoustic, index) for index in range(count - 1))]
    return [f"{quantiser}.vq.layers.{index}._codebook" for quantiser, index in layers]


def mimi_shapes(config: MimiConfig) -> Shapes:
    """Every tensor of the published file."""
    width, code_width = config.width, config.code_width
    shapes = _seanet_shapes(config)
    shapes[DOWNSAMPLE] = (width, width, 2 * STEPS_PER_FRAME)
    shapes[UPSAMPLE] = (width, 1, 2 * STEPS_PER_FRAME)
    for half in ("encoder", "decoder"):
        for index in range(config.layers):
            layer = f"{half}_transformer.transformer.layers.{index}"
            shapes[f"{layer}.self_attn.in_proj_weight"] = (3 * width, width)
            shapes[f"{layer}.self_attn.out_proj.weight"] = (width, width)
            shapes[f"{layer}.linear1.weight"] = (config.hidden, width)
            shapes[f"{layer}.linear2.weight"] = (width, config.hidden)
            for sublayer in (1, 2):
                shapes[f"{layer}.norm{sublayer}.weight"] = (width,)
                shapes[f"{layer}.norm{sublayer}.bias"] = (width,)
                shapes[f"{layer}.layer_scale_{sublayer}.scale"] = (width,)
    for quantiser in QUANTISERS:
        shapes[f"{quantiser}.input_proj.weight"] = (code_width, width, 1)
        shapes[f"{quantiser}.output_proj.weight"] = (width, code_width, 1)
    for codebook in codebook_names(config.stored_codebooks):
        shapes[f"{codebook}._initialized"] = (1,)
        shapes[f"{codebook}.cluster_usage"] = (CODEBOOK_ENTRIES,)
        shapes[f"{codebook}.embedding_sum"] = (CODEBOOK_ENTRIES, code_width)
    return shapes


def _seanet_shapes(config: MimiConfig) -> Shapes:
    shapes: Shapes = {}

    def conv(name: str, inputs: int, outputs: int, kernel: int) -> None:
        shapes[f"{name}.conv.conv.weight"] = (outputs, inputs, kernel)
        shapes[f"{name}.conv.conv.bias"] = (outputs,)

    def residual(name: str, channels: int) -> None:
        conv(f"{name}.block.1", channels, channels // 2, 3)
        conv(f"{name}.block.3", channels // 2, channels, 1)

    channels = config.filters
    conv("encoder.model.0", 1, channels, 7)
    for stage, stride in enumerate(STRIDES):
        residual(f"encoder.model.{3 * stage + 1}", channels)
        conv(f"encoder.model.{3 * stage + 3}", channels, 2 * channels, 2 * stride)
        channels *= 2
    conv("encoder.model.14", channels, config.width, 3)

    conv("decoder.model.0", config.width, channels, 7)
    for stage, stride in enumerate(reversed(STRIDES)):
        transposed = f"decoder.model.{3 * stage + 2}.convtr.convtr"
        shapes[f"{transposed}.weight"] = (channels, channels // 2, 2 * stride)
        channels //= 2
        shapes[f"{transposed}.bias"] = (channels,)
        residual(f"decoder.model.{3 * stage + 3}", channels)
    conv("decoder.model.14", channels, 1, 3)
    return shapes


def mimi_config_of(shapes: Mapping[str, tuple[int, ...]]) -> MimiConfig:
    """Work out the sizes from a file's shapes.

    Shapes tell neither the heads nor the context. Those are taken to be the published model's,
    unless the shapes are exactly those of `TINY_MIMI`.
    """
    found = {_published_name(name): tuple(shape) for name, shape in shapes.items()}
    if found == mimi_shapes(TINY_MIMI):
        return TINY_MIMI

    def outputs(name: str) -> int:
        if not found.get(name):
            raise ValueError(f"the Mimi checkpoint lacks {name}")
        return found[name][0]

    def count(pattern: str) -> int:
        return sum(bool(re.fullmatch(pattern, name)) for name in found)

    return MimiConfig(
        width=outputs(DOWNSAMPLE),
        filters=outputs("encoder.model.0.conv.conv.weight"),
        layers=count(r"encoder_transformer\..*\.linear1\.weight"),
        hidden=outputs("encoder_transformer.transformer.layers.0.linear1.weight"),
        code_width=outputs(f"{QUANTISERS[0]}.input_proj.weight"),
        stored_codebooks=count(r"quantizer\..*\.embedding_sum"),
    )


def checked_weights(config: MimiConfig, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return float32 weights under their published names. A bad tensor raises `ValueError`."""
    found = {_published_name(name): tensor for name, tensor in weights.items()}
    check_shapes("the Mimi checkpoint", found, mimi_shapes(config))
    return {name: tensor.detach().float() for name, tensor in found.items()}


def check_shapes(what: str, tensors: Mapping[str, Tensor], expected: Shapes) -> None:
    if missing := expected.keys() - tensors.keys():
        raise ValueError(f"{what} lacks {min(missing)}")
    if unknown := tensors.keys() - expected.keys():
        raise ValueError(f"{what} has an unknown tensor, {min(unknown)}")
    for name, shape in expected.items():
        if tensors[name].shape != shape:
            raise ValueError(f"{what} has {name} as {tuple(tensors[name].shape)}, not {shape}")


def _published_name(name: str) -> str:
    for ending, published in _PUBLISHED_ENDINGS.items():
        if name.endswith(ending):
            return name.removesuffix(ending) + published
    return name


def random_mimi_weights(config: MimiConfig, seed: int) -> dict[str, Tensor]:
    """A checkpoint whose codes follow the input, and whose audio is at the level of speech."""
    generator = torch.Generator().manual_seed(seed)
    weights = {
        name: _scaled(name, torch.randn(shape, generator=generator))
        for name, shape in mimi_shapes(config).items()
    }
    weights["encoder.model.0.conv.conv.weight"] *= 8  # Speech is about an eighth of full scale.
    weights["decoder.model.14.conv.conv.weight"] *= 0.1
    weights["decoder.model.14.conv.conv.bias"].zero_()
    return weights


def _scaled(name: str, noise: Tensor) -> Tensor:
    """Turn unit noise into a tensor that keeps activations near unit size."""
    if name.endswith("._initialized"):
        return torch.ones_like(noise)
    if name.endswith((".cluster_usage", ".norm1.weight", ".norm2.weight")):
        return 1 + 0.1 * noise
    if name.endswith((".embedding_sum", ".scale")):
        return 0.3 * noise
    if name.endswith(".bias"):
        return 0.02 * noise
    if name == UPSAMPLE:
        return noise / math.sqrt(2)
    # Each output of a transposed convolution sees two steps of its input.
    fan_in = 2 * len(noise) if ".convtr." in name else noise[0].numel()
    return noise / math.sqrt(fan_in)
