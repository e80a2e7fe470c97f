"""Checks of the voice kind's flags and packages. It imports none of the optional packages."""

import importlib.util
from collections.abc import Collection

from duplexfleet.errors import MissingExtraError, SetupError
from duplexfleet_workers.models.common.checks import adapter_class, plug_in_class
from duplexfleet_workers.models.voice.reply_model import ReplyModel
from duplexfleet_workers.models.voice.settings import StagePrefix, VoiceSettings
from duplexfleet_workers.models.voice.stt.recognizer import Recognizer
from duplexfleet_workers.models.voice.tts.synthesizer import Synthesizer

INTERFACES: dict[StagePrefix, type] = {"asr": Recognizer, "llm": ReplyModel, "tts": Synthesizer}

# By the end of the extra's name. Every voice worker needs "core", and each other one includes it.
_MODULES = {
    "core": ("httpx", "icu4py", "onnxruntime"),
    "asr": ("onnx", "silero_vad", "torch", "transformers"),
    "llm": ("llguidance", "onnx", "silero_vad", "torch", "transformers"),
    "tts": ("huggingface_hub", "piper"),
}


def check_settings(settings: VoiceSettings) -> None:
    stages = {prefix: settings.stage(prefix) for prefix in INTERFACES}
    built_in = [prefix for prefix, stage in stages.items() if stage.is_built_in]
    if settings.adapter and "tts" in built_in:
        built_in.remove("tts")  # Only once it is loaded can a plug-in say that it has no voice.
    require_packages(built_in)
    if settings.vad_model is None and not importlib.util.find_spec("silero_vad"):
        raise SetupError(
            "Silero's model is not installed: run pip install --no-deps silero-vad, which leaves "
            "out torch, or give its file as --vad-model"
        )
    if settings.max_new_tokens >= settings.context_tokens:
        raise SetupError("--max-new-tokens leaves no room in --context-tokens for a prompt")
    if settings.adapter is not None:
        adapter_class(settings.adapter, ReplyModel)
    for stage, url in ((stages["asr"], settings.asr_url), (stages["tts"], settings.tts_url)):
        if stage.adapter and url:
            raise SetupError(f"give only one of {stage.flag('adapter')} and {stage.flag('url')}")
        if stage.adapter:
            plug_in_class(stage.adapter, INTERFACES[stage.prefix], stage.flag("adapter"))
    for stage in stages.values():
        if stage.extra_body and not stage.url:
            raise SetupError(f"{stage.flag('extra_body')} needs {stage.flag('url')}")


def require_packages(built_in: Collection[StagePrefix]) -> None:
    """Raise `MissingExtraError` for the least that lets these stages run here."""
    missing = [
        name
        for name in ("core", *built_in)
        if not all(map(importlib.util.find_spec, _MODULES[name]))
    ]
    if missing and len(built_in) == len(INTERFACES):
        raise MissingExtraError("voice")
    if missing:
        needed = [name for name in missing if name != "core"] or missing
        raise MissingExtraError(",".join(f"voice-{name}" for name in needed))
