"""From `--model` to a network with its weights in place."""

from pathlib import Path
from typing import Any

import diffusers
import msgspec
import torch
from transformers import AutoTokenizer, UMT5EncoderModel

from duplexfleet.errors import SetupError, excerpt
from duplexfleet_workers.models.common import hub
from duplexfleet_workers.models.common.weights import load_whole
from duplexfleet_workers.models.video.helios.network import HeliosNetwork, HeliosParts
from duplexfleet_workers.sdk.settings import TorchSettings

_INDEX = "model_index.json"
_PLAIN, _PYRAMID = "HeliosPipeline", "HeliosPyramidPipeline"

# Files are listed by folder, because a repository may also hold a second large transformer that
# only training needs.
_FILES = [
    _INDEX,
    "scheduler/*.json",
    "tokenizer/*.json",
    "tokenizer/*.model",
    *(
        f"{part}/*.{suffix}"
        for part in ("text_encoder", "transformer", "vae")
        for suffix in ("json", "safetensors")
    ),
]


class HeliosVariant(msgspec.Struct, frozen=True):
    """Which Helios a checkpoint is, as its `model_index.json` says."""

    pipeline_class: str = msgspec.field(name="_class_name")
    scheduler: tuple[str | None, ...] = ()  # Its library and its class.
    is_distilled: bool = False
    is_cfg_zero_star: bool = False

    @property
    def is_pyramid(self) -> bool:
        return self.pipeline_class == _PYRAMID

    @property
    def scheduler_class(self) -> str:
        return "HeliosDMDScheduler" if self.is_distilled else "HeliosScheduler"


def load(name: str, settings: TorchSettings) -> tuple[HeliosVariant, HeliosNetwork]:
    device, dtype = hub.placement(settings)
    if device.type == "mps":
        raise SetupError("Helios's schedulers need float64, which mps lacks: use cuda or cpu")
    variant = _variant_of(name)
    folder = Path(hub.download(name, files=_FILES))
    # Diffusers logs an error before it raises it, which would report each failure twice.
    diffusers.utils.logging.set_verbosity(diffusers.utils.logging.CRITICAL)
    diffusers.utils.logging.disable_progress_bar()
    with hub.loading(name, device, dtype):
        network = HeliosNetwork(_load_parts(folder, variant, device, dtype), device, dtype)
        if not variant.is_pyramid and network.stages != 1:
            raise ValueError(f"it is no pyramid, but its scheduler has {network.stages} stages")
    return variant, network


def _load_parts(
    folder: Path, variant: HeliosVariant, device: torch.device, dtype: torch.dtype
) -> HeliosParts:
    def load_model(model_class: Any, part: str, dtype: torch.dtype) -> Any:
        only = {"use_safetensors": True, "local_files_only": True}
        return load_whole(model_class, folder / part, dtype=dtype, **only).to(device)

    scheduler_class = getattr(diffusers, variant.scheduler_class)
    return HeliosParts(
        scheduler_class.from_pretrained(folder / "scheduler", local_files_only=True),
        AutoTokenizer.from_pretrained(
            folder / "tokenizer", local_files_only=True, trust_remote_code=False
        ),
        load_model(UMT5EncoderModel, "text_encoder", dtype),
        load_model(diffusers.HeliosTransformer3DModel, "transformer", dtype),
        load_model(diffusers.AutoencoderKLWan, "vae", torch.float32),
    )


def _variant_of(name: str) -> HeliosVariant:
    advice = "give --model a Helios checkpoint in diffusers' layout"
    folder = Path(name).expanduser()
    if folder.is_dir() and not (folder / _INDEX).is_file():
        raise SetupError(f"{name} has no {_INDEX}: {advice}")
    with hub.fetching(name, "--model"):
        index = hub.read_file(name, _INDEX)
    try:
        variant = msgspec.json.decode(index, type=HeliosVariant)
    except msgspec.DecodeError as error:
        raise SetupError(f"cannot read the {_INDEX} of {name} ({error}): {advice}") from error
    if variant.pipeline_class not in (_PLAIN, _PYRAMID):
        raise SetupError(f"{name} is a {excerpt(variant.pipeline_class)}: {advice}")
    if variant.scheduler[1:] != (variant.scheduler_class,):
        raise SetupError(f"{name} does not use {variant.scheduler_class}: {advice}")
    return variant
