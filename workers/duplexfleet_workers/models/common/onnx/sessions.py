"""Opening a graph on ONNX Runtime, so that it shares the cores with a worker's other models."""

import functools
import math
import os
from pathlib import Path

import onnxruntime

from duplexfleet.process.cores import available_cores

# Each graph has threads of its own, and a step over a few tokens is too short to keep many busy.
_MAX_DEFAULT_THREADS = 8


def thread_count() -> int:
    """How many threads one model's step may use."""
    # `duplexfleet up` shares the cores among its workers with this variable, which torch follows
    # and onnxruntime does not.
    given = os.environ.get("OMP_NUM_THREADS", "")
    default = min(math.ceil(available_cores()), _MAX_DEFAULT_THREADS)
    return max(int(given) if given.isdecimal() else default, 1)


def open_session(file: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # A thread that spins after its work would take a core from the other stages.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    _register_shared_arena()
    options.add_session_config_entry("session.use_env_allocators", "1")
    return onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])


@functools.cache
def _register_shared_arena() -> None:
    """An arena never shrinks. With one for each graph, a worker would hold all of their peaks."""
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({}))
