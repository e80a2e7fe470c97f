"""Greedy decoding of many phrases in one continuous batch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from duplexfleet_workers.models.common.slots import SlotOwners
from duplexfleet_workers.models.voice.stt.whisper_network import (
    FRAMES_PER_POSITION,
    TokenSpan,
    WhisperNetwork,
)
from duplexfleet_workers.models.voice.stt.whisper_pool import WhisperPool

_ENCODER_BATCH = 8
# The encoding that one step does on a CPU, in positions times layers. A step always does one layer.
_SLICE_POSITIONS = 800
_LOOP_TOKENS = 8  # A shorter repetition may well be "no, no, no" or part of a telephone number.
_SENTENCE_ENDS = ".", "?", "!", " ?", " !", '."', '?"', "\u3002", "\u061f"


@dataclass(frozen=True, eq=False)
class WhisperJob:
    """One phrase to decode."""

    features: NDArray[np.float32]
    language: str  # Empty to detect it.
    prompt: Sequence[int]
    max_new_tokens: int
    stops_at_loop: bool = False


@dataclass
class Hypothesis:
    """The tokens that have been decoded for a phrase so far, and how sure Whisper is of them."""

    language: str
    language_probability: float  # 1 if it was given.
    no_speech_probability: float
    tokens: list[int] = field(default_factory=list)
    log_probabilities: list[float] = field(default_factory=list)  # The end token's too.
    # In the last token's place, the probability of all the marks that end a sentence.
    end_probability: float = 0.0

    @property
    def has_ended(self) -> bool:
        return len(self.log_probabilities) > len(self.tokens)

    @property
    def mean_log_probability(self) -> float:
        return sum(self.log_probabilities) / max(len(self.log_probabilities), 1)

    @property
    def looped_tokens(self) -> int:
        """How many of the last tokens only repeat those just before them."""
        tokens = self.tokens
        for period in range(1, len(tokens) // 2 + 1):
            run = 0
            while run + period < len(tokens) and tokens[-1 - run] == tokens[-1 - run - period]:
                run += 1
            if run >= period and run + period >= _LOOP_TOKENS:
                return run
        return 0


# What a step gives the batcher for one job: its outputs and whether it is done, or its error.
Outcome = tuple[Sequence[Hypothesis], bool] | Exception


@dataclass(eq=False)
class WhisperRow:
    """A job, with the tensors and tokens that the steps have made for it so far."""

    job: WhisperJob
    hidden: Tensor | None = None  # The encoder's state, until `cross_cache` is complete.
    stages_done: int = 0
    cross_cache: list[Tensor] = field(default_factory=list)
    cache: Tensor | None = None
    slot: int = 0  # In the pool, if there is one and `cache` is set.
    length: int = 0  # Positions of the cache that are filled.
    pending_tokens: list[int] = field(default_factory=list)
    hypothesis: Hypothesis | None = None
    outcome: Outcome | None = None

    @property
    def positions(self) -> int:
        return int(self.job.features.shape[-1]) // FRAMES_PER_POSITION

    def end(self, outcome: Outcome) -> None:
        self.outcome, self.pending_tokens = outcome, []
        # The tensors are freed here, because an error's traceback may keep the row alive.
        self.hidden, self.cross_cache, self.cache = None, [], None

    def start_over(self) -> None:
        vars(self).update(vars(WhisperRow(self.job)))


class _Choice(NamedTuple):
    """What is read of one row's scores. The last three matter only after the start token."""

    token: float
    log_probability: float
    end_probability: float
    no_speech_probability: float = 0.0
    language_probability: float = 1.0
    language_index: float = 0.0


class WhisperBatch:
    """Each step does a slice of encoding, then gives every encoded phrase its next token.

    It runs only on the model thread. A row holds its own state, so it may miss some steps. A row
    that fails gets its exception as its outcome, and the others go on.

    With a `pool`, a step takes at most as many rows as that has slots. A row that misses steps may
    lose its slot to another, and then starts over.

    A phrase first reads the start token alone. The scores after that token tell the language and
    whether anyone speaks. After a prompt, both answers would lean towards the prompt.
    """

    def __init__(self, network: WhisperNetwork, pool: WhisperPool | None = None) -> None:
        self._network, self._pool = network, pool
        self._slot_owners = SlotOwners[WhisperRow](pool.slots if pool else 0)
        on_cpu = network.device.type == "cpu"
        self._encodes_together = not on_cpu
        self._stages = network.encoder_layers + 1
        self._slice_tokens = 64 if on_cpu else 2048
        tokens = network.tokens
        indexes = partial(torch.tensor, dtype=torch.long, device=network.device)
        self._language_tokens = indexes(list(tokens.languages.values()))
        marks = (tokens.encode_text(mark) for mark in _SENTENCE_ENDS)
        self._sentence_end_tokens = indexes([ids[0] for ids in marks if len(ids) == 1])
        # Mask 0 is added to the scores of a transcript's first token, and mask 1 to all later ones.
        self._suppression_masks = masks = torch.zeros(2, tokens.end + 1, device=network.device)
        masks[:, [token for token in tokens.suppressed if token <= tokens.end]] = -torch.inf
        masks[0, [token for token in tokens.suppressed_first if token <= tokens.end]] = -torch.inf

    @torch.inference_mode()
    def step(self, rows: Sequence[WhisperRow]) -> list[Outcome]:
        if waiting := [row for row in rows if row.stages_done < self._stages]:
            self._encode_some(waiting)
        if self._pool:
            self._move_into_pool(self._pool, rows)
        _run_isolating_failures(
            self._decode, self._within_slice([row for row in rows if row.pending_tokens])
        )
        for row in rows:
            if row.outcome and (slot := self._slot_owners.slot_of(row)) is not None:
                self._slot_owners.assign(slot, None)
        return [row.outcome or ([], False) for row in rows]

    def _encode_some(self, waiting: list[WhisperRow]) -> None:
        if self._encodes_together:
            rows = [row for row in waiting if row.positions == waiting[0].positions]
            rows, layers_left = rows[:_ENCODER_BATCH], math.inf
        else:
            # A CPU encodes no faster in a batch, and every session would wait for the longer step.
            # So it takes only the row that has the least work left.
            rows = [min(waiting, key=lambda row: row.positions * (self._stages - row.stages_done))]
            layers_left = _SLICE_POSITIONS / rows[0].positions
        while layers_left > 0 and (
            rows := [r for r in rows if not r.outcome and not r.pending_tokens]
        ):
            layers_left -= 1
            _run_isolating_failures(self._encode_stage, rows)

    def _encode_stage(self, rows: list[WhisperRow]) -> None:
        """Do one encoder layer or, after those, the cross-attention caches."""
        network, stage = self._network, rows[0].stages_done
        if stage == 0:
            hidden = network.embed([row.job.features for row in rows])
        else:
            hidden = torch.stack([row.hidden for row in rows if row.hidden is not None])
        if stage < network.encoder_layers:
            hidden = network.encode(stage, hidden)
        else:
            for row, cache in zip(rows, network.cross_attention_caches(hidden), strict=True):
                row.cross_cache = cache
        for row, own in zip(rows, hidden, strict=True):
            row.hidden, row.stages_done = own, stage + 1
            if row.stages_done == self._stages:
                row.hidden, row.pending_tokens = None, [network.tokens.start]

    def _move_into_pool(self, pool: WhisperPool, rows: Sequence[WhisperRow]) -> None:
        """Give a slot to each row that has just been encoded."""
        for row in rows:
            if row.pending_tokens and row.cache is None:
                busy = [other.slot for other in rows if other.cache is not None]
                row.slot, evicted = self._slot_owners.take(busy)
                if evicted:
                    evicted.start_over()
                self._slot_owners.assign(row.slot, row)
                row.cache, row.cross_cache = pool.admit(row.slot, row.cross_cache)

    def _within_slice(self, rows: list[WhisperRow]) -> list[WhisperRow]:
        """Every row that has a single token to read, and as many prompts as fill one slice."""
        chosen, free_tokens = [], self._slice_tokens
        for row in sorted(rows, key=lambda row: len(row.pending_tokens)):
            if free_tokens > 0:
                chosen.append(row)
                free_tokens -= len(row.pending_tokens) - 1
        return chosen

    def _decode(self, rows: list[WhisperRow]) -> None:
        tokens = self._network.tokens
        spans = [self._next_span(row) for row in rows]
        choices = self._choose(rows, (self._pool or self._network).decode(spans))
        # The rows advance only from here on, where nothing can fail. So after a failure above,
        # `_run_isolating_failures` can repeat this step for each row.
        for row, span, choice in zip(rows, spans, choices, strict=True):
            if math.isnan(choice.log_probability):
                row.end(ValueError("Whisper's scores are not numbers"))
            elif row.hypothesis is None:
                row.hypothesis = self._first_hypothesis(row.job, choice)
                row.pending_tokens = tokens.decoder_prefix(row.job.prompt, row.hypothesis.language)
            else:
                row.length += len(span.tokens)
                row.pending_tokens = row.pending_tokens[len(span.tokens) :]
                if not row.pending_tokens:
                    if choice.token != tokens.end:
                        row.hypothesis.end_probability = choice.end_probability
                    self._extend(row, row.hypothesis, int(choice.token), choice.log_probability)

    def _choose(self, rows: list[WhisperRow], scores: Tensor) -> list[_Choice]:
        """This is a step's only read from the device."""
        tokens = self._network.tokens
        masks = self._suppression_masks[
            [int(bool(row.hypothesis and row.hypothesis.tokens)) for row in rows]
        ]
        distributions = (scores[:, : tokens.end + 1] + masks).log_softmax(-1)
        log_probabilities, best = distributions.max(-1)
        ends = distributions[:, self._sentence_end_tokens].exp().sum(-1)
        columns = [best, log_probabilities, ends]
        if any(row.hypothesis is None for row in rows):
            columns.append(scores.softmax(-1)[:, tokens.no_speech])
            if tokens.languages:
                columns += scores[:, self._language_tokens].softmax(-1).max(-1)
        return [_Choice(*fields) for fields in torch.stack(columns, dim=1).tolist()]

    def _next_span(self, row: WhisperRow) -> TokenSpan:
        cache_tokens = self._cache_tokens(row.job)
        if row.cache is None:
            row.cache = self._network.new_cache(cache_tokens)
        tokens = row.pending_tokens[: self._slice_tokens]
        return TokenSpan(tokens, row.length, row.cache, row.cross_cache, row.slot)

    def _cache_tokens(self, job: WhisperJob) -> int:
        count = self._network.tokens.max_prefix_tokens + len(job.prompt) + job.max_new_tokens
        if count > self._network.context_tokens:
            raise ValueError(f"{count} tokens do not fit {self._network.context_tokens}")
        return count

    def _first_hypothesis(self, job: WhisperJob, choice: _Choice) -> Hypothesis:
        languages = self._network.tokens.languages
        if job.language or not languages:
            return Hypothesis(job.language or "en", 1.0, choice.no_speech_probability)
        language = list(languages)[int(choice.language_index)]
        return Hypothesis(language, choice.language_probability, choice.no_speech_probability)

    def _extend(
        self, row: WhisperRow, hypothesis: Hypothesis, token: int, log_probability: float
    ) -> None:
        hypothesis.log_probabilities.append(log_probability)
        if token != self._network.tokens.end:
            hypothesis.tokens.append(token)
        is_full = len(hypothesis.tokens) >= row.job.max_new_tokens
        if hypothesis.has_ended or is_full or (row.job.stops_at_loop and hypothesis.looped_tokens):
            row.end(([hypothesis], True))
        else:
            row.pending_tokens = [token]


def _run_isolating_failures(
    work: Callable[[list[WhisperRow]], None], rows: list[WhisperRow]
) -> None:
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
        _run_isolating_failures(work, [row])
