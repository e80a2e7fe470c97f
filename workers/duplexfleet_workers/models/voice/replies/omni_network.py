"""Qwen3-Omni's tensors: its prompt, its thinker, and the loop that overlaps thinking with speech.

transformers' `generate` runs thinker, talker and vocoder one after the other, each to its end. Here
they take turns in short steps, with the same results.
"""

import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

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

from duplexfleet_workers.models.text.tokens import Vocabulary
from duplexfleet_workers.models.voice.replies.omni_sampling import draw
from duplexfleet_workers.models.voice.replies.omni_speech import Codes, Talker, Vocoder, Waveform
from duplexfleet_workers.models.weights import load_whole

CHUNK_FRAMES = 4  # Equal chunks play without gaps as soon as they are made faster than they play.

# A talker can fail to stop. Speech takes about four frames a token, and this allows three times it.
FRAMES_PER_TOKEN = 12
SPARE_FRAMES = 50
MAX_FRAMES = 4096

_DEFAULT_VOICE = "ethan"  # As in `generate`.
_MIN_TEMPERATURE = 1e-4  # Any lower is as good as greedy, and could make the logits overflow.
_COLUMNS_PER_TOKEN = 8  # Of a spectrogram.


@dataclass(frozen=True, eq=False)
class Turn:
    role: str
    tokens: list[int]  # With its markup, and a placeholder for each token of the recording.
    recording: Waveform | None = None


@dataclass(frozen=True, eq=False)
class Question:
    """A whole prompt. The masks have an entry for each token."""

    tokens: Tensor
    is_audio: Tensor
    is_user: Tensor
    spectrograms: list[Tensor]


@dataclass(frozen=True, eq=False)
class Step:
    """What one step made. While the prompt is being read, that is nothing."""

    token: int | None = None
    codes: Codes | None = None
    waveform: Waveform | None = None
    is_cut_short: bool = False


Steps = Generator[Step, None, None]


class OmniNetwork:
    """`turn` and `question` are for any thread. A reply's state is all in its generator."""

    def __init__(self, folder: str, device: torch.device, dtype: torch.dtype) -> None:
        # The checkpoint's processor would need torchvision, for videos.
        self._extractor = WhisperFeatureExtractor.from_pretrained(folder)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        # Qwen does not mark <think> and <tool_call> as special, so a caller could write them.
        added = [token.content for token in tokenizer.added_tokens_decoder.values()]
        tokenizer.backend_tokenizer.add_special_tokens(added)
        self.vocabulary = Vocabulary(tokenizer)

        model = load_whole(
            Qwen3OmniMoeForConditionalGeneration, folder, dtype=dtype, attn_implementation="sdpa"
        )
        del model.thinker.model.visual
        self._model = model.to(device)
        self._device = device
        self._slice_tokens = 128 if device.type == "cpu" else 2048

        config = model.config
        self._audio_token: int = config.thinker_config.audio_token_id
        self._audio_config = config.thinker_config.audio_config
        self.context_tokens: int = config.thinker_config.text_config.max_position_embeddings
        self.header = self.vocabulary.markup("<|im_start|>assistant\n")
        speakers = config.talker_config.speaker_id if model.has_talker else ()
        self.voices: tuple[str, ...] = tuple(sorted(speakers, key=lambda v: v != _DEFAULT_VOICE))

    def turn(self, role: str, text: str, recording: Waveform | None = None) -> Turn:
        """In ChatML, by which the talker finds its way too. `recording` is at 16 kHz."""
        markup = self.vocabulary.markup
        tokens = markup(f"<|im_start|>{role}\n")
        if recording is not None:
            if (lacking := self._extractor.n_fft - len(recording)) > 0:
                recording = np.pad(recording, (0, lacking))
            placeholders = [self._audio_token] * self._audio_tokens(len(recording))
            tokens += markup("<|audio_start|>") + placeholders + markup("<|audio_end|>")
        return Turn(role, tokens + self.vocabulary.plain(text) + markup("<|im_end|>\n"), recording)

    def question(self, turns: Sequence[Turn]) -> Question:
        turns = [*turns, Turn("assistant", self.header)]
        tokens = torch.tensor([token for turn in turns for token in turn.tokens])
        is_user = torch.tensor([turn.role == "user" for turn in turns for _ in turn.tokens])
        spectrograms = [self._spectrogram(t.recording) for t in turns if t.recording is not None]
        return Question(tokens, tokens == self._audio_token, is_user, spectrograms)

    @torch.inference_mode()
    def answer(
        self,
        question: Question,
        max_new_tokens: int,
        temperature: float,
        voice: str | None,
        seed: int,
    ) -> Steps:
        """Do one short step for each `next`. Without a `voice` there is only text."""
        talker = None if voice is None else Talker(self._model, voice, seed)
        thinking = self._think(question, max_new_tokens, temperature, talker, seed + 1)
        if talker is not None:
            yield from self._speak(thinking, talker)
        yield from thinking  # All of it, or what a talker that stopped early has left.

    def _think(
        self,
        question: Question,
        max_new_tokens: int,
        temperature: float,
        talker: Talker | None,
        seed: int,
    ) -> Steps:
        thinker = self._model.thinker
        body = thinker.model.language_model
        cache = DynamicCache(config=body.config)
        chance = torch.Generator().manual_seed(seed)
        state = yield from self._read(question, cache, talker)
        for count in range(1, max_new_tokens + 1):
            token = _choose(thinker.lm_head(state), temperature, chance)
            if token == self._model.config.im_end_token_id:
                return
            yield Step(token=token, is_cut_short=count == max_new_tokens)
            if count < max_new_tokens:
                tokens = torch.tensor([[token]], device=self._device)
                state = body(input_ids=tokens, cache=cache, use_cache=True).last_hidden_state[:, -1]

    def _read(
        self, question: Question, cache: DynamicCache, talker: Talker | None
    ) -> Generator[Step, None, Tensor]:
        """Fill the thinker's cache and the talker's, and return the thinker's last state.

        Without pictures, all three axes of the rotary positions count tokens, which is the default.
        """
        thinker = self._model.thinker.model
        is_audio, is_user = question.is_audio.to(self._device), question.is_user.to(self._device)
        embeddings = thinker.language_model.embed_tokens(question.tokens.to(self._device))
        heard = []
        for window in itertools.chain.from_iterable(map(self._windows, question.spectrograms)):
            columns = torch.tensor([window.shape[1]], device=self._device)
            output = thinker.audio_tower(window.to(self._device), feature_lens=columns)
            heard.append(output.last_hidden_state)
            yield Step()
        if heard:
            embeddings[is_audio] = torch.cat(heard)

        layer = self._model.config.talker_config.accept_hidden_layer
        slices = (whole.split(self._slice_tokens) for whole in (embeddings, is_audio, is_user))
        for rows, audio, user in zip(*slices, strict=True):
            output = thinker.language_model(
                inputs_embeds=rows[None], cache=cache, use_cache=True, output_hidden_states=[layer]
            )
            if talker is not None and user.any():
                talker.read(rows[user], output.hidden_states[layer][0, user], audio[user])
            yield Step()
        state: Tensor = output.last_hidden_state[:, -1]
        return state

    def _speak(self, thinking: Steps, talker: Talker) -> Steps:
        """Pass on the thinker's steps, with a frame after each token, until the speech ends."""
        for step in thinking:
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
            yield Step(codes=codes, is_cut_short=is_at_limit)
            if is_at_limit:
                break
            if len(chunk) == CHUNK_FRAMES:
                yield Step(waveform=vocoder.decode(chunk))
                chunk = []
            token = None
            if (thought := next(thinking, None)) is not None:
                token = thought.token
                yield thought
        if chunk:
            yield Step(waveform=vocoder.decode(chunk))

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

        A rest of under one block stays with the window before it, to be padded as in the whole.
        """
        block_columns = 2 * self._audio_config.n_window
        window_columns = self._audio_config.n_window_infer // block_columns * block_columns
        last_cut = spectrogram.shape[1] - block_columns
        cuts = list(range(window_columns, last_cut + 1, window_columns))
        yield from spectrogram.tensor_split(cuts, dim=1)


def _choose(logits: Tensor, temperature: float, chance: torch.Generator) -> int:
    if temperature < _MIN_TEMPERATURE:
        return int(logits.argmax())
    return draw(logits, [TemperatureLogitsWarper(float(temperature)), TopKLogitsWarper(50)], chance)
