"""From `--model` to a backend with its weights in place."""

import torch

from duplexfleet.errors import SetupError
from duplexfleet.media.decoders.pool import DecoderPool
from duplexfleet_workers.models.common import hub
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.common.text.preallocation import CacheBudget, preallocate_on_gpu
from duplexfleet_workers.models.vision.backend import VisionBackend
from duplexfleet_workers.models.vision.mage import MageBackend
from duplexfleet_workers.models.vision.mage_network import MageNetwork
from duplexfleet_workers.models.vision.settings import VisionSettings
from duplexfleet_workers.models.vision.smolvlm import SmolVLMBackend
from duplexfleet_workers.models.vision.smolvlm_loading import load_smolvlm
from duplexfleet_workers.sdk.batching import ModelThread

CPU_DEFAULT = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
GPU_DEFAULT = "HuggingFaceTB/SmolVLM2-2.2B-Instruct"

_CACHE_SLOTS = 16
_SESSIONS_PER_CACHE_SLOT = 2  # A session needs one only while it is being answered.


def load_backend(
    settings: VisionSettings, thread: ModelThread, decoders: DecoderPool, checks: SelfChecks
) -> VisionBackend:
    device, dtype = hub.placement(settings)
    name = settings.model or (GPU_DEFAULT if device.type == "cuda" else CPU_DEFAULT)
    is_mage = _check_architecture(name, settings) == "mage_vl"
    if settings.int8_encoder and (is_mage or device.type != "cpu" or dtype != torch.float32):
        raise SetupError("--int8-encoder is for SmolVLM2 in float32 on a CPU: leave it out")
    where = hub.download(name), device, dtype, settings.attn_impl
    is_quantised = hub.is_quantised(settings) and not is_mage
    budget = CacheBudget(settings.context_tokens, settings.kv_cache_gb, _CACHE_SLOTS)
    backend: VisionBackend
    with hub.loading(name, device, dtype, is_quantised):
        if is_mage:
            mage = MageNetwork(*where)
            decoder = mage.decoder = preallocate_on_gpu(mage.decoder, budget, checks)
            backend = MageBackend(name, mage, settings, thread, decoders)
        else:
            smolvlm = load_smolvlm(*where, is_quantised or settings.int8_encoder, is_quantised)
            decoder = smolvlm.decoder = preallocate_on_gpu(smolvlm.decoder, budget, checks)
            backend = SmolVLMBackend(name, smolvlm, settings, thread, decoders)
    if decoder.slots:
        backend.default_slots = min(backend.default_slots, _SESSIONS_PER_CACHE_SLOT * decoder.slots)
    return backend


def _check_architecture(name: str, settings: VisionSettings) -> str:
    architecture = hub.architecture_of(name)
    if architecture not in ("smolvlm", "mage_vl"):
        raise SetupError(f"{name} is a {architecture} model: vision serves SmolVLM2 and Mage-VL")
    if architecture == "mage_vl" and not settings.trust_remote_code:
        raise SetupError(f"{name} brings its own code: read it, then add --trust-remote-code")
    if architecture == "smolvlm" and settings.video_backend == "codec":
        raise SetupError("--video-backend codec is for Mage-VL: leave it out for SmolVLM2")
    return architecture
