"""What a row reads before its first tick: its prompt, and after a move the call's history."""

from collections.abc import Generator, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from duplexfleet_workers.models.common.devices import without_cudnn_attention
from duplexfleet_workers.models.lockstep.engine.codec_replay import CodecReplay
from duplexfleet_workers.models.lockstep.engine.datatypes import (
    STREAMS,
    CallSnapshot,
    Sampling,
    SystemPrompt,
)
from duplexfleet_workers.models.lockstep.engine.mimi.codec import FRAME_SAMPLES
from duplexfleet_workers.models.lockstep.engine.network import MoshiNetwork, RowState
from duplexfleet_workers.models.lockstep.engine.prefixes import Prefix, PrefixCache
from duplexfleet_workers.models.lockstep.engine.sampling import pack_sampling_params
from duplexfleet_workers.models.lockstep.engine.streams import (
    AGENT,
    PROMPT_STEP_TOKENS,
    Tokens,
    initial_tokens,
    inputs_of,
    output_codes_of,
    prompt_inputs,
)

# On a GPU, a smaller chunk would spend most of its time reading weights and launching kernels.
_GPU_CHUNK_POSITIONS = 512
_CPU_CHUNK_POSITIONS = 64


def prompt_positions(prompt: SystemPrompt) -> int:
    voice_positions = len(prompt.voice.embeddings) if prompt.voice else 0
    return voice_positions + len(prompt_inputs(prompt, PROMPT_STEP_TOKENS))


class Prefill:
    """Fills one row's KV cache, in chunks that are short enough to run between ticks.

    The constructor only checks the arguments, raising `ValueError`; `advance` does the work. A
    history that is too long to fit after the prompt loses its start, so a prefill never wraps
    around the KV cache, which is a ring buffer. With `max_frames`, no more of it than that is read.
    """

    def __init__(
        self,
        network: MoshiNetwork,
        prefixes: PrefixCache,
        row: int,
        prompt: SystemPrompt,
        sampling: Sampling,
        snapshot: CallSnapshot | None,
        max_frames: int | None = None,
    ) -> None:
        self._network, self._prefixes, self._row, self._prompt = network, prefixes, row, prompt
        self._initial = initial_tokens(network.config.text_vocabulary)
        self._prompt_inputs = prompt_inputs(prompt, self._initial)
        snapshot = snapshot or CallSnapshot(np.empty((0, STREAMS), np.int16), frames=0)
        sampling.check()
        _check_prompt(prompt, self._prompt_inputs, self._initial, network.config.temporal.width)
        _check_snapshot(snapshot, self._initial)
        self.state = RowState(sampling, prompt_positions(prompt), 0, snapshot.frames, self._initial)

        free_positions = network.config.context - self.state.prompt_positions
        kept_frames = min(free_positions, max_frames or free_positions)
        self.leaves_out_context = kept_frames < min(free_positions, len(snapshot.tokens))
        self._is_whole_history = len(snapshot.tokens) == snapshot.frames <= kept_frames
        # A step's input needs the step before it. So when the start of the history is lost, keep
        # one step more than fits, which serves only that purpose.
        self._steps = snapshot.tokens[-kept_frames - 1 :].astype(np.int64)
        self._recent_audio = snapshot.recent_audio
        self._chunks: Iterator[None] = self._run()

    @property
    def positions_left(self) -> int:
        done = self.state.position
        if self._prompt in self._prefixes:
            done = max(done, self.state.prompt_positions)
        return self.state.prompt_positions + len(self._steps) - done

    def advance(self) -> bool:
        """Do one chunk, and tell whether it was the last."""
        with without_cudnn_attention():
            is_done = next(self._chunks, True) is True
        # Without this wait a GPU's chunks would seem to take no time, and a scheduler that times
        # them would queue many ahead of the next tick.
        self._network.synchronize()
        return is_done

    def catch_up(self, later_steps: NDArray[np.int16]) -> None:
        """After the last chunk: read, all at once, the steps that have followed the snapshot's."""
        if len(later_steps):
            steps = np.vstack([self.state.step_tokens, later_steps])
            self._chunks = self._prefill_inputs(inputs_of(steps))
            while not self.advance():
                pass

    def codec_replay(self) -> CodecReplay:
        """After the last chunk: what rebuilds the codec's state, if the snapshot had none."""
        return CodecReplay(self._recent_audio, output_codes_of(self._steps))

    def _run(self) -> Iterator[None]:
        """Do the whole prefill, yielding between chunks."""
        steps = self._steps
        before_first = self._initial
        if self.state.prompt_positions:
            before_first = self._last_prompt_step((yield from self._prefill_prompt()))
        if self._is_whole_history:
            steps = self._steps = np.vstack([before_first, steps])
        self.state.step_tokens = steps[-1]
        if len(steps) > 1:
            if self.state.prompt_positions:
                yield
            yield from self._prefill_inputs(inputs_of(steps))

    def _prefill_prompt(self) -> Generator[None, None, Tensor]:
        """Read the prompt, or copy it from the cache. Return the output at its last position."""
        views = self._network.kv_cache.prefix_views(self._row, self.state.prompt_positions)
        if prefix := self._prefixes.get(self._prompt):
            for view, cached in zip(views, prefix.cached, strict=True):
                view.copy_(cached)
            self.state.position = prefix.positions
            return prefix.hidden
        voice = self._prompt.voice
        hidden = yield from self._prefill_inputs(
            self._prompt_inputs, voice.embeddings if voice else None
        )
        self._prefixes.add_copy(self._prompt, Prefix(views, hidden))
        return hidden

    def _prefill_inputs(
        self, inputs: Tokens, voice: Tensor | None = None
    ) -> Generator[None, None, Tensor]:
        """Read a voice's embeddings, if any, and then `inputs`, pausing between chunks."""
        temporal = self._network.temporal
        device, dtype = temporal.device, temporal.dtype
        size = _GPU_CHUNK_POSITIONS if device.type == "cuda" else _CPU_CHUNK_POSITIONS
        voice_left = torch.empty(0, self._network.config.temporal.width) if voice is None else voice
        tokens = torch.from_numpy(inputs)
        while True:
            first, voice_left = voice_left[:size], voice_left[size:]
            rest, tokens = tokens[: size - len(first)], tokens[size - len(first) :]
            embeddings = torch.cat([first.to(device, dtype), temporal.embed(rest.to(device))])
            start = self.state.position
            self.state.position += len(embeddings)
            hidden = temporal.prefill(self._network.kv_cache, self._row, start, embeddings)
            if not len(tokens):
                return hidden
            yield

    def _last_prompt_step(self, hidden: Tensor) -> Tokens:
        """Sample the tokens of the prompt's last step. Its delayed streams keep the prompt's.

        NVIDIA's server takes this step only when the first frame arrives, so it runs one frame
        behind this engine.
        """
        sampling_params = pack_sampling_params([self.state.sampling], [0])
        sample_fn = self._network.sampler.make_sample_fn(
            torch.from_numpy(sampling_params).to(hidden.device)
        )
        step_tokens = PROMPT_STEP_TOKENS.copy()
        sampled = self._network.depth.sample(hidden, sample_fn, codebooks=1)
        step_tokens[: AGENT + 1] = sampled[0].tolist()
        return step_tokens


def _check_prompt(prompt: SystemPrompt, inputs: Tokens, initial: Tokens, width: int) -> None:
    if prompt.voice and prompt.voice.embeddings.shape[1] != width:
        raise ValueError(f"the voice is not for a model of width {width}")
    if not _are_in_vocabulary(inputs, initial):
        raise ValueError("the voice or the persona has tokens that the model does not know")


def _check_snapshot(snapshot: CallSnapshot, initial: Tokens) -> None:
    tokens = snapshot.tokens
    if tokens.shape[1:] != (STREAMS,) or not _are_in_vocabulary(tokens, initial):
        raise ValueError("the snapshot's tokens do not fit this model")
    if not min(1, snapshot.frames) <= len(tokens) <= snapshot.frames:
        raise ValueError(f"a snapshot of {snapshot.frames} frames cannot have {len(tokens)} steps")
    if snapshot.recent_audio is not None and snapshot.recent_audio.size % FRAME_SAMPLES:
        raise ValueError("the snapshot's audio is not whole frames")


def _are_in_vocabulary(tokens: NDArray[np.integer], initial: Tokens) -> bool:
    """On a GPU, an index out of range breaks the device for every call, so tokens are checked."""
    return bool(((tokens >= 0) & (tokens <= initial)).all())
