"""Many calls in one batch: a row each, advanced together one frame at a time."""

from collections.abc import Mapping

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from duplexfleet_workers.models.lockstep.engine.calls import Frame, Past, Priming, Sampling
from duplexfleet_workers.models.lockstep.engine.mimi import FRAME_SAMPLES
from duplexfleet_workers.models.lockstep.engine.network import Call, Network
from duplexfleet_workers.models.lockstep.engine.prefill import Prefill, prompt_positions
from duplexfleet_workers.models.lockstep.engine.prefixes import CACHED_CONTEXTS, PrefixCache
from duplexfleet_workers.models.lockstep.engine.step import AUDIO, RECORD, Step
from duplexfleet_workers.models.lockstep.engine.streams import PAD_TOKEN, SILENCE_CODES, TEXT

_OLDEST_EVERY = 4


class Engine:
    """For use from one thread. A row goes from `start`, through `prefill`, to `tick`.

    A tick costs as much as its highest row, so the lowest free one is the one to start.
    """

    def __init__(self, network: Network, is_personaplex: bool, keep_persona: bool) -> None:
        context = network.config.context
        self.rows = network.rows
        self.width = network.config.temporal.width
        self.text_vocabulary = network.config.text_vocabulary
        self.history_frames = context + 1  # A step reads the record before its own.
        self.max_prompt_positions = context * 3 // 4
        self.is_personaplex = is_personaplex
        self._network = network
        self._step = Step(network, keep_persona)
        self._prefixes = PrefixCache(CACHED_CONTEXTS * context)
        self._jobs: dict[int, Prefill] = {}
        self._slices = 0
        self._calls: dict[int, Call] = {}  # Those that are ready.
        self._last_users: dict[int, Call] = {}  # Stopped or not: they tell how much to wipe.
        self._codec_after_prompt = _after_a_silent_frame(network)

    @property
    def has_prefill(self) -> bool:
        return bool(self._jobs)

    @property
    def next_prefill_row(self) -> int:
        """That of the shortest job; now and then that of the oldest, so that none starves."""
        if self._slices % _OLDEST_EVERY == _OLDEST_EVERY - 1:
            return next(iter(self._jobs))
        return min(self._jobs, key=lambda row: self._jobs[row].positions_left)

    def prompt_positions(self, priming: Priming) -> int:
        return prompt_positions(priming)

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Pay for first uses now, and capture the graphs on CUDA. It changes no call."""
        self._step.warm_up()
        if not self._last_users:
            self.start(0, Priming(None, (PAD_TOKEN,)), Sampling())
            while self.has_prefill:
                self.prefill()
            self.stop(0)

    @torch.inference_mode()
    def start(
        self, row: int, priming: Priming, sampling: Sampling, past: Past | None = None
    ) -> None:
        """Wipe the row and queue its prefill, or raise `ValueError` and change nothing."""
        if not 0 <= row < self.rows:
            raise ValueError(f"there is no row {row} among {self.rows}")
        if (positions := prompt_positions(priming)) > self.max_prompt_positions:
            raise ValueError(
                f"the prompt takes {positions} positions, and {self.max_prompt_positions} fit"
            )
        job = Prefill(self._network, self._prefixes, row, priming, sampling, past)
        if past and past.codec is not None:
            self._network.codec.restore(row, _read_codec_state(past.codec))
        elif positions:
            self._network.codec.restore(row, self._codec_after_prompt)
        else:
            self._network.codec.reset(row)
        self.stop(row)
        if last := self._last_users.get(row):
            # A mask would hide old values, but no NaN. A tick that failed wrote one slot more.
            self._network.rings.start_of(row, last.position + 1).zero_()
        self._jobs[row], self._last_users[row] = job, job.call

    @torch.inference_mode()
    def prefill(self) -> list[int]:
        """Do one slice of the next job, and return its row if that is now ready.

        If the slice raises, its row is stopped and the others are unharmed.
        """
        if not self._jobs:
            return []
        row = self.next_prefill_row
        self._slices += 1
        try:
            if not self._jobs[row].advance():
                return []
        except BaseException:
            self.stop(row)
            raise
        self._calls[row] = self._jobs.pop(row).call
        return [row]

    @torch.inference_mode()
    def tick(self, frames: Mapping[int, NDArray[np.float32]]) -> dict[int, Frame]:
        """Hear and speak one frame in each of these rows. The others pause."""
        for row, audio in frames.items():
            self._check_ready(row)
            if audio.shape != (FRAME_SAMPLES,):
                raise ValueError(f"a frame is {FRAME_SAMPLES} samples, not {list(audio.shape)}")
        if not frames:
            return {}
        calls = {row: self._calls[row] for row in frames}
        outbox = self._step.run(calls, frames)
        spoken = {}
        for row, call in calls.items():
            # Text waits a step for the delayed codebooks of its frame.
            text_token = int(call.record[TEXT]) if call.position else PAD_TOKEN
            call.record = outbox[row, RECORD].astype(np.int64)
            call.position += 1
            call.frames += 1
            spoken[row] = Frame(outbox[row, AUDIO].copy(), text_token, call.record.astype(np.int16))
        return spoken

    def stop(self, row: int) -> None:
        self._jobs.pop(row, None)
        self._calls.pop(row, None)

    def codec_state(self, row: int) -> bytes:
        """For `Past.codec`. Only a ready row has one."""
        self._check_ready(row)
        return safetensors.torch.save(self._network.codec.export(row))

    def _check_ready(self, row: int) -> None:
        if row not in self._calls:
            raise ValueError(f"row {row} is not ready")


def _after_a_silent_frame(network: Network) -> dict[str, Tensor]:
    """NVIDIA's server resets the codec after the prompt, then decodes the prompt's last frame."""
    codes = torch.tensor([SILENCE_CODES], device=network.device)
    network.codec.decode(codes, torch.ones(1, dtype=torch.bool, device=network.device))
    return network.codec.export(0)


def _read_codec_state(data: bytes) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(data)
    except safetensors.SafetensorError as error:
        raise ValueError(f"the codec's state is damaged: {error}") from error
