"""Loading SmolVLM2's two halves, each onto the engine that suits it."""

import logging

import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer

from duplexfleet_workers.models.common.text.checkpoints import decoder_for
from duplexfleet_workers.models.common.text.onnx_graph import can_convert
from duplexfleet_workers.models.common.text.onnx_network import OnnxNetwork
from duplexfleet_workers.models.common.text.tokens import Vocabulary
from duplexfleet_workers.models.common.weights import load_whole
from duplexfleet_workers.models.vision.smolvlm_network import (
    FrameEncoder,
    SmolVLMNetwork,
    TorchFrameEncoder,
)
from duplexfleet_workers.models.vision.smolvlm_onnx import OnnxFrameEncoder, can_convert_encoder

log = logging.getLogger(__name__)


def load_smolvlm(
    folder: str,
    device: torch.device,
    dtype: torch.dtype,
    attention: str = "sdpa",
    int8_encoder: bool = False,
    int8_text: bool = False,
) -> SmolVLMNetwork:
    """A half that is asked for in 8 bits runs on ONNX Runtime if it can be converted."""
    model = load_whole(
        AutoModelForImageTextToText, folder, dtype=dtype, attn_implementation=attention
    ).to(device)
    vision_config, body = model.config.vision_config, model.model.text_model
    encoder: FrameEncoder
    if int8_encoder and can_convert_encoder(vision_config):
        log.info("the picture encoder runs on ONNX Runtime, with 8-bit weights")
        encoder = OnnxFrameEncoder(model, folder)
    else:
        encoder = TorchFrameEncoder(model)
    text_network = None
    if int8_text and can_convert(body.config):
        log.info("the language model runs on ONNX Runtime, with 8-bit weights")
        text_network = OnnxNetwork(body, model.lm_head, folder)
    decoder = decoder_for(model, body, text_network)
    vocabulary = Vocabulary(AutoTokenizer.from_pretrained(folder))
    return SmolVLMNetwork(encoder, decoder, vocabulary, device, vision_config.image_size)
