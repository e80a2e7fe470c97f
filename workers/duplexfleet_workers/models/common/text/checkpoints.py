"""Making a decoder for a transformers checkpoint."""

from typing import Any

from duplexfleet_workers.models.common.text.decoder import Decoder
from duplexfleet_workers.models.common.text.network import TextNetwork
from duplexfleet_workers.models.common.text.torch_network import TorchNetwork


def decoder_for(model: Any, body: Any, network: TextNetwork | None = None) -> Decoder:
    """A decoder that stops where `model.generate` would.

    `body` is the model's language model. It runs on torch, unless a `network` was made from it.
    """
    stop = model.generation_config.eos_token_id
    stop_tokens = [stop] if isinstance(stop, int) else stop or []
    # On a CPU a slice of 128 tokens takes as long as about five steps without one.
    slice_tokens = 128 if model.device.type == "cpu" else 2048
    return Decoder(network or TorchNetwork(body, model.lm_head), stop_tokens, slice_tokens)
