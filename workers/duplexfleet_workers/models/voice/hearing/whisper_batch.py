"""Greedy decoding of many phrases in one continuous batch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from duplexfleet_workers.models.voice.hearing.whisper_network import (
    FRAMES_PER_POSITION,
    Span,
    WhisperNetwork,
)

_ENCODER_BATCH = 8
_SLICE_POSITIONS = 800  # Times layers, in one step on a CPU. A step does at least one layer.
_LOOP_TOKENS = 8  # Fewer may well be "no, no, no" or part of a telephone number.


@dataclass(frozen=True, eq=False)
class Phrase:
    features: NDArray[np.float32]
    language: str  # Empty to detect it.
    prompt: Sequence[int]
    max_new_tokens: int
    stops_at_loop: bool = False


@dataclass
class Reading:
    """What has been made of a phrase so far."""

    language: str
    language_probability: float  # 1 if it was given.
    no_speech_probability: float
    tokens: list[int] = field(default_factory=list)
    log_probabilities: list[float] = field(default_factory=list)  # The end token's too.

    @property
    def has_ended(self) -> bool:
        return len(self.log_probabilities) > len(self.tokens)

    @property
    def mean_log_probability(self) -> float:
        return sum(self.log_probabilities) / max(len(self.log_probabilities), 1)

    @property
    def looped_tokens(self) -> int:
        """How many of the last tokens only say again what came just before them."""
        tokens = self.tokens
        for period in range(1, len(tokens) // 2 + 1):
            run = 0
            while run + period < len(tokens) and tokens[-1 - run] == tokens[-1 - run - period]:
                run += 1
            if run >= period and run + period >= _LOOP_TOKENS:
                return run
        return 0


Outcome = tuple[Sequence[Reading], bool] | Exception


@dataclass(eq=False)
class _Row:
    job: Phrase
    hidden: Tensor | None = None  # The encoder's, until the memory is complete.
    stages_done: int = 0
    memory: list[Tensor] = field(default_factory=list)
    cache: list[Tensor] = field(default_factory=list)
    length: int = 0  # Positions of the cache that are filled.
    unread: list[int] = field(default_factory=list)
    reading: Reading | None = None
    ending: Outcome | None = None

    @property
    def positions(self) -> int:
        return int(self.job.features.shape[-1]) // FRAMES_PER_POSITION

    def end(self, outcome: Outcome) -> None:
        self.ending, self.unread = outcome, []
        self.hidden, self.memory, self.cache = None, [], []  # A traceback may keep the row alive.


class WhisperBatch:
    """Each step does a slice of encoding, then gives every encoded phrase its next token.

    The first token that a phrase reads is the start token alone, which tells the language and
    whether anyone speaks. After a prompt, both answers would lean towards the prompt.
    """

    def __init__(self, network: WhisperNetwork) -> None:
        self._network = network
        on_cpu = network.device.type == "cpu"
        self._encodes_together = not on_cpu
        self._stages = network.encoder_layers + network.decoder_layers
        self._slice_tokens = 64 if on_cpu else 2048
        self._rows: dict[Phrase, _Row] = {}
        tokens = network.tokens
        self._language_tokens = list(tokens.languages.values())
        self._bans = torch.zeros(2, tokens.end + 1, device=network.device)  # First, and later.
        self._bans[:, [token for token in tokens.never if token <= tokens.end]] = -torch.inf
        self._bans[0, [token for token in tokens.never_first if token <= tokens.end]] = -torch.inf

    @torch.inference_mode()
    def step(self, jobs: Sequence[Phrase]) -> list[Outcome]:
        """Advance `jobs`, and forget any that is no longer among them."""
        self._rows = {job: self._rows.get(job) or _Row(job) for job in jobs}
        rows = list(self._rows.values())
        if waiting := [row for row in rows if row.stages_done < self._stages]:
            self._encode_some(waiting)
        _isolating(self._decode, self._within_slice([row for row in rows if row.unread]))
        self._rows = {row.job: row for row in rows if row.ending is None}
        return [row.ending or ([], False) for row in rows]

    def _encode_some(self, waiting: list[_Row]) -> None:
        network = self._network
        if self._encodes_together:
            rows = [row for row in waiting if row.positions == waiting[0].positions]
            rows, layers_left = rows[:_ENCODER_BATCH], math.inf
        else:
            # A CPU encodes no faster in a batch, and everyone would wait for the longer step.
            rows = [min(waiting, key=lambda row: row.positions * (self._stages - row.stages_done))]
            layers_left = _SLICE_POSITIONS / rows[0].positions
        while layers_left > 0 and (rows := [r for r in rows if not r.ending and not r.unread]):
            # A memory takes two of the twelve squares of weights that an encoder layer has.
            layers_left -= 1 if rows[0].stages_done < network.encoder_layers else 2 / 12
            _isolating(self._encode_stage, rows)

    def _encode_stage(self, rows: list[_Row]) -> None:
        """A stage is an encoder layer, or after those the memory of one decoder layer."""
        network, stage = self._network, rows[0].stages_done
        if stage == 0:
            hidden = network.embed([row.job.features for row in rows])
        else:
            hidden = torch.stack([row.hidden for row in rows if row.hidden is not None])
        if stage < network.encoder_layers:
            hidden = network.encode(stage, hidden)
        else:
            memories = network.memorise(stage - network.encoder_layers, hidden)
            for row, memory in zip(rows, memories, strict=True):
                row.memory.append(memory)
        for row, own in zip(rows, hidden, strict=True):
            row.hidden, row.stages_done = own, stage + 1
            if row.stages_done == self._stages:
                row.hidden, row.unread = None, [network.tokens.start]

    def _within_slice(self, rows: list[_Row]) -> list[_Row]:
        """All that have a single token to read, and as many prompts as fill one slice."""
        chosen, room = [], self._slice_tokens
        for row in sorted(rows, key=lambda row: len(row.unread)):
            if room > 0:
                chosen.append(row)
                room -= len(row.unread) - 1
        return chosen

    def _decode(self, rows: list[_Row]) -> None:
        network, tokens = self._network, self._network.tokens
        for row in rows:
            row.cache = row.cache or network.new_cache(self._cache_tokens(row.job))
        spans = [Span(r.unread[: self._slice_tokens], r.length, r.cache, r.memory) for r in rows]
        scores = network.decode(spans)
        bans = self._bans[[int(bool(row.reading and row.reading.tokens)) for row in rows]]
        chances, best = (scores[:, : tokens.end + 1] + bans).log_softmax(-1).max(-1)
        choices = list(zip(best.tolist(), chances.tolist(), strict=True))
        begun = {r: self._begin(r.job, scores[i]) for i, r in enumerate(rows) if not r.reading}
        # Nothing below can fail, so after a failure above each row can take this step again.
        for row, span, (token, chance) in zip(rows, spans, choices, strict=True):
            if math.isnan(chance):
                row.end(ValueError("Whisper's scores are not numbers"))
            elif row.reading is None:
                row.reading = begun[row]
                row.unread = tokens.opening(row.job.prompt, row.reading.language)
            else:
                row.length += len(span.tokens)
                row.unread = row.unread[len(span.tokens) :]
                if not row.unread:
                    self._extend(row, row.reading, token, chance)

    def _cache_tokens(self, job: Phrase) -> int:
        count = self._network.tokens.opening_tokens + len(job.prompt) + job.max_new_tokens
        if count > self._network.context_tokens:
            raise ValueError(f"{count} tokens do not fit {self._network.context_tokens}")
        return count

    def _begin(self, job: Phrase, scores: Tensor) -> Reading:
        tokens = self._network.tokens
        no_speech = float(scores.softmax(-1)[tokens.no_speech])
        if job.language or not tokens.languages:
            return Reading(job.language or "en", 1.0, no_speech)
        probability, index = scores[self._language_tokens].softmax(-1).max(-1)
        return Reading(list(tokens.languages)[int(index)], float(probability), no_speech)

    def _extend(self, row: _Row, reading: Reading, token: int, log_probability: float) -> None:
        reading.log_probabilities.append(log_probability)
        if token != self._network.tokens.end:
            reading.tokens.append(token)
        is_full = len(reading.tokens) >= row.job.max_new_tokens
        if reading.has_ended or is_full or (row.job.stops_at_loop and reading.looped_tokens):
            row.end(([reading], True))
        else:
            row.unread = [token]


def _isolating(work: Callable[[list[_Row]], None], rows: list[_Row]) -> None:
    """If `work` fails for the rows together, it is tried on each alone."""
    try:
        if rows:
            work(rows)
        return
    except Exception as error:
        if len(rows) == 1:
            rows[0].end(error)
            return
    for row in rows:
        _isolating(work, [row])
