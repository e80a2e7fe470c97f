"""How many sessions a vision worker takes on a GPU, of which only the free memory is known here."""

from types import SimpleNamespace

import pytest
import torch
from transformers import LlamaConfig

from duplexfleet_workers.models.common import hub
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.common.text import preallocation
from duplexfleet_workers.models.vision import loading, smolvlm
from duplexfleet_workers.models.vision.settings import VisionSettings
from tests.support.offline import model_thread

CUDA = torch.device("cuda")
# The language model of SmolVLM2-2.2B. At 8,192 tokens a cache slot takes 1.61 GB.
CONFIG = LlamaConfig(hidden_size=2048, num_hidden_layers=24, num_attention_heads=32)


def decoder_with(slots):
    network = SimpleNamespace(device=CUDA, dtype=torch.bfloat16, config=CONFIG)
    return SimpleNamespace(network=network, slots=slots, context_tokens=8192, step=None)


@pytest.mark.parametrize(
    ("free_gb", "flags", "sessions"),
    [
        (75, {}, 32),
        (19, {}, 14),
        (3, {}, 2),
        (19, {"context_tokens": 4096}, 28),
        (75, {"kv_cache_gb": 5}, 6),
        (75, {"kv_cache_gb": 60}, 32),
        (2, {}, 32),  # No cache slot fits, and the plain path's cache grows only with use.
    ],
)
async def test_two_sessions_share_each_cache_slot_that_fits(monkeypatch, free_gb, flags, sessions):
    network = SimpleNamespace(device=CUDA, decoder=decoder_with(None), vocabulary=None)
    monkeypatch.setattr(hub, "placement", lambda settings: (CUDA, torch.bfloat16))
    monkeypatch.setattr(hub, "architecture_of", lambda name: "smolvlm")
    monkeypatch.setattr(hub, "download", lambda name: name)
    monkeypatch.setattr(loading, "load_smolvlm", lambda *_: network)
    monkeypatch.setattr(smolvlm, "remark_biases", lambda vocabulary: None)
    monkeypatch.setattr(preallocation, "free_gpu_bytes", lambda device: free_gb * 10**9)
    monkeypatch.setattr(preallocation, "preallocate", lambda _, slots, *__: decoder_with(slots))
    async with model_thread() as thread:
        backend = loading.load_backend(VisionSettings(**flags), thread, None, SelfChecks())
    assert backend.default_slots == sessions
