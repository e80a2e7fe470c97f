"""Writes a tiny Helios checkpoint with seeded random weights, in diffusers' layout.

The weights are larger than an untrained model's, so that the prompt, the history and the
picture all show in the frames. The three variants share them.
"""

import json
import string
import zlib
from pathlib import Path

import torch
from diffusers import (
    AutoencoderKLWan,
    HeliosDMDScheduler,
    HeliosScheduler,
    HeliosTransformer3DModel,
)
from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

from duplexfleet_workers.models.gpu_bench.helios import TINY_HELIOS

VARIANTS = ("base", "mid", "distilled")


def write_checkpoint(folder, variant="base"):
    folder = Path(folder)
    tokenizer = _tokenizer()
    text_config = UMT5Config(vocab_size=len(tokenizer), **TINY_HELIOS.text_encoder)
    with torch.random.fork_rng(devices=[]):
        parts = {
            "scheduler": _scheduler(variant),
            "tokenizer": tokenizer,
            "text_encoder": _randomised(UMT5EncoderModel(text_config)),
            "transformer": _randomised(HeliosTransformer3DModel(**TINY_HELIOS.transformer)),
            "vae": _randomised(AutoencoderKLWan(**TINY_HELIOS.vae)),
        }
    index = {"_class_name": "HeliosPipeline" if variant == "base" else "HeliosPyramidPipeline"}
    if variant != "base":
        index |= {"is_cfg_zero_star": variant == "mid", "is_distilled": variant == "distilled"}
    for name, part in parts.items():
        part.save_pretrained(folder / name)
        index[name] = [type(part).__module__.partition(".")[0], type(part).__name__]
    (folder / "model_index.json").write_text(json.dumps(index))
    return str(folder)


def _scheduler(variant):
    if variant == "distilled":
        return HeliosDMDScheduler(use_dynamic_shifting=True)
    if variant == "mid":
        return HeliosScheduler(use_dynamic_shifting=True)
    assert variant == "base"
    return HeliosScheduler(stages=1, stage_range=[0, 1], use_dynamic_shifting=True)


def _tokenizer():
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.punctuation]
    return T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)


@torch.no_grad()
def _randomised(model):
    """Each weight is seeded by its name, so a library's own initialisation plays no part."""
    for name, weight in model.named_parameters():
        random = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(weight.shape, generator=random)
        if name.endswith("bias"):
            weight.copy_(0.05 * noise)
        elif "norm_q" in name or "norm_k" in name:
            # Sharp attention, or the picture and the prompt would be lost among their padding.
            weight.fill_(2 if "attn1" in name else 1.5)
        elif weight[0].numel() == 1:
            weight.fill_(1)
        else:
            weight.copy_(noise / weight[0].numel() ** 0.5)
    return model
