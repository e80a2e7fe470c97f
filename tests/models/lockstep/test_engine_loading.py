import json
import os
from pathlib import Path

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file

from duplexfleet_workers.models.common.attention.plain import attend_plain
from duplexfleet_workers.models.lockstep.engine.datatypes import load_voice
from duplexfleet_workers.models.lockstep.engine.depth import DepthTransformer
from duplexfleet_workers.models.lockstep.engine.layout import (
    MOSHI_7B,
    PERSONAPLEX_7B,
    moshi_config_of,
    moshi_shapes,
)
from duplexfleet_workers.models.lockstep.engine.loading import MIMI_FILE, MOSHI_FILE, rows_that_fit
from duplexfleet_workers.models.lockstep.engine.temporal import TemporalTransformer
from tests.support.mimi_oracle import moshi_loaders
from tests.support.moshi_calls import assert_same, call, engine_of, new_prompt, noise
from tests.support.moshi_files import TOKENIZER_FILE, saved, voice_fields, write_checkpoint


@pytest.mark.parametrize(("config", "billions"), [(MOSHI_7B, 7.69), (PERSONAPLEX_7B, 8.37)])
def test_every_tensor_of_the_full_size_models_is_accounted_for(config, billions):
    shapes = moshi_shapes(config)
    tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    assert round(sum(tensor.numel() for tensor in tensors.values()) / 1e9, 2) == billions
    assert moshi_config_of(shapes, {}) == config

    loaders = moshi_loaders()
    published = loaders._lm_kwargs | {"dep_q": config.depth_steps}
    loaders.LMModel(device="meta", **published).load_state_dict(dict(tensors), assign=True)
    settings = config.context, config.temporal.heads, config.depth.heads
    assert settings == tuple(published[k] for k in ("context", "num_heads", "depformer_num_heads"))

    TemporalTransformer(config, tensors.pop, attend_plain)
    DepthTransformer(config, tensors.pop)
    assert tensors.keys() == shapes.keys() - moshi_shapes(MOSHI_7B).keys()


@pytest.mark.parametrize("layout", ["moshi", "personaplex"])
def test_a_folder_tells_which_model_it_is(tmp_path, layout):
    engine = engine_of(write_checkpoint(tmp_path, layout), rows=None)
    assert (engine.is_personaplex, engine.rows) == (layout == "personaplex", 16)
    tokenizer = sentencepiece.SentencePieceProcessor(str(tmp_path / TOKENIZER_FILE))
    assert len(tokenizer) == engine.text_vocabulary


def test_a_file_with_only_some_of_the_extra_depth_steps_gives_the_same_call(tmp_path):
    whole, partial = (write_checkpoint(tmp_path / name) for name in ("whole", "partial"))
    weights = load_file(Path(whole, MOSHI_FILE))
    for name, tensor in weights.items():
        if name.startswith("depformer.") and "self_attn" in name:
            weights[name] = tensor[: len(tensor) // 2]
    del weights["depformer_emb.14.weight"]
    save_file(weights, Path(partial, MOSHI_FILE))
    assert_same(*(call(engine_of(folder), new_prompt(), noise(4)) for folder in (whole, partial)))


def _edit_weights(**changes):
    def edit(folder):
        weights = load_file(folder / MOSHI_FILE) | changes
        kept = {name: tensor.clone() for name, tensor in weights.items() if tensor is not None}
        save_file(kept, folder / MOSHI_FILE)

    return edit


def _write_config(text):
    return lambda folder: (folder / "config.json").write_text(text)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / MIMI_FILE).unlink(), f"lacks {MIMI_FILE}"),
        (lambda folder: os.truncate(folder / MOSHI_FILE, 100_000), "not a whole safetensors"),
        (_edit_weights(**{"emb.3.weight": None}), "lacks the tensor emb.3.weight"),
        (_edit_weights(**{"text_linear.weight": None}), "lacks the matrix text_linear.weight"),
        (_edit_weights(extra=torch.zeros(1)), "unknown tensor, extra"),
        (_edit_weights(**{"out_norm.alpha": torch.ones(64)}), r"is \[64\], not \[1, 1, 64\]"),
        (_write_config("{"), "not JSON"),
        (_write_config(json.dumps({"num_heads": 5})), "does not suit num_heads"),
        (_write_config(json.dumps({"delays": [0] + [0, *[2] * 7] * 2})), "delays"),
    ],
)
def test_a_damaged_folder_is_refused_in_one_line(tmp_path, damage, cause):
    write_checkpoint(tmp_path)
    damage(tmp_path)
    with pytest.raises((ValueError, OSError), match=cause) as refusal:
        engine_of(str(tmp_path))
    assert "\n" not in str(refusal.value)


def test_an_unknown_source_is_refused():
    with pytest.raises(OSError, match="random-tiny or random-7b"):
        engine_of("random-huge")


def test_rows_leave_room_for_the_prefix_cache_and_the_work():
    ring_bytes, free_bytes = 1_573_388_288, 64 * 2**30
    rows = rows_that_fit(PERSONAPLEX_7B, torch.bfloat16, 0, free_bytes)
    assert 2**31 < free_bytes - (rows + 2) * ring_bytes < 3 * 2**30 + ring_bytes
    assert rows_that_fit(PERSONAPLEX_7B, torch.bfloat16, 2**28, free_bytes) < rows
    assert rows_that_fit(PERSONAPLEX_7B, torch.bfloat16, 0, 2**30) == 0


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"RIFF....WAVE", "not a PyTorch file"),
        (saved({"embeddings": Path("an object")}), "plain tensors"),
        (saved([1, 2]), "lacks the tensors"),
        (saved(voice_fields(0)), r"\[0, 1, 1, 64\]"),
        (saved(voice_fields(3) | {"embeddings": torch.zeros(3, 1, 1, 4096)}), "1, 1, 64"),
        (saved(voice_fields(3) | {"embeddings": torch.full((3, 1, 1, 64), torch.inf)}), "finite"),
        (saved(voice_fields(3) | {"cache": torch.zeros(1, 17, 3).long()}), "cache"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_voice_is_refused_with_its_cause(data, cause):
    with pytest.raises(ValueError, match=cause):
        load_voice(data, 64)
