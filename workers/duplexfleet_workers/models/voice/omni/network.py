"""Qwen3-Omni's tensor code: its prompt, and the loop that overlaps writing with speech.

The model has three parts: the thinker writes text, the talker turns that text into codec codes, and
the vocoder turns codes into sound. transformers' `generate` runs each to its end before the next.
Here they alternate in short steps, with the same results.
"""

import contextlib
import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers import (
    AutoTokenizer,
    DynamicCache,
    Qwen3OmniMoeForConditionalGeneration,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    WhisperFeatureExtractor,
)
from transformers.utils import is_accelerate_available

from duplexfleet_workers.models.common.devices import without_cudnn_attention
from duplexfleet_workers.models.common.text.tokens import Vocabulary
from duplexfleet_workers.models.common.weights import load_whole
from duplexfleet_workers.models.voice.omni.code_predictor import CodePredictor
from duplexfleet_workers.models.voice.omni.sampling import draw_noise, read_choices, sample
from duplexfleet_workers.models.voice.omni.speech import Codes, Talker, Vocoder, Waveform

CHUNK_FRAMES = 4  # Equal chunks play without gaps as soon as they are made faster than they play.

# A talker can fail to stop. Speech takes about four frames a token, and this allows three times it.
FRAMES_PER_TOKEN = 12
SPARE_FRAMES = 50
MAX_FRAMES = 4096

_DEFAULT_VOICE = "ethan"  # As in `generate`.
_MIN_TEMPERATURE = 1e-4  # Any lower is as good as greedy, and could make the logits overflow.
_COLUMNS_PER_TOKEN = 8  # Columns of a spectrogram that make one audio token.


@dataclass(frozen=True, eq=False)
class TokenizedTurn:
    role: str
    tokens: list[int]  # With its markup, and a placeholder for each token of the recording.
    recording: Waveform | None = None


@dataclass(frozen=True, eq=False)
class OmniInput:
    """A whole prompt. The masks have an entry for each token."""

    tokens: Tensor
    is_audio: Tensor
    is_user: Tensor
    spectrograms: list[Tensor]


@dataclass(frozen=True, eq=False)
class OmniStep:
    """What one step made. A step of the prefill makes nothing."""

    token: int | None = None
    codes: Codes | None = None
    waveform: Waveform | None = None
    is_cut_short: bool = False


OmniSteps = Generator[OmniStep, None, None]


class OmniNetwork:
    """Owns the weights. All of a reply's state is in the generator that `generate` returns.

    That generator is for the model thread. Any thread may call `tokenize_turn` and `inputs`.
    """

    def __init__(self, model: Any, tokenizer: Any, extractor: Any) -> None:
        self._extractor = extractor
        # Qwen does not mark <think> and <tool_call> as special, so a caller could write them.
        added = [token.content for token in tokenizer.added_tokens_decoder.values()]
        tokenizer.backend_tokenizer.add_special_tokens(added)
        self.vocabulary = Vocabulary(tokenizer)
        self._model = model
        self._device: torch.device = model.device
        self._slice_tokens = 128 if self._device.type == "cpu" else 2048
        self.code_predictor = CodePredictor(model.talker) if model.has_talker else None

        config = model.config
        self._audio_token: int = config.thinker_config.audio_token_id
        self._audio_config = config.thinker_config.audio_config
        self.context_tokens: int = config.thinker_config.text_config.max_position_embeddings
        self.header = self.vocabulary.markup("<|im_start|>assistant\n")
        speakers = config.talker_config.speaker_id if model.has_talker else ()
        self.voices: tuple[str, ...] = tuple(sorted(speakers, key=lambda v: v != _DEFAULT_VOICE))

    @classmethod
    def load(cls, folder: str, device: torch.device, dtype: torch.dtype) -> Self:
        # Only the audio extractor is loaded: the whole processor needs torchvision, for videos.
        extractor = WhisperFeatureExtractor.from_pretrained(folder)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        model = load_whole(
            Qwen3OmniMoeForConditionalGeneration,
            folder,
            dtype=dtype,
            attn_implementation="sdpa",
            # Each weight goes to the device as it is read. Without accelerate, which transformers
            # demands for that, the host's memory must first hold them all.
            device_map=device if is_accelerate_available() else None,
            # For a model that is loaded onto a GPU, transformers would otherwise download kernels
            # from the hub and run them in place of its own code.
            use_kernels=False,
        )
        del model.thinker.model.visual
        return cls(model.to(device), tokenizer, extractor)

    def tokenize_turn(
        self, role: str, text: str, recording: Waveform | None = None
    ) -> TokenizedTurn:
        """One turn in ChatML, which the talker relies on too. `recording` is at 16 kHz."""
        markup = self.vocabulary.markup
        tokens = markup(f"<|im_start|>{role}\n")
        if recording is not None:
            if (lacking := self._extractor.n_fft - len(recording)) > 0:
                recording = np.pad(recording, (0, lacking))
            placeholders = [self._audio_token] * self._audio_tokens(len(recording))
            tokens += markup("<|audio_start|>") + placeholders + markup("<|audio_end|>")
        return TokenizedTurn(
            role, tokens + self.vocabulary.plain(text) + markup("<|im_end|>\n"), recording
        )

    def inputs(self, turns: Sequence[TokenizedTurn]) -> OmniInput:
        turns = [*turns, TokenizedTurn("assistant", self.header)]
        tokens = torch.tensor([token for turn in turns for token in turn.tokens])
        is_user = torch.tensor([turn.role == "user" for turn in turns for _ in turn.tokens])
        spectrograms = [self._spectrogram(t.recording) for t in turns if t.recording is not None]
        return OmniInput(tokens, tokens == self._audio_token, is_user, spectrograms)

    @torch.inference_mode()
    def generate(
        self,
        inputs: OmniInput,
        max_new_tokens: int,
        temperature: float,
        voice: str | None,
        seed: int,
    ) -> OmniSteps:
        """Do one short step for each `next`. Without a `voice` there is only text."""
        steps = self._steps(inputs, max_new_tokens, temperature, voice, seed)
        with contextlib.closing(steps):
            while True:
                # The caches grow, so nearly every step has attention of a new shape.
                with without_cudnn_attention():
                    step = next(steps, None)
                if step is None:
                    return
                yield step

    def _steps(
        self,
        inputs: OmniInput,
        max_new_tokens: int,
        temperature: float,
        voice: str | None,
        seed: int,
    ) -> OmniSteps:
        talker = None
        if voice is not None and self.code_predictor is not None:
            talker = Talker(self._model, self.code_predictor, voice, seed)
        thinker_steps = self._run_thinker(inputs, max_new_tokens, temperature, talker, seed + 1)
        if talker is not None:
            yield from self._run_talker(thinker_steps, talker)
        # All of the text without a talker, or else what is left if the speech ended early.
        yield from thinker_steps

    def _run_thinker(
        self,
        inputs: OmniInput,
        max_new_tokens: int,
        temperature: float,
        talker: Talker | None,
        seed: int,
    ) -> OmniSteps:
        thinker = self._model.thinker
        body = thinker.model.language_model
        cache = DynamicCache(config=body.config)
        generator = torch.Generator().manual_seed(seed)
        state = yield from self._prefill(inputs, cache, talker)
        for count in range(1, max_new_tokens + 1):
            token = _sample_text_token(thinker.lm_head(state), temperature, generator)
            if token == self._model.config.im_end_token_id:
                return
            yield OmniStep(token=token, is_cut_short=count == max_new_tokens)
            if count < max_new_tokens:
                tokens = torch.tensor([[token]], device=self._device)
                state = body(input_ids=tokens, cache=cache, use_cache=True).last_hidden_state[:, -1]

    def _prefill(
        self, inputs: OmniInput, cache: DynamicCache, talker: Talker | None
    ) -> Generator[OmniStep, None, Tensor]:
        """Fill the thinker's cache and the talker's, and return the thinker's last state.

        Without pictures, all three axes of the rotary positions count tokens, which is the default.
        """
        thinker = self._model.thinker.model
        is_audio, is_user = inputs.is_audio.to(self._device), inputs.is_user.to(self._device)
        embeddings = thinker.language_model.embed_tokens(inputs.tokens.to(self._device))
        audio_states = []
        for window in itertools.chain.from_iterable(map(self._windows, inputs.spectrograms)):
            columns = torch.tensor([window.shape[1]], device=self._device)
            output = thinker.audio_tower(window.to(self._device), feature_lens=columns)
            audio_states.append(output.last_hidden_state)
            yield OmniStep()
        if audio_states:
            embeddings[is_audio] = torch.cat(audio_states)

        layer = self._model.config.talker_config.accept_hidden_layer
        slices = (whole.split(self._slice_tokens) for whole in (embeddings, is_audio, is_user))
        for rows, audio, user in zip(*slices, strict=True):
            output = thinker.language_model(
                inputs_embeds=rows[None], cache=cache, use_cache=True, output_hidden_states=[layer]
            )
            if talker is not None and user.any():
                talker.prefill(rows[user], output.hidden_states[layer][0, user], audio[user])
            yield OmniStep()
        state: Tensor = output.last_hidden_state[:, -1]
        return state

    def _run_talker(self, thinker_steps: OmniSteps, talker: Talker) -> OmniSteps:
        """Pass on the thinker's steps, with a frame after each token, until the speech ends."""
        for step in thinker_steps:
            yield step
            if step.token is not None:
                break
        else:
            return  # There is nothing to say.
        talker.begin(self.header)
        vocoder = Vocoder(self._model.code2wav)
        token: int | None = step.token
        chunk: list[Codes] = []
        tokens = frames = 0
        while (codes := talker.step(token)) is not None:
            tokens += token is not None
            frames += 1
            is_at_limit = frames >= min(SPARE_FRAMES + FRAMES_PER_TOKEN * tokens, MAX_FRAMES)
            chunk.append(codes)
            yield OmniStep(codes=codes, is_cut_short=is_at_limit)
            if is_at_limit:
                break
            if len(chunk) == CHUNK_FRAMES:
                yield OmniStep(waveform=vocoder.decode(chunk))
                chunk = []
            token = None
            if (thinker_step := next(thinker_steps, None)) is not None:
                token = thinker_step.token
                yield thinker_step
        if chunk:
            yield OmniStep(waveform=vocoder.decode(chunk))

    def _audio_tokens(self, samples: int) -> int:
        block_columns = 2 * self._audio_config.n_window  # Each block is rounded up by itself.
        blocks, rest = divmod(samples // self._extractor.hop_length, block_columns)
        block_tokens = math.ceil(block_columns / _COLUMNS_PER_TOKEN)
        return int(blocks * block_tokens + math.ceil(rest / _COLUMNS_PER_TOKEN))

    def _spectrogram(self, recording: Waveform) -> Tensor:
        features = self._extractor(
            recording, sampling_rate=16_000, padding=True, truncation=False, return_tensors="pt"
        )
        spectrogram: Tensor = features["input_features"][0]
        return spectrogram

    def _windows(self, spectrogram: Tensor) -> Iterator[Tensor]:
        """The encoder attends within windows of 8 s, so each can be a step of its own.

        A remainder of less than one block stays with the window before it, so that it is padded as
        it would be in the whole spectrogram.
        """
        block_columns = 2 * self._audio_config.n_window
        window_columns = self._audio_config.n_window_infer // block_columns * block_columns
        last_cut = spectrogram.shape[1] - block_columns
        cuts = list(range(window_columns, last_cut + 1, window_columns))
        yield from spectrogram.tensor_split(cuts, dim=1)


def _sample_text_token(logits: Tensor, temperature: float, generator: torch.Generator) -> int:
    if temperature < _MIN_TEMPERATURE:
        return int(logits.argmax())
    processors = [TemperatureLogitsWarper(float(temperature)), TopKLogitsWarper(50)]
    return read_choices(sample(logits, processors, draw_noise(1, logits.shape[1], generator)))[0]
