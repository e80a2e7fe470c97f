"""A checkpoint that is not whole must stop the worker, and never be served with random weights."""

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

from duplexfleet_workers.models.voice.llm.local import LocalLlm
from duplexfleet_workers.models.voice.settings import VoiceSettings
from duplexfleet_workers.models.voice.stt.whisper_torch import TorchWhisper

WHERE = torch.device("cpu"), torch.float32


def whisper(folder):
    config = transformers.WhisperConfig(
        d_model=6, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=4, decoder_ffn_dim=4
    )
    transformers.WhisperForConditionalGeneration(config).save_pretrained(folder)
    return lambda: TorchWhisper(str(folder), *WHERE)


def local_llm(folder):
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return lambda: LocalLlm("tiny", str(folder), *WHERE, VoiceSettings(), None)


@pytest.mark.parametrize("write", [whisper, local_llm])
def test_weights_that_are_missing_or_cut_short_are_refused(tmp_path, write):
    load, file = write(tmp_path), tmp_path / "model.safetensors"
    weights = safetensors.torch.load(file.read_bytes())
    del weights[name := max(weights)]
    safetensors.torch.save_file(weights, file)
    with pytest.raises(ValueError, match=f"lacks weights, such as {name}"):
        load()
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match="damaged weights"):
        load()
