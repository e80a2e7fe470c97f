"""Decoding of many sequences in one continuous batch."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from duplexfleet_workers.models.common.text.network import TextNetwork

# Token ids, or embeddings of shape [token, width] from some other encoder.
PromptPart = Sequence[int] | Tensor
# What one step did for a job: its new tokens and whether it is finished, or why it failed.
Outcome = tuple[Sequence[int], bool] | Exception
Chooser = Callable[[Tensor], int | None]  # From logits to the next token, or to `None` to stop.


@dataclass(eq=False)
class PromptCache:
    """The keys and values of a session's last generation, so that the next reads only what is new.

    The session owns it. The decoder empties it when a job starts, and fills it when the job leaves.
    A decoder with a preallocated cache keeps the keys and values there instead, and empties
    `tokens` if it has to evict them.
    """

    tokens: Sequence[int] = ()
    keys_and_values: Tensor | None = None
    reused_tokens: int = 0  # How many tokens the latest job did not have to read.

    def reusable_tokens(self, prompt: Sequence[int]) -> int:
        """Return how many tokens at the start of `prompt` need not be read again.

        The prompt's last token is always read, because it gives the first logits.
        """
        pairs = list(zip(self.tokens, prompt[:-1], strict=False))
        return next((index for index, (old, new) in enumerate(pairs) if old != new), len(pairs))


@dataclass(frozen=True, eq=False)
class Generation:
    """One job for the decoder: a prompt to continue. Jobs are compared by identity."""

    prompt: Sequence[PromptPart]
    max_new_tokens: int
    prompt_cache: PromptCache | None = None  # Only for a prompt of token ids.
    choose: Chooser | None = None  # Without one, the likeliest token is taken.
    # The keys and values must end up in `prompt_cache` itself, because it is going to be copied.
    exports_cache: bool = False

    @property
    def prompt_ids(self) -> list[int]:
        return [int(token) for part in self.prompt for token in part]

    @property
    def prompt_tokens(self) -> int:
        return sum(len(part) for part in self.prompt)

    @property
    def max_tokens(self) -> int:
        return self.prompt_tokens + self.max_new_tokens


@dataclass(eq=False)
class DecoderRow:
    """A job that has joined the batch."""

    job: Generation
    unread_prompt: Tensor
    length: int = 0  # Positions of the cache that are filled.
    tokens: list[int] = field(default_factory=list)

    @property
    def needed_positions(self) -> int:
        """Room for the prompt and the next token only.

        Room for the longest possible answer would mostly be wasted, and would be copied whenever
        another job joins the batch.
        """
        return self.length + len(self.unread_prompt) + 1

    @property
    def cached_ids(self) -> list[int]:
        return [*self.job.prompt_ids, *self.tokens][: self.length]


class NextToken(NamedTuple):
    """What a step found for one row. `logits` may be left out if `token` is the job's choice."""

    row: DecoderRow
    token: int | Exception
    logits: Tensor | None


class TextDecoder(ABC):
    """Generates tokens for many jobs in one batch, which they join and leave between steps.

    It owns the language model `network`, and a subclass owns the cache of keys and values. Call it
    from the model's thread only.

    Each step prefills (reads) one slice of the shortest unread prompt, beside the other rows' next
    tokens. So a long prompt stops neither the answers in progress nor the short questions that
    come after it.

    `step` reports a failure as the outcome of the job that caused it, and the other jobs go on. A
    failure in a step without a prompt has no known cause, and ends every job.
    """

    slots: int | None = None  # How many jobs it can run at once, if there is a limit. Others wait.

    def __init__(
        self, network: TextNetwork, stop_tokens: Collection[int], slice_tokens: int
    ) -> None:
        self.context_tokens = network.context_tokens
        self.vocabulary_size = network.vocabulary_size
        self.network = network
        self.stop_tokens = frozenset(stop_tokens)
        self.slice_tokens = slice_tokens
        self._rows: list[DecoderRow] = []

    @torch.inference_mode()
    def step(self, jobs: Sequence[Generation]) -> list[Outcome]:
        """Advance `jobs`, and forget any that is no longer among them.

        For each job, return its new tokens (none or one) and whether it is finished.
        """
        self._keep_only(jobs)
        outcomes = self._grow_cache()
        unread = {row.job: len(row.unread_prompt) for row in self._rows}
        if len(self._rows) != self.slots:
            joining = (job for job in jobs if job not in unread)
            unread |= {job: job.prompt_tokens - _cached_token_count(job) for job in joining}
        past_prefill = {row.job for row in self._rows if row.tokens} | outcomes.keys()
        waiting = (job for job in jobs if job in unread and job not in past_prefill)
        prefill_job = min(waiting, key=unread.__getitem__, default=None)
        try:
            next_tokens = self._forward(self._row_for(prefill_job) if prefill_job else None)
        except Exception as error:
            # A prompt is the likeliest cause, through bad input or too little memory, so only its
            # job fails. The other rows have not advanced, and repeat this step at the next call.
            outcomes |= dict.fromkeys([prefill_job] if prefill_job else jobs, error)
            next_tokens = []
        for next_token in next_tokens:
            outcomes[next_token.row.job] = self._advance(*next_token)
        results = [outcomes.get(job, ([], False)) for job in jobs]
        self._keep_only([job for job, r in zip(jobs, results, strict=True) if _is_unfinished(r)])
        return results

    def embed(self, prompt: Sequence[PromptPart]) -> Tensor:
        return torch.cat(
            [part if isinstance(part, Tensor) else self.network.embed(part) for part in prompt]
        )

    @abstractmethod
    def copy_of(self, cache: PromptCache) -> PromptCache:
        """Copy what a job with `exports_cache` left, for another session. This blocks."""

    @abstractmethod
    def _add_cache_row(self, row: DecoderRow) -> None:
        """Make room for a row that is joining, and put its `length` cached positions there."""

    @abstractmethod
    def _forward(self, prefilling: DecoderRow | None) -> list[NextToken]:
        """Read the other rows' last tokens and a slice of `prefilling`, or else raise.

        The result has each row whose prompt is now wholly read.
        """

    @abstractmethod
    def _keep_only(self, jobs: Collection[Generation]) -> None:
        """Remove the other jobs' rows, and fill their prompt caches."""

    def _grow_cache(self) -> dict[Generation, Outcome]:
        """Make room for each row's next token. Return the jobs that failed for lack of memory."""
        return {}

    def _advance(self, row: DecoderRow, found: int | Exception, logits: Tensor | None) -> Outcome:
        if isinstance(found, Exception):
            return found
        try:
            token = row.job.choose(logits) if row.job.choose and logits is not None else found
        except Exception as error:
            return error
        if token is None or token in self.stop_tokens:
            return [], True
        row.tokens.append(token)
        return [token], len(row.tokens) >= row.job.max_new_tokens

    def _row_for(self, job: Generation) -> DecoderRow:
        if row := next((row for row in self._rows if row.job is job), None):
            return row
        if not job.prompt_tokens or job.max_tokens > self.context_tokens:
            raise ValueError(f"{job.max_tokens} tokens do not fit {self.context_tokens}")
        cached_tokens = _cached_token_count(job)
        unread = [job.prompt_ids[cached_tokens:]] if cached_tokens else job.prompt
        row = DecoderRow(job, self.embed(unread), cached_tokens)
        self._add_cache_row(row)
        if prompt_cache := job.prompt_cache:
            prompt_cache.tokens, prompt_cache.keys_and_values = (), None
            prompt_cache.reused_tokens = cached_tokens
        self._rows.append(row)
        return row


class Decoder(TextDecoder):
    """A decoder whose cache grows and shrinks with the batch, so that it holds no spare memory.

    It serves a CPU, and is the plain path on a GPU. Its rows are kept in the cache's order.
    """

    def __init__(
        self, network: TextNetwork, stop_tokens: Collection[int], slice_tokens: int
    ) -> None:
        super().__init__(network, stop_tokens, slice_tokens)
        self._cache = network.new_cache()

    def copy_of(self, cache: PromptCache) -> PromptCache:
        if cache.keys_and_values is None:
            return PromptCache()
        return PromptCache(cache.tokens, cache.keys_and_values[..., : len(cache.tokens), :].clone())

    def _grow_cache(self) -> dict[Generation, Outcome]:
        full = [row.job for row in self._rows if row.needed_positions > self._cache.positions]
        try:
            if full:
                self._fit_cache(self._rows)
        except RuntimeError as error:
            self._keep_only([row.job for row in self._rows if row.job not in full])
            return dict.fromkeys(full, error)
        return {}

    def _add_cache_row(self, row: DecoderRow) -> None:
        cached = row.job.prompt_cache.keys_and_values if row.job.prompt_cache else None
        if cached is None:
            self._fit_cache([*self._rows, row])
        elif self._rows or cached.shape[-2] < row.needed_positions:
            self._fit_cache([*self._rows, row])
            self._cache.write(len(self._rows), cached, row.length)
        else:
            # A job that is alone uses its prompt cache as the batch's cache. Late in a
            # conversation, copying it would take as long as four steps.
            self._cache.adopt(cached)

    def _forward(self, prefilling: DecoderRow | None) -> list[NextToken]:
        if not self._rows:
            return []
        # Attention reads the cache's first rows without a copy, so those in this step go there.
        count = 0
        for index, row in enumerate(self._rows):
            if row.tokens:
                self._swap(index, count)
                count += 1
        if prefilling:
            self._swap(self._rows.index(prefilling), count)
        decoding = self._rows[:count]
        parts: list[PromptPart] = [[row.tokens[-1] for row in decoding]]
        prefill_positions = range(0)
        if prefilling:
            parts.append(prefilling.unread_prompt[: self.slice_tokens])
            prefill_positions = range(prefilling.length, prefilling.length + len(parts[-1]))
        logits = self.network.forward(
            self._cache,
            self.embed(parts),
            [row.length for row in decoding],
            prefill_positions,
            ends_prompt=bool(prefilling and len(prefilling.unread_prompt) <= self.slice_tokens),
        )
        for row in decoding:
            row.length += 1
        if prefilling:
            prefilling.length = prefill_positions.stop
            prefilling.unread_prompt = prefilling.unread_prompt[len(prefill_positions) :].clone()
        if logits is None:
            return []
        likeliest = enumerate(logits.argmax(-1).tolist())
        return [NextToken(self._rows[index], token, logits[index]) for index, token in likeliest]

    def _swap(self, index: int, other: int) -> None:
        if index != other:
            self._cache.swap(index, other)
            self._rows[index], self._rows[other] = self._rows[other], self._rows[index]

    def _keep_only(self, jobs: Collection[Generation]) -> None:
        leaving = [index for index, row in enumerate(self._rows) if row.job not in jobs]
        for index in reversed(leaving):
            self._save_to_prompt_cache(index)
            self._cache.remove(index, len(self._rows) - 1)
            self._rows[index] = self._rows[-1]
            self._rows.pop()
        if leaving:
            with contextlib.suppress(torch.OutOfMemoryError):  # Shrinking needs room for a copy.
                self._fit_cache(self._rows)

    def _save_to_prompt_cache(self, index: int) -> None:
        row = self._rows[index]
        if prompt_cache := row.job.prompt_cache:
            # Without memory for the copy, the session's next job just reads its whole prompt.
            with contextlib.suppress(torch.OutOfMemoryError):
                prompt_cache.keys_and_values = self._cache.take(index, row.length)
                prompt_cache.tokens = row.cached_ids

    def _fit_cache(self, rows: Sequence[DecoderRow]) -> None:
        self._cache.fit(len(rows), max((row.needed_positions for row in rows), default=0))


def _cached_token_count(job: Generation) -> int:
    return job.prompt_cache.reusable_tokens(job.prompt_ids) if job.prompt_cache else 0


def _is_unfinished(outcome: Outcome) -> bool:
    return not isinstance(outcome, Exception) and not outcome[1]
