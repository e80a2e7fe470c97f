"""Making a decoder for a transformers checkpoint."""

from typing import Any

from duplexfleet_workers.models.common.text.decoder import Decoder, TextDecoder
from duplexfleet_workers.models.common.text.network import TextNetwork
from duplexfleet_workers.models.common.text.torch_network import TorchNetwork


def decoder_for(model: Any, body: Any, network: TextNetwork | None = None) -> TextDecoder:
    """A decoder that stops where `model.generate` would.

    `body` is the model's language model. It runs on torch, unless a `network` was made from it.
    """
    stop = model.generation_config.eos_token_id
    stop_tokens = [stop] if isinstance(stop, int) else stop or []
    # Every other caller waits for a slice. On a CPU, this one lasts as long as about eight steps
    # without one, and a longer one reads hardly more tokens a second.
    slice_tokens = 64 if model.device.type == "cpu" else 2048
    return Decoder(network or TorchNetwork(body, model.lm_head), stop_tokens, slice_tokens)
