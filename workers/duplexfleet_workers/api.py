"""All that a plug-in needs. `docs/models.md` is the guide."""

from duplexfleet_workers.models.video.interaction.camera import CameraHandler, CameraPath
from duplexfleet_workers.models.video.interaction.handler import Advance, Arrival, Boundary, Handler
from duplexfleet_workers.models.video.interaction.prompt import PromptHandler
from duplexfleet_workers.models.video.pipeline import Clip, VideoPipeline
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
from duplexfleet_workers.runtime.response import Response
from duplexfleet_workers.runtime.seam import Adapter, Model, ModelSpec
from duplexfleet_workers.runtime.session import Session
from duplexfleet_workers.runtime.settings import ModelSettings

__all__ = [
    "Adapter",
    "Advance",
    "Arrival",
    "AudioSpec",
    "Batcher",
    "Boundary",
    "CameraHandler",
    "CameraPath",
    "Clip",
    "Decision",
    "Handler",
    "HookSession",
    "Meter",
    "Model",
    "ModelSettings",
    "ModelSpec",
    "ModelThread",
    "OutputChunk",
    "Prompt",
    "PromptHandler",
    "ReplyModel",
    "Response",
    "Session",
    "VideoPipeline",
    "VisionHooks",
    "Window",
]
