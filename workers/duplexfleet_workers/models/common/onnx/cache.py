"""Keeping the graphs that checkpoints were converted to, beside the hub's own cache."""

import contextlib
import hashlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import onnxruntime
from huggingface_hub import constants

from duplexfleet_workers.models.common.onnx.graph import GraphWriter, writing_graph
from duplexfleet_workers.models.common.onnx.sessions import open_session, thread_count

log = logging.getLogger(__name__)

Conversion = Callable[[GraphWriter], None]

_GRAPH_FILE = "graph.onnx"
_SCRATCH_PREFIX = "converting-"
_ABANDONED_AFTER_S = 1800  # Far longer than a conversion takes.


def open_converted(
    checkpoint: str, graph_name: str, convert: Conversion
) -> onnxruntime.InferenceSession:
    """Open the graph that `convert` writes for the folder `checkpoint`, converting it only once.

    `graph_name` carries a version, such as "text-v1", which must change whenever `convert` would
    write another graph: old and new workers share the cache during an upgrade. A model volume may
    be read-only or full, and the worker then converts at each start.
    """
    cached = Path(constants.HF_ASSETS_CACHE, "duplexfleet", graph_name, _fingerprint(checkpoint))
    try:
        if not (cached / _GRAPH_FILE).exists():
            log.info("converting %s for ONNX Runtime, into %s", checkpoint, cached)
            _store(cached, convert)
    except OSError as error:
        log.warning("cannot keep the converted model (%s), so each start converts it", error)
        with tempfile.TemporaryDirectory() as scratch:
            return open_session(_write(Path(scratch), convert), thread_count())
    try:
        return open_session(cached / _GRAPH_FILE, thread_count())
    except Exception as error:  # ONNX Runtime's errors have no base class of their own.
        raise ValueError(f"delete {cached} to have it converted again: {error}") from error


def _fingerprint(checkpoint: str) -> str:
    """It changes when a file of the checkpoint does. Reading the weights would take too long."""
    folder = Path(checkpoint).resolve()
    files = sorted(path for path in folder.iterdir() if path.is_file())
    stamps = [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(ascii(stamps).encode()).hexdigest()[:24]


def _store(cached: Path, convert: Conversion) -> None:
    # The folder appears whole or not at all, because several workers may start at once.
    cached.parent.mkdir(parents=True, exist_ok=True)
    _delete_abandoned_conversions(cached.parent)
    with tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=cached.parent) as scratch:
        (staged := Path(scratch, "staged")).mkdir()
        _write(staged, convert)
        for file in staged.iterdir():  # Or a power cut could leave the name without the contents.
            with file.open("rb") as written:
                os.fsync(written)
        try:
            staged.rename(cached)
        except OSError:
            if not (cached / _GRAPH_FILE).exists():
                raise


def _delete_abandoned_conversions(folder: Path) -> None:
    """A worker that is killed while it converts leaves its scratch folder behind."""
    for scratch in folder.glob(f"{_SCRATCH_PREFIX}*"):
        with contextlib.suppress(OSError):  # Another worker may be deleting it too.
            if time.time() - scratch.stat().st_mtime > _ABANDONED_AFTER_S:
                shutil.rmtree(scratch)


def _write(folder: Path, convert: Conversion) -> Path:
    with writing_graph(folder / _GRAPH_FILE) as graph:
        convert(graph)
    return folder / _GRAPH_FILE
