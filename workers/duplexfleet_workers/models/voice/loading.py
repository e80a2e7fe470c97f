"""From the voice kind's flags to its stages, with their weights in place."""

import torch

from duplexfleet.errors import SetupError
from duplexfleet_workers.models import hub
from duplexfleet_workers.models.voice.hearing.recognizer import Recognizer
from duplexfleet_workers.models.voice.hearing.vad import Vad
from duplexfleet_workers.models.voice.replies.cascade import Cascade
from duplexfleet_workers.models.voice.replies.local import LocalModel
from duplexfleet_workers.models.voice.replies.omni import OmniModel
from duplexfleet_workers.models.voice.replies.piper import load_voices
from duplexfleet_workers.models.voice.replies.remote import RemoteModel
from duplexfleet_workers.models.voice.replies.seam import ReplyModel
from duplexfleet_workers.models.voice.settings import VoiceSettings
from duplexfleet_workers.models.voice.stages import Stages
from duplexfleet_workers.runtime.batching import ModelThread
from duplexfleet_workers.runtime.plugins import import_adapter

CPU_RECOGNIZER = "openai/whisper-base"
GPU_RECOGNIZER = "openai/whisper-large-v3-turbo"
CPU_WRITER = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPU_WRITER = "Qwen/Qwen3-4B-Instruct-2507"
GPU_CONTEXT_TOKENS = 16_384

# The decoder's attention is plain and causal, and its logits are the head's own.
WRITERS = "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"


def load_stages(settings: VoiceSettings, thread: ModelThread) -> Stages:
    device, dtype = hub.placement(settings)
    if device.type == "cuda" and not settings.llm_url:
        given = settings.model_dump(exclude_unset=True)
        settings = settings.model_copy(update={"context_tokens": GPU_CONTEXT_TOKENS} | given)
    vad = Vad(settings.vad_model)
    name = recognizer_name(settings, device)
    if (architecture := hub.architecture_of(name, "--asr-model")) != "whisper":
        raise SetupError(f"{name} is a {architecture} model: --asr-model takes Whisper")
    replier = _load_replier(settings, device, dtype, thread)
    if replier.audio is None:
        voices = load_voices(settings.tts_voice, device)
        replier = Cascade(replier, voices, thread if device.type == "cpu" else None)
    folder = hub.download(name, "--asr-model")
    with hub.loading(name, device, dtype):
        recognizer = Recognizer(folder, device, dtype, thread)
    return Stages(settings.served_model_name or replier.id, vad, recognizer, replier, settings)


def recognizer_name(settings: VoiceSettings, device: torch.device) -> str:
    return settings.asr_model or (GPU_RECOGNIZER if device.type == "cuda" else CPU_RECOGNIZER)


def writer_name(settings: VoiceSettings, device: torch.device) -> str:
    return settings.model or (GPU_WRITER if device.type == "cuda" else CPU_WRITER)


def _load_replier(
    settings: VoiceSettings, device: torch.device, dtype: torch.dtype, thread: ModelThread
) -> ReplyModel:
    if settings.adapter is not None:
        make = import_adapter(settings.adapter)
        assert callable(make)
        replier: ReplyModel = make()
        return replier
    if settings.llm_url is not None:
        return RemoteModel(settings)
    name = writer_name(settings, device)
    architecture = hub.architecture_of(name)
    if architecture not in (*WRITERS, "qwen3_omni_moe"):
        raise SetupError(
            f"{name} is a {architecture} model: voice runs {', '.join(WRITERS)} and Qwen3-Omni "
            "itself, and any other through --llm-url"
        )
    folder = hub.download(name)
    with hub.loading(name, device, dtype):
        model_type = LocalModel if architecture in WRITERS else OmniModel
        return model_type(name, folder, device, dtype, settings, thread)
