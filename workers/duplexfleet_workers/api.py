"""All that a plug-in needs. `docs/models.md` is the guide."""

from duplexfleet_workers.models.vision.hooks import (
    HookSession,
    OutputChunk,
    VisionHooks,
    Window,
)
from duplexfleet_workers.models.vision.viewer import Decision
from duplexfleet_workers.models.voice.replies.prompt import Prompt
from duplexfleet_workers.models.voice.replies.seam import AudioSpec, Meter, ReplyModel
from duplexfleet_workers.runtime.batching import Batcher, ModelThread
from duplexfleet_workers.runtime.seam import Adapter, Checkpoint, Model, ModelSpec
from duplexfleet_workers.runtime.session import Response, Session
from duplexfleet_workers.runtime.settings import ModelSettings

__all__ = [
    "Adapter",
    "AudioSpec",
    "Batcher",
    "Checkpoint",
    "Decision",
    "HookSession",
    "Meter",
    "Model",
    "ModelSettings",
    "ModelSpec",
    "ModelThread",
    "OutputChunk",
    "Prompt",
    "ReplyModel",
    "Response",
    "Session",
    "VisionHooks",
    "Window",
]
