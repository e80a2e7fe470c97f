"""What a row needs before its first tick: its prompt, and the past of a call that has moved."""

from collections.abc import Generator, Iterator
from contextlib import nullcontext
from itertools import zip_longest

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from duplexfleet_workers.models.lockstep.engine.calls import STREAMS, Past, Priming, Sampling
from duplexfleet_workers.models.lockstep.engine.mimi import FRAME_SAMPLES
from duplexfleet_workers.models.lockstep.engine.network import Call, Network
from duplexfleet_workers.models.lockstep.engine.prefixes import Prefix, PrefixCache
from duplexfleet_workers.models.lockstep.engine.sampling import plan_draws
from duplexfleet_workers.models.lockstep.engine.streams import (
    AGENT,
    PROMPT_RECORD,
    Tokens,
    columns_of,
    initial_record,
    prompt_columns,
    speech_of,
)

CODEC_REPLAY_FRAMES = 25  # The most of a call's end that is heard and spoken again after a crash.

# A GPU reads this many positions in about the time that it takes to read the weights.
_GPU_SLICE_POSITIONS = 128
_CPU_SLICE_POSITIONS = 64
_CODEC_SLICE_FRAMES = 2
# cuDNN's attention is left out: it stops to build a plan for every new length.
_GPU_ATTENTION = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def prompt_positions(priming: Priming) -> int:
    voice_positions = len(priming.voice.embeddings) if priming.voice else 0
    return voice_positions + len(prompt_columns(priming, PROMPT_RECORD))


class Prefill:
    """One row's job. Making it checks the arguments and touches nothing.

    A past too long to fit behind the prompt loses its start, so a prefill never wraps the ring.
    """

    def __init__(
        self,
        network: Network,
        prefixes: PrefixCache,
        row: int,
        priming: Priming,
        sampling: Sampling,
        past: Past | None,
    ) -> None:
        self._network, self._prefixes, self._row, self._priming = network, prefixes, row, priming
        self._initial = initial_record(network.config.text_vocabulary)
        self._prompt = prompt_columns(priming, self._initial)
        past = past or Past(np.empty((0, STREAMS), np.int16), frames=0)
        sampling.check()
        _check_priming(priming, self._prompt, self._initial, network.config.temporal.width)
        _check_past(past, self._initial)
        self.call = Call(sampling, prompt_positions(priming), 0, past.frames, self._initial)

        room = network.config.context - self.call.prompt_positions
        self._is_whole = len(past.tokens) == past.frames <= room
        # Of a past that is not whole, the first record serves only as the one before the second.
        self._records = past.tokens[-room - 1 :].astype(np.int64)
        self._replays_codec = past.codec is None
        audio = np.empty(0) if past.recent_audio is None else past.recent_audio
        self._heard = np.nan_to_num(audio, posinf=0, neginf=0).astype(np.float32)
        self._slices = self._run()

    @property
    def positions_left(self) -> int:
        done = self.call.position
        if self._priming in self._prefixes:
            done = max(done, self.call.prompt_positions)
        return self.call.prompt_positions + len(self._records) - done

    def advance(self) -> bool:
        """Do one slice, and tell whether it was the last."""
        on_gpu = self._network.device.type == "cuda"
        with sdpa_kernel(_GPU_ATTENTION) if on_gpu else nullcontext():
            is_done = next(self._slices, True) is True
        self._network.wait()  # Or a caller that times its slices would queue them up before a tick.
        return is_done

    def _run(self) -> Iterator[None]:
        records = self._records
        opening = self._initial
        if self.call.prompt_positions:
            opening = self._opening((yield from self._read_prompt()))
        if self._is_whole:
            records = np.vstack([opening, records])
        self.call.record = records[-1]
        if len(records) > 1:
            if self.call.prompt_positions:
                yield
            yield from self._read(columns_of(records))
        if self._replays_codec:
            yield from self._replay_codec(speech_of(records))

    def _read_prompt(self) -> Generator[None, None, Tensor]:
        start = self._network.rings.start_of(self._row, self.call.prompt_positions)
        if prefix := self._prefixes.get(self._priming):
            start.copy_(prefix.keys_and_values)
            self.call.position = prefix.positions
            return prefix.hidden
        voice = self._priming.voice
        hidden = yield from self._read(self._prompt, voice.embeddings if voice else None)
        self._prefixes.add_copy(self._priming, Prefix(start, hidden))
        return hidden

    def _read(self, columns: Tokens, voice: Tensor | None = None) -> Generator[None, None, Tensor]:
        """Read a voice's embeddings, if any, and then `columns`, pausing between slices."""
        temporal = self._network.temporal
        device, dtype = temporal.device, temporal.dtype
        size = _GPU_SLICE_POSITIONS if device.type == "cuda" else _CPU_SLICE_POSITIONS
        given = torch.empty(0, self._network.config.temporal.width) if voice is None else voice
        tokens = torch.from_numpy(columns)
        while True:
            first, given = given[:size], given[size:]
            rest, tokens = tokens[: size - len(first)], tokens[size - len(first) :]
            embeddings = torch.cat([first.to(device, dtype), temporal.embed(rest.to(device))])
            start = self.call.position
            self.call.position += len(embeddings)
            hidden = temporal.read(self._network.rings, self._row, start, embeddings)
            if not len(tokens):
                return hidden
            yield

    def _opening(self, hidden: Tensor) -> Tokens:
        """The record of the prompt's last step. Its delayed streams still belong to the prompt.

        NVIDIA's server takes this step on hearing the first frame, and stays one frame behind.
        """
        draws = plan_draws([self.call.sampling], [0])
        choose = self._network.sampler.chooser(torch.from_numpy(draws).to(hidden.device))
        record = PROMPT_RECORD.copy()
        record[: AGENT + 1] = self._network.depth.sample(hidden, choose, codebooks=1)[0].tolist()
        return record

    def _replay_codec(self, speech: Tokens) -> Iterator[None]:
        codec, device, rows = self._network.codec, self._network.device, self._row + 1
        active = torch.arange(rows, device=device) == self._row
        heard = self._heard.reshape(-1, FRAME_SAMPLES)[-CODEC_REPLAY_FRAMES:]
        for index, (audio, codes) in enumerate(zip_longest(heard, speech[-CODEC_REPLAY_FRAMES:])):
            if index % _CODEC_SLICE_FRAMES == 0:
                yield
            if audio is not None:
                codec.encode(torch.from_numpy(audio).to(device).repeat(rows, 1), active)
            if codes is not None:
                codec.decode(torch.from_numpy(codes).to(device).repeat(rows, 1), active)


def _check_priming(priming: Priming, prompt: Tokens, initial: Tokens, width: int) -> None:
    if priming.voice and priming.voice.embeddings.shape[1] != width:
        raise ValueError(f"the voice is not for a model of width {width}")
    if not _are_known(prompt, initial):
        raise ValueError("the voice or the persona has tokens that the model does not know")


def _check_past(past: Past, initial: Tokens) -> None:
    tokens = past.tokens
    if tokens.shape[1:] != (STREAMS,) or not _are_known(tokens, initial):
        raise ValueError("the past's tokens are not this model's records")
    if not min(1, past.frames) <= len(tokens) <= past.frames:
        raise ValueError(f"a past of {past.frames} frames cannot end in {len(tokens)} records")
    if past.recent_audio is not None and past.recent_audio.size % FRAME_SAMPLES:
        raise ValueError("the past's audio is not whole frames")


def _are_known(tokens: NDArray[np.integer], initial: Tokens) -> bool:
    """On a GPU, one token out of range would end every call."""
    return bool(((tokens >= 0) & (tokens <= initial)).all())
