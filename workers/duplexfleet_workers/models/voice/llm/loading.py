"""Loading a language model onto the engine that suits it."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from duplexfleet_workers.models.common.text.checkpoints import decoder_for
from duplexfleet_workers.models.common.text.decoder import TextDecoder
from duplexfleet_workers.models.common.text.onnx_graph import can_convert
from duplexfleet_workers.models.common.text.onnx_network import OnnxNetwork
from duplexfleet_workers.models.common.weights import load_whole


def has_8_bit_form(folder: str, trust_remote_code: bool = False) -> bool:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    # A checkpoint's own code may compute something other than what its architecture's name says.
    return can_convert(config) and not (trust_remote_code and hasattr(config, "auto_map"))


def load_decoder(
    folder: str,
    device: torch.device,
    dtype: torch.dtype,
    is_quantised: bool,
    trust_remote_code: bool = False,
) -> TextDecoder:
    """It runs on ONNX Runtime if it `is_quantised` and can be converted, and else on torch."""
    trust = {"trust_remote_code": trust_remote_code}
    if is_quantised and has_8_bit_form(folder, trust_remote_code):
        # In their stored precision the weights are only mapped, and are read only to convert them.
        model = load_whole(AutoModelForCausalLM, folder, dtype="auto", **trust)
        body = model.get_decoder()
        return decoder_for(model, body, OnnxNetwork(body, model.lm_head, folder))
    model = load_whole(AutoModelForCausalLM, folder, dtype=dtype, **trust).to(device)
    return decoder_for(model, model.get_decoder())
