"""One tick: a copy to the device, hearing, thinking and speaking there, and a copy back."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from duplexfleet_workers.models.lockstep.engine.calls import STREAMS
from duplexfleet_workers.models.lockstep.engine.graphs import Buckets, Extent, Graphs
from duplexfleet_workers.models.lockstep.engine.mimi import CODEBOOK_ENTRIES, FRAME_SAMPLES
from duplexfleet_workers.models.lockstep.engine.network import Call, Network
from duplexfleet_workers.models.lockstep.engine.sampling import DRAW_FIELDS, plan_draws
from duplexfleet_workers.models.lockstep.engine.streams import (
    AGENT,
    CALLER,
    IS_DELAYED,
    SAMPLED_STREAMS,
    initial_record,
)

# A row of the inbox, in float64 because that holds all of these exactly. The outbox ends at RECORD.
AUDIO = slice(0, FRAME_SAMPLES)
RECORD = slice(AUDIO.stop, AUDIO.stop + STREAMS)
_PLACE = slice(RECORD.stop, RECORD.stop + 3)  # Is it active, its position, its prompt's length.
_DRAWS = slice(_PLACE.stop, _PLACE.stop + SAMPLED_STREAMS * DRAW_FIELDS)


class Step:
    def __init__(self, network: Network, keep_persona: bool) -> None:
        self._network, self._keep_persona = network, keep_persona
        rows, device = network.rows, network.device
        self._inbox = torch.zeros((rows, _DRAWS.stop), dtype=torch.float64, device=device)
        self._outbox = torch.zeros((rows, RECORD.stop), dtype=torch.float32, device=device)
        self._host_inbox, self._host_outbox = (
            torch.zeros(box.shape, dtype=box.dtype, pin_memory=device.type == "cuda")
            for box in (self._inbox, self._outbox)
        )
        self._initial = torch.tensor(initial_record(network.config.text_vocabulary), device=device)
        self._is_delayed = torch.tensor(IS_DELAYED, device=device)
        self._graphs: Graphs | None = None

    def warm_up(self) -> None:
        """Run with every row paused, which changes none of them."""
        network = self._network
        self._inbox.zero_()
        if network.device.type != "cuda":
            self.compute(Extent(rows=1, reach=1))
        elif self._graphs is None:
            buckets = Buckets(network.rows, network.config.context)
            self._graphs = Graphs(self.compute, buckets, network.device)

    def run(
        self, calls: Mapping[int, Call], audio: Mapping[int, NDArray[np.float32]]
    ) -> NDArray[np.float32]:
        """Return the outbox, which is good until the next run."""
        # The draws of frame 0 went to the tokens that follow the prompt.
        draws = plan_draws(
            [call.sampling for call in calls.values()], [call.frames + 1 for call in calls.values()]
        )
        inbox = self._host_inbox.numpy()
        inbox.fill(0)
        for (row, call), draw in zip(calls.items(), draws, strict=True):
            inbox[row, AUDIO] = audio[row]
            inbox[row, RECORD] = call.record
            inbox[row, _PLACE] = True, call.position, call.prompt_positions
            inbox[row, _DRAWS] = draw.ravel()
        filled = 1 + max(call.position for call in calls.values())
        reach = min(filled, self._network.config.context)
        extent = Extent(max(calls) + 1, reach)
        self._inbox.copy_(self._host_inbox, non_blocking=True)
        (self._graphs.run if self._graphs else self.compute)(extent)
        self._host_outbox.copy_(self._outbox, non_blocking=True)
        self._network.wait()
        return self._host_outbox.numpy()

    @torch.inference_mode()
    def compute(self, extent: Extent) -> None:
        """From the inbox to the outbox, with shapes that depend on `extent` alone."""
        network = self._network
        inbox, outbox = self._inbox[: extent.rows], self._outbox[: extent.rows]
        previous = inbox[:, RECORD].long()
        flags, positions, prompt_positions = inbox[:, _PLACE].long().unbind(dim=1)
        active, is_first = flags.bool(), positions == 0

        # One sample that is not a number would stay in the encoder's state and deafen the call.
        heard = network.codec.encode(inbox[:, AUDIO].float().nan_to_num(0, 0, 0), active)
        # A call without a prompt reads only initial tokens at first, then only in delayed streams.
        heard = torch.where(is_first[:, None], CODEBOOK_ENTRIES, heard)
        columns = previous.clone()
        columns[:, CALLER] = heard[:, 0]

        pinned = prompt_positions if self._keep_persona else None
        hidden = network.temporal.step(
            network.rings, columns, positions, pinned, active, extent.reach
        )
        draws = inbox[:, _DRAWS].unflatten(1, (SAMPLED_STREAMS, DRAW_FIELDS))
        sampled = network.depth.sample(hidden, network.sampler.chooser(draws))
        record = torch.cat([sampled, heard], dim=1)
        outbox[:, RECORD] = torch.where(is_first[:, None] & self._is_delayed, self._initial, record)

        speech = torch.where(self._is_delayed, record, previous)[:, AGENT:CALLER]
        audio = network.codec.decode(speech, active & ~is_first)
        outbox[:, AUDIO] = torch.where(is_first[:, None], 0, audio)
