"""`bench kv-cache`: what an 8-bit cache costs a real model, as perplexity.

Real keys have outlier channels, which random weights lack. So a language model stands in for the
lockstep models, with its keys and values rounded just as `--kv-cache int8` rounds theirs.
"""

import asyncio
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import Field

from duplexfleet.errors import SetupError
from duplexfleet.process.settings import Settings
from duplexfleet_bench.harness import Report, perplexity_ratio
from duplexfleet_workers.models.common.checks import require_extra

_ATTENTION_NAME = "duplexfleet_int8"


class KVCacheBenchSettings(Settings):
    model: str = Field(default="HuggingFaceTB/SmolLM2-360M-Instruct", description="name or folder")
    passages: int = Field(default=8, ge=2, description="passages to score")
    tokens: int = Field(default=1024, ge=16, description="tokens in each")


async def run(flags: Mapping[str, object]) -> tuple[Report, bool]:
    settings = KVCacheBenchSettings.load(flags)
    require_extra("voice", "torch", "transformers")
    return await asyncio.to_thread(_compare, settings), True


def _compare(settings: KVCacheBenchSettings) -> Report:
    import torch
    from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

    from duplexfleet_bench.language.prose import paragraphs
    from duplexfleet_workers.models.common import hub

    folder, cpu = hub.download(settings.model), torch.device("cpu")
    with hub.loading(settings.model, cpu, torch.float32):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        tokens = AutoTokenizer.from_pretrained(folder)("\n".join(paragraphs()), verbose=False)
    if (wanted := settings.passages * settings.tokens) > len(tokens.input_ids):
        raise SetupError(f"the text has {len(tokens.input_ids)} tokens, not {wanted}")
    passages = torch.tensor(tokens.input_ids[:wanted]).view(settings.passages, 1, -1)
    AttentionInterface.register(_ATTENTION_NAME, _attend_in_8_bits)
    losses, likeliest = {}, {}
    for side, attention in {"exact": "sdpa", "int8": _ATTENTION_NAME}.items():
        model.set_attn_implementation(attention)
        with torch.inference_mode():
            outputs = (model(each, labels=each, use_cache=False) for each in passages)
            scored = [(float(output.loss), output.logits.argmax(-1).numpy()) for output in outputs]
        losses[side], likeliest[side] = map(np.array, zip(*scored, strict=True))
    return settings.model_dump() | {
        "perplexity": {side: round(math.exp(each.mean()), 4) for side, each in losses.items()},
        "perplexity_ratio": perplexity_ratio(losses["int8"], losses["exact"]),
        "same_likeliest_token": round(float(np.mean(likeliest["exact"] == likeliest["int8"])), 4),
    }


def _attend_in_8_bits(
    layer: Any, query: Any, key: Any, value: Any, *rest: Any, **named: Any
) -> Any:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    from duplexfleet_workers.models.common.attention.cache import dequantize, quantize

    key, value = (dequantize(*quantize(each), each.dtype) for each in (key, value))
    return sdpa_attention_forward(layer, query, key, value, *rest, **named)
