"""Mimi in transformers' layout. Run this module to put the real weights into the hub's cache."""

from pathlib import Path

import torch

from duplexfleet_workers.models.common import hub
from duplexfleet_workers.models.lockstep.engine.mimi.codec import CODEBOOKS, TINY_MIMI

REAL_MIMI = "kyutai/mimi"


def real_folder():
    return Path(hub.download(REAL_MIMI))


def write_tiny_mimi(folder):
    """Have transformers itself save a random model, so that none of our names go into the file."""
    from transformers import MimiConfig, MimiModel

    config = MimiConfig(
        hidden_size=TINY_MIMI.width,
        upsample_groups=TINY_MIMI.width,
        num_filters=TINY_MIMI.filters,
        num_hidden_layers=TINY_MIMI.layers,
        num_attention_heads=TINY_MIMI.heads,
        num_key_value_heads=TINY_MIMI.heads,
        intermediate_size=TINY_MIMI.hidden,
        sliding_window=TINY_MIMI.context_steps,
        codebook_dim=TINY_MIMI.code_width,
        vector_quantization_hidden_dimension=TINY_MIMI.code_width,
        num_quantizers=CODEBOOKS,
    )
    model, generator = MimiModel(config), torch.Generator().manual_seed(0)
    # With transformers' own initial values, every code is 0 and attention changes nearly nothing.
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith((".cluster_usage", "layernorm.weight")):
            tensor.copy_(1 + 0.1 * noise)
        elif name.endswith((".embed_sum", ".scale")):
            tensor.copy_(0.3 * noise)
        elif name.endswith(".bias"):
            tensor.copy_(0.02 * noise)
        else:
            tensor.copy_(noise / noise[0].numel() ** 0.5)
    model.save_pretrained(folder)
    return folder


def transformers_mimi(folder):
    from transformers import MimiModel

    return MimiModel.from_pretrained(folder).requires_grad_(False)


if __name__ == "__main__":
    real_folder()
