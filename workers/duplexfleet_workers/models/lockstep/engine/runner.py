"""One tick on the device: one copy in, the codec and both transformers, and one copy out."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from duplexfleet_workers.models.common.attention.plain import attend_plain
from duplexfleet_workers.models.common.graphs import capture_graphs
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.lockstep.engine.datatypes import STREAMS
from duplexfleet_workers.models.lockstep.engine.graphs import BatchShape, GraphBuckets
from duplexfleet_workers.models.lockstep.engine.mimi.codec import CODEBOOK_ENTRIES, FRAME_SAMPLES
from duplexfleet_workers.models.lockstep.engine.network import MoshiNetwork, RowState
from duplexfleet_workers.models.lockstep.engine.sampling import (
    SAMPLING_FIELDS,
    pack_sampling_params,
)
from duplexfleet_workers.models.lockstep.engine.streams import (
    AGENT,
    CALLER,
    IS_DELAYED,
    PAD_TOKEN,
    SAMPLED_STREAMS,
    initial_tokens,
)

# The columns of the input buffer, which is float64 because that type holds all of them exactly. The
# output buffer has only AUDIO and STEP_TOKENS.
AUDIO = slice(0, FRAME_SAMPLES)
STEP_TOKENS = slice(AUDIO.stop, AUDIO.stop + STREAMS)
# Whether the row is active, its position, and the length of its prompt.
_POSITION = slice(STEP_TOKENS.stop, STEP_TOKENS.stop + 3)
_SAMPLING = slice(_POSITION.stop, _POSITION.stop + SAMPLED_STREAMS * SAMPLING_FIELDS)


class TickRunner:
    """Owns a tick's input and output buffers, and on CUDA the graphs that compute between them."""

    def __init__(self, network: MoshiNetwork, keep_persona: bool, checks: SelfChecks) -> None:
        self._network, self._keep_persona, self._checks = network, keep_persona, checks
        rows, device = network.rows, network.device
        self._input = torch.zeros((rows, _SAMPLING.stop), dtype=torch.float64, device=device)
        self._output = torch.zeros((rows, STEP_TOKENS.stop), dtype=torch.float32, device=device)
        self._host_input, self._host_output = (
            torch.zeros(buffer.shape, dtype=buffer.dtype, pin_memory=device.type == "cuda")
            for buffer in (self._input, self._output)
        )
        self._initial = torch.tensor(initial_tokens(network.config.text_vocabulary), device=device)
        self._is_delayed = torch.tensor(IS_DELAYED, device=device)
        is_plain = network.temporal.attend is attend_plain
        self._buckets = GraphBuckets(rows, network.config.context, by_length=is_plain)
        self._graphs: dict[BatchShape, Callable[[], None]] = {}

    def warm_up(self) -> None:
        """Run with every row inactive, which changes none of them."""
        if self._network.device.type != "cuda":
            self._input.zero_()
            self.compute(BatchShape(rows=1, kv_length=1))
        elif not self._graphs:
            self._checks.passes("tick graphs", self.use_graphs)

    def use_graphs(self) -> None:
        """Capture them, and keep them if each computes what a plain tick does. Otherwise raise."""
        device = self._network.device
        self._input.zero_()
        graphs = capture_graphs(self.compute, self._buckets.largest_first(), device)
        # This input is not the one of the capture, so a graph that had kept a value would differ.
        generator = torch.Generator(device).manual_seed(0)
        self._input[:, AUDIO].normal_(0, 0.1, generator=generator)
        self._input[:, STEP_TOKENS].random_(PAD_TOKEN + 1, generator=generator)
        self._input[:, _POSITION.start + 1] = 2
        for batch_shape, replay in graphs.items():
            output = self._output[: batch_shape.rows]
            self.compute(batch_shape)
            expected = output.clone()
            output.zero_()
            replay()
            # Rounding may break a tie between two tokens differently, which changes that one row.
            is_same = torch.isclose(output, expected, rtol=0, atol=1e-3).all(dim=1)
            if 2 * int(is_same.sum()) < batch_shape.rows:
                raise ValueError(f"the graph for {batch_shape} differs from a plain tick")
        self._graphs = graphs

    def run(
        self, states: Mapping[int, RowState], audio: Mapping[int, NDArray[np.float32]]
    ) -> NDArray[np.float32]:
        """Tick these rows, and return the output buffer, which the next run overwrites."""
        # Frames count from 1 here, since the prompt's last step was sampled with frame 0's noise.
        sampling_params = pack_sampling_params(
            [state.sampling for state in states.values()],
            [state.frames + 1 for state in states.values()],
        )
        tick_input = self._host_input.numpy()
        tick_input.fill(0)
        for (row, state), row_params in zip(states.items(), sampling_params, strict=True):
            tick_input[row, AUDIO] = audio[row]
            tick_input[row, STEP_TOKENS] = state.step_tokens
            tick_input[row, _POSITION] = True, state.position, state.prompt_positions
            tick_input[row, _SAMPLING] = row_params.ravel()
        filled = 1 + max(state.position for state in states.values())
        kv_length = min(filled, self._network.config.context)
        batch_shape = BatchShape(max(states) + 1, kv_length)
        self._input.copy_(self._host_input, non_blocking=True)
        if self._graphs:
            self._graphs[self._buckets.covering(batch_shape)]()
        else:
            self.compute(batch_shape)
        self._host_output.copy_(self._output, non_blocking=True)
        self._network.synchronize()
        return self._host_output.numpy()

    @torch.inference_mode()
    def compute(self, batch_shape: BatchShape) -> None:
        """Fill the output buffer from the input buffer.

        Shapes depend on `batch_shape` alone and no value is read on the host, so a CUDA graph can
        capture this.
        """
        network = self._network
        tick_input, tick_output = self._input[: batch_shape.rows], self._output[: batch_shape.rows]
        previous = tick_input[:, STEP_TOKENS].long()
        flags, positions, prompt_positions = tick_input[:, _POSITION].long().unbind(dim=1)
        active, is_first = flags.bool(), positions == 0

        # One NaN sample would stay in the encoder's state, and spoil all of the call's later input.
        input_codes = network.codec.encode(tick_input[:, AUDIO].float().nan_to_num(0, 0, 0), active)
        # Only a call without a prompt is at position 0. There it reads the initial token in every
        # stream, and at position 1 it still does in the delayed streams.
        input_codes = torch.where(is_first[:, None], CODEBOOK_ENTRIES, input_codes)
        inputs = previous.clone()
        inputs[:, CALLER] = input_codes[:, 0]

        pinned = prompt_positions if self._keep_persona else None
        hidden = network.temporal.step(
            network.kv_cache, inputs, positions, pinned, active, batch_shape.kv_length
        )
        sampling_params = tick_input[:, _SAMPLING].unflatten(1, (SAMPLED_STREAMS, SAMPLING_FIELDS))
        sampled = network.depth.sample(hidden, network.sampler.make_sample_fn(sampling_params))
        step_tokens = torch.cat([sampled, input_codes], dim=1)
        tick_output[:, STEP_TOKENS] = torch.where(
            is_first[:, None] & self._is_delayed, self._initial, step_tokens
        )

        output_codes = torch.where(self._is_delayed, step_tokens, previous)[:, AGENT:CALLER]
        audio = network.codec.decode(output_codes, active & ~is_first)
        tick_output[:, AUDIO] = torch.where(is_first[:, None], 0, audio)
