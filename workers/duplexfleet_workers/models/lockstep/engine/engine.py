"""Many calls in one batch: a row each, advanced together one frame at a time."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.lockstep.engine.arguments import (
    check_frames,
    check_ready,
    check_row,
)
from duplexfleet_workers.models.lockstep.engine.backfill import RECENT_FRAMES, Backfill
from duplexfleet_workers.models.lockstep.engine.codec_replay import CodecReplay, replay_chunk
from duplexfleet_workers.models.lockstep.engine.datatypes import (
    CallSnapshot,
    OutputFrame,
    Sampling,
    SystemPrompt,
)
from duplexfleet_workers.models.lockstep.engine.network import MoshiNetwork, RowState
from duplexfleet_workers.models.lockstep.engine.prefill import Prefill, prompt_positions
from duplexfleet_workers.models.lockstep.engine.prefixes import PrefixCache
from duplexfleet_workers.models.lockstep.engine.runner import AUDIO, STEP_TOKENS, TickRunner
from duplexfleet_workers.models.lockstep.engine.streams import PAD_TOKEN, SILENCE_CODES, TEXT

_OLDEST_PREFILL_EVERY_CHUNKS = 4


@dataclass
class _StartingRow:
    prefill: Prefill
    replays_codec: bool
    replay: CodecReplay | None = None  # Once the prefill is done, if any frames are to be replayed.

    @property
    def rank(self) -> tuple[bool, int]:
        """Replays come last, because rows that wait for one another then share them."""
        return self.replay is not None, self.prefill.positions_left


class Engine:
    """Runs the model for many calls. It owns the weights, and each row's cache and codec state.

    A row is started with `start`, made ready by calls of `prefill`, and then advanced by `tick`. A
    tick computes every row up to the highest that it is given, so start the lowest free one.

    A call that has lost its worker is ready once its recent context has been read. Later calls of
    `prefill` add the rest while it runs.

    Use it from one thread. Bad arguments raise `ValueError` and change nothing.
    """

    def __init__(
        self, network: MoshiNetwork, is_personaplex: bool, keep_persona: bool, checks: SelfChecks
    ) -> None:
        context = network.config.context
        self.rows = network.rows
        self.width = network.config.temporal.width
        self.text_vocabulary = network.config.text_vocabulary
        self.history_frames = context + 1  # A step's input comes from the step before it.
        self.max_prompt_positions = context * 3 // 4
        self.codec_state_bytes = network.codec.row_bytes
        self.is_personaplex = is_personaplex
        self._network = network
        self._runner = TickRunner(network, keep_persona, checks)
        self._prefixes = PrefixCache(context)
        self._starting: dict[int, _StartingRow] = {}
        self._backfills: dict[int, Backfill] = {}
        self._chunks = 0
        self._ready: dict[int, RowState] = {}  # The rows whose prefill is done.
        # Each row's latest state, kept after `stop`: it tells `start` how much cache to wipe.
        self._last_states: dict[int, RowState] = {}
        self._codec_after_prompt = _codec_state_after_prompt(network)

    @property
    def has_prefill(self) -> bool:
        return bool(self._starting or self._backfills)

    @property
    def next_prefill_row(self) -> int:
        """The row with the least left to do, or now and then the oldest, so that none starves."""
        if not self._starting:
            return next(iter(self._backfills))
        if self._chunks % _OLDEST_PREFILL_EVERY_CHUNKS == _OLDEST_PREFILL_EVERY_CHUNKS - 1:
            return next(iter(self._starting))
        return min(self._starting, key=lambda row: self._starting[row].rank)

    def prompt_positions(self, prompt: SystemPrompt) -> int:
        return prompt_positions(prompt)

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Run the slow first calls, and capture the graphs on CUDA. No call in progress changes."""
        self._runner.warm_up()
        if not self._last_states:
            self.start(0, SystemPrompt(None, (PAD_TOKEN,)), Sampling())
            while self.has_prefill:
                self.prefill()
            self.stop(0)

    @torch.inference_mode()
    def start(
        self,
        row: int,
        prompt: SystemPrompt,
        sampling: Sampling,
        snapshot: CallSnapshot | None = None,
    ) -> None:
        """Wipe the row and queue its prefill, or raise `ValueError` and change nothing."""
        check_row(row, self.rows)
        if (positions := prompt_positions(prompt)) > self.max_prompt_positions:
            raise ValueError(
                f"the prompt takes {positions} positions, and {self.max_prompt_positions} fit"
            )
        # A drain brings the codec's state, and the last worker serves the call until it is ready.
        is_after_crash = snapshot is not None and snapshot.codec is None
        max_frames = RECENT_FRAMES if is_after_crash else None
        network, prefixes = self._network, self._prefixes
        prefill = Prefill(network, prefixes, row, prompt, sampling, snapshot, max_frames)
        if snapshot and snapshot.codec is not None:
            self._network.codec.restore_bytes(row, snapshot.codec)
        elif positions:
            self._network.codec.restore(row, self._codec_after_prompt)
        else:
            self._network.codec.reset(row)
        self.stop(row)
        if last := self._last_states.get(row):
            # The attention mask hides the previous call's values, but a NaN would get through it.
            # One more position is wiped, since a tick that failed may have written it.
            for view in self._network.kv_cache.prefix_views(row, last.position + 1):
                view.zero_()
        self._starting[row] = _StartingRow(prefill, replays_codec=is_after_crash)
        self._last_states[row] = state = prefill.state
        if snapshot and prefill.leaves_out_context:
            self._backfills[row] = Backfill(network, prefixes, row, prompt, state, snapshot.tokens)

    @torch.inference_mode()
    def prefill(self) -> list[int]:
        """Do one chunk of the next prefill, and return the rows that are now ready.

        If the chunk raises, its row is stopped and the others are unharmed.
        """
        if not self.has_prefill:
            return []
        row = self.next_prefill_row
        self._chunks += 1
        try:
            ready_rows = self._advance(row)
        except BaseException:
            self.stop(row)
            raise
        for row in ready_rows:
            self._ready[row] = self._starting.pop(row).prefill.state
        return ready_rows

    @torch.inference_mode()
    def tick(self, frames: Mapping[int, NDArray[np.float32]]) -> dict[int, OutputFrame]:
        """Take one frame of audio for each of these rows, and answer it. Other rows stay as is."""
        check_frames(frames, self._ready)
        if not frames:
            return {}
        states = {row: self._ready[row] for row in frames}
        tick_output = self._runner.run(states, frames)
        outputs = {}
        for row, state in states.items():
            # The audio of a frame is complete one step after its text is sampled, because of the
            # delayed codebooks. Return the previous step's text, which belongs to this audio.
            text_token = int(state.step_tokens[TEXT]) if state.position else PAD_TOKEN
            state.step_tokens = tick_output[row, STEP_TOKENS].astype(np.int64)
            state.position += 1
            state.frames += 1
            outputs[row] = OutputFrame(
                tick_output[row, AUDIO].copy(), text_token, state.step_tokens.astype(np.int16)
            )
            if backfill := self._backfills.get(row):
                backfill.tokens.append(outputs[row].tokens)
        return outputs

    def stop(self, row: int) -> None:
        self._starting.pop(row, None)
        self._backfills.pop(row, None)
        self._ready.pop(row, None)

    def codec_state(self, row: int) -> bytes:
        """Export a ready row's codec state, for `CallSnapshot.codec`."""
        check_ready(row, self._ready)
        return self._network.codec.export_bytes(row)

    def _advance(self, row: int) -> list[int]:
        if (starting := self._starting.get(row)) is None:
            if self._backfills[row].advance():
                del self._backfills[row]
            return []
        if starting.replay is not None:
            replays = {r: each.replay for r, each in self._starting.items() if each.replay}
            done_rows = replay_chunk(self._network.codec, self._network.device, replays)
            self._network.synchronize()  # The scheduler times each chunk.
            return done_rows
        if not starting.prefill.advance():
            return []
        if starting.replays_codec:
            starting.replay = starting.prefill.codec_replay()
        return [] if starting.replay and not starting.replay.is_done else [row]


def _codec_state_after_prompt(network: MoshiNetwork) -> dict[str, Tensor]:
    """Return the state of a fresh codec that has decoded one silent frame.

    That is the state in NVIDIA's server, which resets the codec after the prompt and then decodes
    the prompt's last frame.
    """
    codes = torch.tensor([SILENCE_CODES], device=network.device)
    network.codec.decode(codes, torch.ones(1, dtype=torch.bool, device=network.device))
    return network.codec.export(0)
