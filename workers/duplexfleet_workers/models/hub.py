"""Getting checkpoints, by hub name or from a folder, with errors that say what to do."""

import contextlib
import json
import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import GatedRepoError

from duplexfleet.errors import SetupError
from duplexfleet_workers.models.devices import pick_device, pick_dtype
from duplexfleet_workers.runtime.settings import TorchSettings

log = logging.getLogger(__name__)

_FILES = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.py"]


def placement(settings: TorchSettings) -> tuple[torch.device, torch.dtype]:
    try:
        device = pick_device(settings.device)
    except ValueError as error:
        raise SetupError(f"--device {settings.device} is not here ({error}): use auto") from None
    return device, pick_dtype(settings.dtype, device)


def architecture_of(name: str, flag: str = "--model") -> str:
    with fetching(name, flag):
        return str(json.loads(read_file(name, "config.json")).get("model_type"))


def read_file(name: str, file: str) -> bytes:
    """That file alone, so that a mistake does not cost a download. Call it within `fetching`."""
    folder = Path(name).expanduser()
    return Path(folder / file if folder.is_dir() else hf_hub_download(name, file)).read_bytes()


def download(name: str, flag: str = "--model", files: Sequence[str] = _FILES) -> str:
    """Return the checkpoint's folder, fetching it with a progress bar if it is a hub name."""
    if (folder := Path(name).expanduser()).is_dir():
        return str(folder)
    log.info("fetching %s, unless it is cached", name)
    with fetching(name, flag):
        return str(snapshot_download(name, allow_patterns=list(files)))


@contextlib.contextmanager
def fetching(name: str, flag: str) -> Iterator[None]:
    try:
        yield
    except GatedRepoError as error:
        advice = "accept its licence on its page on the hub, and set HF_TOKEN"
        raise SetupError(f"{name} is gated: {advice}") from error
    except Exception as error:
        raise SetupError(
            f"cannot get {name} ({_one_line(error)}): give {flag} a hub name that this machine "
            "can reach, or a path"
        ) from error


@contextlib.contextmanager
def loading(name: str, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    log.info("loading %s on %s in %s", name, device, str(dtype).removeprefix("torch."))
    if transformers := sys.modules.get("transformers"):  # Not every kind needs it.
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
    try:
        yield
    except (ImportError, OSError, ValueError) as error:  # It lacks a package, a file or support.
        raise SetupError(f"cannot load {name}: {_one_line(error)}") from error


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
