"""Silero's voice activity detector: how likely each 32 ms of audio is to be speech."""

import importlib.util
from pathlib import Path

import numpy as np
import onnxruntime
from msgspec import Struct

from duplexfleet.errors import SetupError
from duplexfleet.media.audio import Samples

RATE_HZ = 16_000
FRAME_SAMPLES = 512

_CONTEXT_SAMPLES = 64  # The end of the frame before.
_STATE_SHAPE = 2, 1, 1, 128


class VadState(Struct):
    """One caller's, as float32 bytes."""

    memory: bytes = np.zeros(_STATE_SHAPE, np.float32).tobytes()
    unread: bytes = np.zeros(_CONTEXT_SAMPLES, np.float32).tobytes()


class Vad:
    """Any number of threads may use it at once."""

    def __init__(self, path: str | None) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        file = Path(path).expanduser() if path else _packaged_model()
        try:
            self._network = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
            self.score(np.zeros(FRAME_SAMPLES, np.float32), VadState())
        except Exception as error:
            raise SetupError(
                f"cannot use {file} ({type(error).__name__}): --vad-model takes a file like "
                "Silero's silero_vad_16k_sequence.onnx"
            ) from error

    def score(self, samples: Samples, state: VadState) -> tuple[list[float], VadState]:
        """A probability for each frame that `samples` complete, and the state after them."""
        audio = np.concatenate([np.frombuffer(state.unread, np.float32), samples])
        frames = (len(audio) - _CONTEXT_SAMPLES) // FRAME_SAMPLES
        unread = audio[frames * FRAME_SAMPLES :].tobytes()
        if not frames:
            return [], VadState(state.memory, unread)
        windows = np.lib.stride_tricks.sliding_window_view(audio, _CONTEXT_SAMPLES + FRAME_SAMPLES)
        hidden, cell = np.frombuffer(state.memory, np.float32).reshape(_STATE_SHAPE)
        inputs = {"input": windows[::FRAME_SAMPLES].copy(), "h": hidden, "c": cell}
        scores, *memory = self._network.run(["speech_probs", "hn", "cn"], inputs)
        return scores.ravel().tolist(), VadState(np.stack(memory).tobytes(), unread)


def _packaged_model() -> Path:
    # Found without an import, which would limit torch to one thread for the whole process.
    package = importlib.util.find_spec("silero_vad")
    assert package is not None
    return Path(str(package.origin)).with_name("data") / "silero_vad_16k_sequence.onnx"
