"""Which local models choose tools. It is decided by the checkpoint, and never by its name."""

import pytest
import torch
from tokenizers import pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen2Tokenizer

from duplexfleet_workers.models.common.text.checkpoints import decoder_for
from duplexfleet_workers.models.voice.llm import local
from duplexfleet_workers.models.voice.settings import VoiceSettings
from tests.support.offline import model_thread

SMOLLM2_1_7B = {
    "vocab_size": 49_152,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 24,
    "max_position_embeddings": 8192,
}
SMOLLM_1_7B = SMOLLM2_1_7B | {"max_position_embeddings": 2048}
SMALLER = SMOLLM2_1_7B | {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32}


@pytest.mark.parametrize(
    ("name", "sizes", "template", "chooses_tools"),
    [
        ("/models/current", SMOLLM2_1_7B, "", True),
        ("/models/not-smollm2-1.7b", SMALLER, "", False),
        ("/models/current", SMOLLM_1_7B, "", False),
        ("/models/current", SMALLER, "{# tools #}", True),
    ],
)
async def test_its_template_or_its_sizes_decide(
    tmp_path, monkeypatch, name, sizes, template, chooses_tools
):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Qwen2Tokenizer(vocab={token: n for n, token in enumerate(alphabet)}, merges=[])
    tokenizer.chat_template = template + "{{ messages[0].content }}"
    tokenizer.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes))
    monkeypatch.setattr(local, "load_decoder", lambda *_, **__: decoder_for(model, model.model))
    async with model_thread() as thread:
        where = str(tmp_path), torch.device("cpu"), torch.float32
        llm = await thread.load(local.LocalLlm, name, *where, VoiceSettings(), thread)
    assert llm.chooses_tools == chooses_tools
