"""From `--model` to a backend with its weights in place."""

import json
import logging
from pathlib import Path

import transformers
from huggingface_hub import hf_hub_download, snapshot_download

from duplexfleet.errors import SetupError
from duplexfleet_workers.models.text.checkpoints import pick_device, pick_dtype
from duplexfleet_workers.models.vision.mage import MageBackend
from duplexfleet_workers.models.vision.mage_network import MageNetwork
from duplexfleet_workers.models.vision.settings import VisionSettings
from duplexfleet_workers.models.vision.smolvlm import SmolVLMBackend
from duplexfleet_workers.models.vision.smolvlm_network import SmolVLMNetwork
from duplexfleet_workers.models.vision.viewer import Backend
from duplexfleet_workers.runtime.batching import ModelThread

log = logging.getLogger(__name__)

CPU_DEFAULT = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
GPU_DEFAULT = "HuggingFaceTB/SmolVLM2-2.2B-Instruct"

_FILES = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.py"]


def load_backend(settings: VisionSettings, thread: ModelThread) -> Backend:
    try:
        device = pick_device(settings.device)
    except ValueError as error:
        raise SetupError(f"--device {settings.device} is not here ({error}): use auto") from None
    dtype = pick_dtype(settings.dtype, device)
    name = settings.model or (GPU_DEFAULT if device.type == "cuda" else CPU_DEFAULT)
    is_mage = _check_architecture(name, settings) == "mage_vl"
    folder = download(name)
    log.info("loading %s on %s in %s", name, device, str(dtype).removeprefix("torch."))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    where = folder, device, dtype, settings.attn_impl
    try:
        if is_mage:
            return MageBackend(name, MageNetwork(*where), settings, thread)
        return SmolVLMBackend(name, SmolVLMNetwork(*where), settings, thread)
    except (ImportError, OSError) as error:  # A package or a file that the checkpoint needs.
        raise SetupError(f"cannot load {name}: {_one_line(error)}") from error


def download(name: str) -> str:
    """Return the checkpoint's folder, fetching it with a progress bar if it is a hub name."""
    if (folder := Path(name).expanduser()).is_dir():
        return str(folder)
    log.info("fetching %s, unless it is cached", name)
    try:
        return str(snapshot_download(name, allow_patterns=_FILES))
    except Exception as error:
        raise _unavailable(name, error) from error


def _check_architecture(name: str, settings: VisionSettings) -> str:
    """From the configuration alone, so that a mistake does not cost a download of the weights."""
    folder = Path(name).expanduser()
    try:
        path = folder / "config.json" if folder.is_dir() else hf_hub_download(name, "config.json")
        architecture = str(json.loads(Path(path).read_bytes()).get("model_type"))
    except Exception as error:
        raise _unavailable(name, error) from error
    if architecture not in ("smolvlm", "mage_vl"):
        raise SetupError(f"{name} is a {architecture} model: vision serves SmolVLM2 and Mage-VL")
    if architecture == "mage_vl" and not settings.trust_remote_code:
        raise SetupError(f"{name} brings its own code: read it, then add --trust-remote-code")
    if architecture == "smolvlm" and settings.video_backend == "codec":
        raise SetupError("--video-backend codec is for Mage-VL: leave it out for SmolVLM2")
    return architecture


def _unavailable(name: str, error: Exception) -> SetupError:
    return SetupError(
        f"cannot get {name} ({_one_line(error)}): give --model a hub name that this machine can "
        "reach, or a checkpoint's folder"
    )


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
