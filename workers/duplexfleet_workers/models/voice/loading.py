"""Loading the stages that the voice worker's flags ask for.

A stage that is a plug-in or on a server must not need the packages of the built-in one. So each
built-in stage is imported only by the function that loads it.
"""

from typing import TYPE_CHECKING, Any

from duplexfleet.errors import SetupError
from duplexfleet_workers.models.common.checks import plug_in_class
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.voice.cascade import Cascade
from duplexfleet_workers.models.voice.guarded import (
    GuardedRecognizer,
    GuardedReplyModel,
    GuardedSynthesizer,
)
from duplexfleet_workers.models.voice.llm.remote.model import RemoteLlm
from duplexfleet_workers.models.voice.remote.endpoint import Endpoint
from duplexfleet_workers.models.voice.reply_model import ReplyModel
from duplexfleet_workers.models.voice.requirements import INTERFACES, require_packages
from duplexfleet_workers.models.voice.settings import StageSettings, VoiceSettings
from duplexfleet_workers.models.voice.stages import Stages
from duplexfleet_workers.models.voice.stt.recognizer import Recognizer
from duplexfleet_workers.models.voice.stt.remote import RemoteRecognizer
from duplexfleet_workers.models.voice.tts.pipeline import SpeechPipeline
from duplexfleet_workers.models.voice.tts.remote import DEFAULT_VOICE, RemoteSynthesizer
from duplexfleet_workers.models.voice.tts.synthesizer import Synthesizer
from duplexfleet_workers.models.voice.tts.voices import parse_aliases
from duplexfleet_workers.models.voice.vad.silero import SileroVad
from duplexfleet_workers.sdk.batching import ModelThread

if TYPE_CHECKING:
    import torch

CPU_STT_MODEL = "openai/whisper-base"
GPU_STT_MODEL = "openai/whisper-large-v3-turbo"
CPU_LLM = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPU_LLM = "Qwen/Qwen3-4B-Instruct-2507"
GPU_CONTEXT_TOKENS = 16_384

# The shared text decoder computes plain causal attention, and takes the logits straight from the
# output layer. These architectures need nothing more.
LLM_ARCHITECTURES = "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"


def load_stages(settings: VoiceSettings, thread: ModelThread) -> Stages:
    """Download and load every stage. This blocks, and raises `SetupError` for an unusable one."""
    if device_type(settings) == "cuda" and not settings.llm_url:
        given = settings.model_dump(exclude_unset=True)
        settings = settings.model_copy(update={"context_tokens": GPU_CONTEXT_TOKENS} | given)
    asr, llm, tts = settings.stage("asr"), settings.stage("llm"), settings.stage("tts")
    # The servers come first, so that a wrong address is found before a long download.
    asr_server, llm_server, tts_server = (Endpoint(s) if s.url else None for s in (asr, llm, tts))
    vad = SileroVad(settings.vad_model)
    checks = SelfChecks()
    # Recognition is loaded first, because the language model's cache follows from what is left.
    recognizer = GuardedRecognizer(
        _recognizer(settings, asr_server, thread, checks), asr, asr_server
    )
    unguarded, is_llm_quantised, cache_slots = _reply_model(settings, llm_server, thread, checks)
    language = GuardedReplyModel(unguarded, llm, llm_server)
    guards = [recognizer.guard, language.guard]
    reply_model: ReplyModel = language
    speech = None
    if language.audio is None:
        synthesizer = GuardedSynthesizer(
            _synthesizer(settings, tts_server, thread), tts, tts_server
        )
        guards.append(synthesizer.guard)
        speech = SpeechPipeline(synthesizer)
        reply_model = Cascade(language, speech, recognizer.id)
    elif not tts.is_built_in:
        flag = tts.flag("url" if tts.url else "adapter")
        raise SetupError(f"{language.id} speaks by itself: leave {flag} out")
    model_id = settings.served_model_name or reply_model.id
    aliases = parse_aliases(settings.voice_aliases, reply_model.voices)
    return Stages(
        model_id,
        vad,
        recognizer,
        reply_model,
        settings,
        speech,
        tuple(guards),
        aliases,
        is_llm_quantised,
        llm_cache_slots=cache_slots,
        failed_self_checks=checks.failed,
    )


def device_type(settings: VoiceSettings) -> str:
    """Where the built-in models run, such as "cpu" or "cuda"."""
    if not settings.needs_torch:
        return "cpu"
    from duplexfleet_workers.models.common import hub

    return hub.placement(settings)[0].type


def stt_model_name(settings: VoiceSettings, device: "torch.device") -> str:
    return settings.asr_model or (GPU_STT_MODEL if device.type == "cuda" else CPU_STT_MODEL)


def llm_name(settings: VoiceSettings, device: "torch.device") -> str:
    return settings.model or (GPU_LLM if device.type == "cuda" else CPU_LLM)


def _plug_in(stage: StageSettings) -> Any:
    assert stage.adapter is not None
    flag = stage.flag("adapter")
    instance = plug_in_class(stage.adapter, INTERFACES[stage.prefix], flag)()
    for name in ("id", "voices") if stage.prefix == "tts" else ("id",):
        if not getattr(instance, name, None):
            raise SetupError(f"{flag} {stage.adapter} must set its `{name}`")
    return instance


def _recognizer(
    settings: VoiceSettings, server: Endpoint | None, thread: ModelThread, checks: SelfChecks
) -> Recognizer:
    if settings.asr_adapter:
        plug_in: Recognizer = _plug_in(settings.stage("asr"))
        return plug_in
    if server:
        return RemoteRecognizer(server)
    from duplexfleet_workers.models.common import hub
    from duplexfleet_workers.models.voice.stt.whisper import WhisperRecognizer
    from duplexfleet_workers.models.voice.stt.whisper_onnx import OnnxWhisper
    from duplexfleet_workers.models.voice.stt.whisper_pool import preallocate_on_gpu
    from duplexfleet_workers.models.voice.stt.whisper_torch import TorchWhisper

    device, dtype = hub.placement(settings)
    name = stt_model_name(settings, device)
    if (architecture := hub.architecture_of(name, "--asr-model")) != "whisper":
        raise SetupError(
            f"{name} is a {architecture} model: --asr-model takes Whisper, and any other model "
            "runs through --asr-url or --asr-adapter"
        )
    folder = hub.download(name, "--asr-model")
    is_quantised = hub.is_quantised(settings)
    with hub.loading(name, device, dtype, is_quantised):
        if is_quantised:
            return WhisperRecognizer(OnnxWhisper(folder), thread)
        network = TorchWhisper(folder, device, dtype)
        return WhisperRecognizer(network, thread, preallocate_on_gpu(network, checks))


def _reply_model(
    settings: VoiceSettings, server: Endpoint | None, thread: ModelThread, checks: SelfChecks
) -> tuple[ReplyModel, bool, int | None]:
    """The model, whether this worker runs it in 8 bits, and how many callers it has room for."""
    if settings.adapter:
        return _plug_in(settings.stage("llm")), False, None
    if server:
        return RemoteLlm(server, settings.context_tokens), False, None
    from duplexfleet_workers.models.common import hub
    from duplexfleet_workers.models.voice.llm.loading import has_8_bit_form
    from duplexfleet_workers.models.voice.llm.local import LocalLlm
    from duplexfleet_workers.models.voice.omni.model import OmniModel

    device, dtype = hub.placement(settings)
    name = llm_name(settings, device)
    architecture = hub.architecture_of(name)
    if architecture not in (*LLM_ARCHITECTURES, "qwen3_omni_moe"):
        raise SetupError(
            f"{name} is a {architecture} model: voice runs {', '.join(LLM_ARCHITECTURES)} and "
            "Qwen3-Omni itself, and any other through --llm-url"
        )
    folder = hub.download(name)
    is_chat_model = architecture in LLM_ARCHITECTURES
    if is_quantised := is_chat_model and hub.is_quantised(settings):
        with hub.fetching(name, "--model"):
            is_quantised = has_8_bit_form(folder, settings.trust_remote_code)
    with hub.loading(name, device, dtype, is_quantised):
        if not is_chat_model:
            # It does not batch, and by estimate one reply's frames take all of a GPU's time.
            return OmniModel(name, folder, device, dtype, settings, thread, checks), False, 1
        llm = LocalLlm(name, folder, device, dtype, settings, thread, checks)
        return llm, is_quantised, llm.cache_slots


def _synthesizer(
    settings: VoiceSettings, server: Endpoint | None, thread: ModelThread
) -> Synthesizer:
    if settings.tts_adapter:
        plug_in: Synthesizer = _plug_in(settings.stage("tts"))
        return plug_in
    if server:
        has_voices = "tts_voice" in settings.model_fields_set
        return RemoteSynthesizer(server, settings.tts_voice if has_voices else DEFAULT_VOICE)
    require_packages(["tts"])
    from duplexfleet_workers.models.voice.tts.local import load_local_synthesizer

    is_on_cpu = device_type(settings) == "cpu"
    return load_local_synthesizer(
        settings.tts_voice, settings.tts_model, thread if is_on_cpu else None
    )
