"""From a folder of published files, or the name of a random model, to an engine."""

import json  # Not `duplexfleet.json`: the engine runs with only torch, numpy and safetensors.
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from duplexfleet_workers.models.common.attention.choice import choose_attention
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.common.slots import free_gpu_bytes
from duplexfleet_workers.models.lockstep.engine.datatypes import VoicePrompt
from duplexfleet_workers.models.lockstep.engine.depth import DepthTransformer
from duplexfleet_workers.models.lockstep.engine.engine import Engine
from duplexfleet_workers.models.lockstep.engine.kv_cache import KVFormat, RingKVCache
from duplexfleet_workers.models.lockstep.engine.layout import (
    PERSONAPLEX_7B,
    TINY,
    MoshiConfig,
    ReadTensor,
    Shapes,
    moshi_config_of,
    random_weights,
)
from duplexfleet_workers.models.lockstep.engine.mimi.codec import (
    CODEBOOKS,
    TINY_MIMI,
    Mimi,
    MimiConfig,
    mimi_config_of,
    random_mimi_weights,
)
from duplexfleet_workers.models.lockstep.engine.network import MoshiNetwork
from duplexfleet_workers.models.lockstep.engine.sampling import Sampler
from duplexfleet_workers.models.lockstep.engine.streams import PROMPT_STEP_TOKENS
from duplexfleet_workers.models.lockstep.engine.temporal import TemporalTransformer

RANDOM_MODELS = ("random-tiny", "random-7b")
MOSHI_FILE = "model.safetensors"
MIMI_FILE = "tokenizer-e351c8d8-checkpoint125.safetensors"
CONFIG_FILE = "config.json"
VOICES_FILE = "voices.tgz"

CODEC_DTYPE = torch.float32  # As in both published servers.
_CPU_ROWS = 16
_MAX_PLANNED_ROWS = 128  # A small model would get thousands, and a graph for every eight.
_GPU_WORKSPACE_BYTES = 3 * 2**30  # For activations, graphs and the libraries' own buffers.
_OTHER_RINGS = 2  # The cache's spare row, and the prefix cache, which may be as large.
_RANDOM_VOICE_POSITIONS = 50


@dataclass(frozen=True)
class MoshiWeights:
    """A model's files, opened and checked, before anything is put on a device."""

    config: MoshiConfig
    read: ReadTensor
    mimi_config: MimiConfig
    mimi_weights: Mapping[str, Tensor]
    is_personaplex: bool


@dataclass(frozen=True)
class CacheOptions:
    """What decides how much memory a call takes."""

    kv_format: KVFormat = "exact"
    context: int | None = None  # In positions, if it is to be shorter than the model's own.


def load_engine(
    source: str,
    device: torch.device,
    dtype: torch.dtype,
    rows: int | None = None,
    keep_persona: bool = False,
    cache: CacheOptions = CacheOptions(),
    checks: SelfChecks | None = None,
) -> Engine:
    """Raises `ValueError` or `OSError`. Without `rows`, a GPU gets as many as its memory holds."""
    return build_engine(
        open_weights(source, device), device, dtype, rows, keep_persona, cache, checks
    )


def open_weights(source: str, device: torch.device) -> MoshiWeights:
    if source == "random-tiny":
        return _random(TINY, TINY_MIMI, torch.device("cpu"))  # The same on every device.
    if source == "random-7b":
        return _random(PERSONAPLEX_7B, MimiConfig(), device)
    folder = Path(source)
    if not folder.is_dir():
        raise FileNotFoundError(f"{source} is not a folder, nor {' or '.join(RANDOM_MODELS)}")
    settings = _read_settings(folder / CONFIG_FILE)
    shapes, read = _open(folder / MOSHI_FILE)
    try:
        config = moshi_config_of(shapes, settings)
    except ValueError as error:
        raise ValueError(f"{folder / MOSHI_FILE} is not a Moshi model: {error}") from error
    mimi_shapes, read_mimi = _open(folder / MIMI_FILE)
    mimi_weights = {name: read_mimi(name) for name in mimi_shapes}
    is_personaplex = config.depth_steps > CODEBOOKS or (folder / VOICES_FILE).exists()
    return MoshiWeights(config, read, mimi_config_of(mimi_shapes), mimi_weights, is_personaplex)


def build_engine(
    weights: MoshiWeights,
    device: torch.device,
    dtype: torch.dtype,
    rows: int | None = None,
    keep_persona: bool = False,
    cache: CacheOptions = CacheOptions(),
    checks: SelfChecks | None = None,
) -> Engine:
    if rows is not None and rows < 1:
        raise ValueError(f"an engine needs at least one row, not {rows}")

    def read(name: str) -> Tensor:
        return weights.read(name).to(device, dtype)

    def codec_for(rows: int) -> Mimi:
        return Mimi(weights.mimi_config, weights.mimi_weights, rows, device, CODEC_DTYPE)

    if (cache.context or 0) > weights.config.context:
        raise ValueError(f"--context is over the model's own {weights.config.context} frames")
    config = replace(weights.config, context=cache.context or weights.config.context)
    heads, width, checks = config.temporal.heads, config.temporal.width, checks or SelfChecks()
    try:
        is_int8 = cache.kv_format == "int8"
        attend = choose_attention(checks, device, dtype, heads, heads, width // heads, is_int8)
        temporal = TemporalTransformer(config, read, attend)
        depth = DepthTransformer(config, read)
        sampler = Sampler(device)
        if device.type == "cuda":
            rows = _plan_gpu_rows(config, codec_for, device, dtype, cache.kv_format, rows)
        rows = rows or _CPU_ROWS
        kv_cache = RingKVCache(config, rows, device, dtype, cache.kv_format)
        network = MoshiNetwork(config, rows, temporal, kv_cache, depth, sampler, codec_for(rows))
    except torch.OutOfMemoryError as error:
        raise ValueError(f"the model does not fit in the memory of {device}") from error
    return Engine(network, weights.is_personaplex, keep_persona, checks)


def rows_that_fit(
    config: MoshiConfig,
    dtype: torch.dtype,
    codec_row_bytes: int,
    free_bytes: int,
    kv_format: KVFormat = "exact",
) -> int:
    """Count the rows that fit in `free_bytes`, the memory that is left after the weights."""
    ring_bytes = (config.context + 1) * RingKVCache.position_bytes(config, dtype, kv_format)
    spare_bytes = free_bytes - _GPU_WORKSPACE_BYTES - _OTHER_RINGS * ring_bytes
    return max(0, spare_bytes // (ring_bytes + codec_row_bytes))


def random_voice(width: int, seed: int) -> VoicePrompt:
    generator = torch.Generator().manual_seed(seed)
    embeddings = torch.randn(_RANDOM_VOICE_POSITIONS, width, generator=generator)
    return VoicePrompt(embeddings, PROMPT_STEP_TOKENS, PROMPT_STEP_TOKENS)


def _plan_gpu_rows(
    config: MoshiConfig,
    codec_for: Callable[[int], Mimi],
    device: torch.device,
    dtype: torch.dtype,
    kv_format: KVFormat,
    wanted: int | None,
) -> int:
    codec = codec_for(1)  # This stays alive during the measurement, so its weights count as used.
    free_bytes = free_gpu_bytes(device)
    fit = rows_that_fit(config, dtype, codec.row_bytes, free_bytes, kv_format)
    if fit < (wanted or 1):
        raise ValueError(
            f"the {free_bytes / 2**30:.1f} GiB that the weights leave on {device} "
            f"hold {fit} calls, not {wanted or 1}; see --kv-cache and --context"
        )
    return wanted or min(fit, _MAX_PLANNED_ROWS)


def _random(config: MoshiConfig, mimi_config: MimiConfig, device: torch.device) -> MoshiWeights:
    read, mimi_weights = random_weights(config, 0, device), random_mimi_weights(mimi_config, 0)
    return MoshiWeights(config, read, mimi_config, mimi_weights, is_personaplex=True)


def _open(path: Path) -> tuple[Shapes, ReadTensor]:
    """Map the file into memory. A tensor is read only when it is asked for."""
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} lacks {path.name}")
    try:
        file: Any = safe_open(path, framework="pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from error
    names = file.keys()
    return {name: tuple(file.get_slice(name).get_shape()) for name in names}, file.get_tensor


def _read_settings(path: Path) -> Mapping[str, object]:
    try:
        settings = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    if not isinstance(settings, dict):
        raise ValueError(f"{path} is not a JSON object")
    return settings
