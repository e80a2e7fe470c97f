"""Getting checkpoints, by hub name or from a folder, with errors that say what to do.

ONNX models are fetched through this too, so importing it must not need torch.
"""

import contextlib
import errno
import json
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import GatedRepoError

from duplexfleet.errors import SetupError
from duplexfleet_workers.models.common.checks import require_imports
from duplexfleet_workers.sdk.settings import TorchSettings

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

_FILES = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.py"]
_WRITE_ERRORS = errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR


class _RemoteCode(NamedTuple):
    """What we know of a checkpoint that brings its own code."""

    revision: str  # The one that our calls are written for. A later push to the hub is not run.
    extra: str
    modules: tuple[str, ...]  # What its code imports, some of it only when a caller needs it.


# By hub name in lower case, since the hub ignores case.
_REMOTE_CODE = {
    "microsoft/mage-vl": _RemoteCode(
        "d88b153285f1633a61b2f693c59c8576693af185",
        "mage",
        # mamba-ssm can be installed without its CUDA kernel, which the gate needs.
        ("torchvision", "cv2", "mamba_ssm", "selective_scan_cuda"),
    ),
}


def placement(settings: TorchSettings) -> tuple["torch.device", "torch.dtype"]:
    from duplexfleet_workers.models.common.devices import pick_device, pick_dtype

    try:
        device = pick_device(settings.device)
    except ValueError as error:
        raise SetupError(f"--device {settings.device} is not here ({error}): use auto") from None
    return device, pick_dtype(settings.dtype, device)


def is_quantised(settings: TorchSettings) -> bool:
    """Whether models may run in 8 bits, as they do on a CPU unless `--dtype` names a precision."""
    return settings.dtype == "auto" and placement(settings)[0].type == "cpu"


def architecture_of(name: str, flag: str = "--model") -> str:
    with fetching(name, flag):
        # transformers writes configs with the standard `json`, and so with `Infinity` and `NaN`,
        # which orjson refuses.
        return str(json.loads(read_file(name, "config.json")).get("model_type"))


def read_file(name: str, file: str) -> bytes:
    """Read one file of a checkpoint, so that a wrong name is found before a long download.

    Call this within `fetching`, which turns its errors into `SetupError`.
    """
    if (folder := Path(name).expanduser()).is_dir():
        return (folder / file).read_bytes()
    return Path(hf_hub_download(name, file, revision=_revision(name))).read_bytes()


def download(name: str, flag: str = "--model", files: Sequence[str] = _FILES) -> str:
    """Return the checkpoint's folder, fetching it with a progress bar if it is a hub name.

    The packages that its own code is known to need are checked first.
    """
    if (folder := Path(name).expanduser()).is_dir():
        return str(folder)
    if code := _REMOTE_CODE.get(name.lower()):
        require_imports(name, code.extra, *code.modules)
    log.info("fetching %s, unless it is cached", name)
    with fetching(name, flag):
        return str(snapshot_download(name, revision=_revision(name), allow_patterns=list(files)))


def _revision(name: str) -> str | None:
    code = _REMOTE_CODE.get(name.lower())
    return code.revision if code else None


@contextlib.contextmanager
def fetching(name: str, flag: str) -> Iterator[None]:
    """Turn a failure to get the checkpoint `name` into a `SetupError` that points at `flag`."""
    try:
        yield
    except GatedRepoError as error:
        advice = "accept its licence on its page on the hub, and set HF_TOKEN"
        raise SetupError(f"{name} is gated: {advice}") from error
    except Exception as error:
        _raise_if_cache_is_unwritable(name, error)
        raise SetupError(
            f"cannot get {name} ({_one_line(error)}): give {flag} a hub name that this machine "
            "can reach, or a path"
        ) from error


@contextlib.contextmanager
def loading(
    name: str, device: "torch.device", dtype: "torch.dtype", is_quantised: bool = False
) -> Iterator[None]:
    """Log the load, quieten transformers, and turn the usual failures into `SetupError`."""
    precision = "8 bits" if is_quantised else str(dtype).removeprefix("torch.")
    log.info("loading %s on %s in %s", name, device, precision)
    if transformers := sys.modules.get("transformers"):  # Not every kind imports transformers.
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
    try:
        yield
    except (ImportError, OSError, ValueError) as error:
        _raise_if_cache_is_unwritable(name, error)  # A checkpoint's own code is copied there.
        # A package or a file is missing, or the checkpoint is of a sort that is not supported.
        raise SetupError(f"cannot load {name}: {_one_line(error)}") from error


def _raise_if_cache_is_unwritable(name: str, error: Exception) -> None:
    # The hub's native downloader reports the system's error only as text, with no errno.
    cause = next((text for text in map(os.strerror, _WRITE_ERRORS) if text in str(error)), None)
    if cause is None:
        return
    folders = [Path(constants.HF_HOME), Path(constants.HF_HUB_CACHE)]
    if isinstance(error, OSError) and error.filename:
        # The path is above the folder if the folder itself could not be made.
        path = Path(os.fsdecode(error.filename))
        folders = [f for f in folders if path.is_relative_to(f) or f.is_relative_to(path)]
    elif Path(name).expanduser().is_dir():
        return  # The checkpoint's own folder could not be read.
    if folders:
        raise SetupError(
            f"the model volume {folders[0]} is not writable ({cause}), so {name} cannot be stored: "
            f"give user {os.geteuid()} write access and room there, or point HF_HOME elsewhere"
        ) from error


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
