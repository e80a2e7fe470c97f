"""Opening a graph on ONNX Runtime, so that it shares the cores with a worker's other models."""

import math
import os
from pathlib import Path

import onnxruntime

from duplexfleet.process.cores import available_cores


def thread_count() -> int:
    """How many threads one model's step may use."""
    # `duplexfleet up` shares the cores among its workers with this variable, which torch follows
    # and onnxruntime does not.
    given = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(given) if given.isdecimal() else math.ceil(available_cores()), 1)


def open_session(file: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # A thread that spins after its work would take a core from the other stages.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
