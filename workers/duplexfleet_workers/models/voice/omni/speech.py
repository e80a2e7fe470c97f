"""Qwen3-Omni's voice, for one reply: from text to codes, and from codes to sound.

A frame is 80 ms of speech, as one code from each of 16 codebooks.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import (
    DynamicCache,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
)

from duplexfleet_workers.models.voice.omni.code_predictor import CodePredictor
from duplexfleet_workers.models.voice.omni.sampling import draw_noise, read_choices, sample

Codes = tuple[int, ...]
Waveform = NDArray[np.float32]

_CONTROL_CODES = 1024  # The last entries of the talker's vocabulary are control codes.


class Talker:
    """Makes one reply's frames. It takes one text token for each, and padding after the text.

    It owns the reply's talker cache and random generator. Of the reply it needs only the thinker's
    tokens, not its hidden states, so it can speak a token as soon as that is sampled.
    """

    def __init__(self, model: Any, predictor: CodePredictor, voice: str, seed: int) -> None:
        self._predictor = predictor
        self._config = model.config
        self._talker = model.talker
        self._text_table = model.thinker.get_input_embeddings()
        self._cache = DynamicCache(config=self._talker.model.config)
        self._generator = torch.Generator().manual_seed(seed)
        talker_config = self._talker.config
        self._speaker = talker_config.speaker_id[voice]
        self._previous = self._embed_codes([talker_config.codec_bos_id])
        self._first_codes = self._previous.new_zeros(1, 0, dtype=torch.long)
        self._has_text = True

        # The defaults of `generate`, which the published generation_config.json repeats.
        size = talker_config.text_config.vocab_size
        codes = torch.arange(size, device=self._previous.device)
        is_end = codes == talker_config.codec_eos_token_id
        self._is_suppressed = (codes >= size - _CONTROL_CODES) & ~is_end
        self._first_code_processors = [
            RepetitionPenaltyLogitsProcessor(1.05),
            TemperatureLogitsWarper(0.9),
            TopKLogitsWarper(50),
        ]

    def prefill(self, embeddings: Tensor, states: Tensor, is_audio: Tensor) -> None:
        """Read part of the user's turns: embeddings for text, the thinker's states for audio."""
        rows = self._talker.text_projection(embeddings)
        rows[is_audio] = self._talker.hidden_projection(states[is_audio])
        self._advance(rows)

    def begin(self, header: Sequence[int]) -> None:
        """Read the tokens that open the reply, and the choice of voice."""
        talker_config = self._talker.config
        no_think_codes = [
            talker_config.codec_nothink_id,
            talker_config.codec_think_bos_id,
            talker_config.codec_think_eos_id,
        ]
        codes = [*no_think_codes, self._speaker, talker_config.codec_pad_id]
        silence = [self._config.tts_pad_token_id] * (len(codes) - 1)
        rows = self._embed_text([*header, *silence, self._config.tts_bos_token_id])
        rows[len(header) :] += self._embed_codes(codes)
        self._advance(rows)

    def step(self, token: int | None) -> Codes | None:
        """The next frame, or `None` when the speech ends. Pass `None` once the text has ended."""
        if token is None:
            token = (
                self._config.tts_eos_token_id if self._has_text else self._config.tts_pad_token_id
            )
            self._has_text = False
        state = self._advance(self._previous + self._embed_text([token]))
        logits = self._talker.codec_head(state).masked_fill(self._is_suppressed, -math.inf)
        noise = draw_noise(1, logits.shape[1], self._generator)
        first = sample(logits, self._first_code_processors, noise, self._first_codes)
        # The predictor runs even if this is the end, so that a frame needs only one read.
        embedding = self._talker.get_input_embeddings()(first.clamp(min=0))
        others, self._previous = self._predictor.predict(state, embedding, self._generator)
        codes = tuple(read_choices(torch.cat([first, others])))
        self._first_codes = torch.cat([self._first_codes, first[None]], dim=1)
        return None if codes[0] == self._talker.config.codec_eos_token_id else codes

    def _advance(self, rows: Tensor) -> Tensor:
        # The talker's own `forward` is avoided: it stores a sequence's positions on the module,
        # which all replies share.
        output = self._talker.model(inputs_embeds=rows[None], cache=self._cache, use_cache=True)
        state: Tensor = output.last_hidden_state[:, -1]
        return state

    def _embed_text(self, tokens: list[int]) -> Tensor:
        rows: Tensor = self._talker.text_projection(self._text_table.weight[tokens])
        return rows

    def _embed_codes(self, codes: list[int]) -> Tensor:
        rows: Tensor = self._talker.get_input_embeddings().weight[codes]
        return rows


class Vocoder:
    """Gives the samples of decoding all frames at once, to rounding, at a steady cost per frame.

    Its transformer carries a sliding cache. Its convolutions run again over as many earlier frames
    as they can see. They also look a little ahead, so a chunk's last samples come with the next.
    """

    def __init__(self, code2wav: Any) -> None:
        self._code2wav = code2wav
        self._cache = DynamicCache(config=code2wav.config)
        self._layers = [*(part for pair in code2wav.upsample for part in pair), *code2wav.decoder]
        self._receptive_frames = _receptive_frames(self._layers)
        self._context = code2wav.code_embedding.weight.new_empty(1, 0, code2wav.config.hidden_size)
        self._sent_samples = 0  # Counted from the start of the context.

    def decode(self, frames: Sequence[Codes]) -> Waveform:
        code2wav = self._code2wav
        codes = torch.tensor(frames, device=self._context.device).T[None]
        rows = code2wav.code_embedding(codes + code2wav.code_offset).mean(dim=1)
        output = code2wav.pre_transformer(inputs_embeds=rows, cache=self._cache, use_cache=True)
        states = torch.cat([self._context, output.last_hidden_state], dim=1)
        signal = states.transpose(1, 2)
        for layer in self._layers:
            signal = layer(signal)
        fresh = signal[0, 0, self._sent_samples :]
        self._context = states[:, -self._receptive_frames :]
        dropped_frames = states.shape[1] - self._context.shape[1]
        self._sent_samples = signal.shape[-1] - dropped_frames * int(code2wav.total_upsample)
        waveform: Waveform = fresh.clamp(-1, 1).float().cpu().numpy()
        return waveform


def _receptive_frames(layers: Sequence[nn.Module]) -> int:
    """How many frames one sample depends on, besides its own."""
    receptive_frames, steps_per_frame = 0.0, 1
    for module in (module for layer in layers for module in layer.modules()):
        if isinstance(module, nn.ConvTranspose1d):
            steps_per_frame *= module.stride[0]
            receptive_frames += (module.kernel_size[0] - module.stride[0]) / steps_per_frame
        elif isinstance(module, nn.Conv1d):
            receptive_frames += (module.kernel_size[0] - 1) * module.dilation[0] / steps_per_frame
    return math.ceil(receptive_frames)
